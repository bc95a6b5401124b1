//! Values as bytes, for calls and collectives.

use std::any::type_name;
use std::marker::PhantomData;

use bytemuck::Pod;
use serde::de::{self, DeserializeOwned};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::{Error, Result, job};

/// A value that can travel between locales: anything that serde can write and read back.
pub trait Wire: Serialize + DeserializeOwned + Send + 'static {}

impl<T: Serialize + DeserializeOwned + Send + 'static> Wire for T {}

/// A vector of plain data that travels as its bytes. A bare `Vec` is encoded element by element, which
/// takes several times as long.
///
/// ```
/// use farspan::Plain;
///
/// farspan::run(|| {
///     let add_up = |Plain(terms): Plain<u64>| terms.iter().sum::<u64>();
///     assert_eq!(farspan::on(farspan::locale(0), Plain(vec![2; 1000]), add_up).wait()?, 2000);
///     Ok(())
/// })?;
/// # Ok::<(), farspan::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Plain<T>(pub Vec<T>);

/// The values that these bytes make up, wherever they lie.
pub(crate) fn values_in<T: Pod>(bytes: &[u8]) -> Vec<T> {
    bytes.chunks_exact(size_of::<T>().max(1)).map(bytemuck::pod_read_unaligned).collect()
}

impl<T: Pod> Serialize for Plain<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        const { assert!(size_of::<T>() > 0, "elements with no bytes cannot travel as their bytes") };
        serializer.serialize_bytes(bytemuck::cast_slice(&self.0))
    }
}

impl<'de, T: Pod> Deserialize<'de> for Plain<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Bytes<T>(PhantomData<T>);
        impl<T: Pod> de::Visitor<'_> for Bytes<T> {
            type Value = Plain<T>;
            fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                write!(f, "the bytes of some {}", type_name::<T>())
            }
            fn visit_bytes<E: de::Error>(self, bytes: &[u8]) -> Result<Plain<T>, E> {
                if !bytes.len().is_multiple_of(size_of::<T>()) {
                    return Err(E::invalid_length(bytes.len(), &self));
                }
                Ok(Plain(values_in(bytes)))
            }
        }
        deserializer.deserialize_bytes(Bytes(PhantomData))
    }
}

/// The bytes of a 64-bit integer, as postcard writes it.
const LONGEST_INTEGER: usize = 10;

/// Adds one value to a buffer, whole or not at all.
struct Appender<'b> {
    bytes: &'b mut Vec<u8>,
    whole: usize,
}

impl postcard::ser_flavors::Flavor for Appender<'_> {
    type Output = ();

    #[inline(always)]
    fn try_push(&mut self, byte: u8) -> postcard::Result<()> {
        self.bytes.push(byte);
        Ok(())
    }

    #[inline(always)]
    fn try_extend(&mut self, bytes: &[u8]) -> postcard::Result<()> {
        if bytes.len() > LONGEST_INTEGER {
            self.bytes.extend_from_slice(bytes);
            return Ok(());
        }
        // An integer has just been written byte by byte, and a copy by words would stall on reading it.
        self.bytes.reserve(LONGEST_INTEGER);
        let len = self.bytes.len();
        for (to, &byte) in self.bytes.spare_capacity_mut()[..LONGEST_INTEGER].iter_mut().zip(bytes)
        {
            // SAFETY: it is a valid reference.
            unsafe { to.as_mut_ptr().write_volatile(byte) };
        }
        // SAFETY: that many more have been written.
        unsafe { self.bytes.set_len(len + bytes.len()) };
        Ok(())
    }

    #[inline(always)]
    fn finalize(mut self) -> postcard::Result<()> {
        self.whole = self.bytes.len();
        Ok(())
    }
}

impl Drop for Appender<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.bytes.truncate(self.whole);
    }
}

#[inline]
pub(crate) fn append<T: Serialize>(value: &T, bytes: &mut Vec<u8>) -> Result<()> {
    postcard::serialize_with_flavor(value, Appender { whole: bytes.len(), bytes })
        .map_err(|error| Error::Call(format!("cannot encode a {}: {error}", type_name::<T>())))
}

#[inline]
pub(crate) fn encode<T: Serialize>(value: &T) -> Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(size_of::<T>().min(1) * 64);
    append(value, &mut bytes).map(|()| bytes)
}

#[inline]
pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    postcard::from_bytes(bytes).map_err(|error| {
        let why = crate::array::take_decoding_failure().unwrap_or_else(|| error.to_string());
        let here = job::get().name(job::get().here);
        Error::Call(format!("{here} cannot decode a {}: {why}", type_name::<T>()))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_that_cannot_be_encoded_leaves_nothing_behind() {
        let (mut bytes, borrowed) = (vec![7], std::cell::RefCell::new(0));
        let _writer = borrowed.borrow_mut();
        assert!(append(&(1u8, &borrowed), &mut bytes).is_err());
        assert_eq!(bytes, [7]);
    }

    #[test]
    fn plain_data_must_be_whole_elements() {
        let bytes = encode(&Plain(vec![1u8; 6])).unwrap();
        assert_eq!(postcard::from_bytes(&bytes), Ok(Plain(vec![0x0101u16; 3])));
        assert!(postcard::from_bytes::<Plain<u32>>(&bytes).is_err());
    }
}
