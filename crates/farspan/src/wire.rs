//! Values as bytes, for calls and collectives.

use std::any::{Any, type_name};
use std::marker::PhantomData;

use bytemuck::Pod;
use serde::de::{self, DeserializeOwned};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::{Error, Result, job};

/// A value that can travel between locales: anything that serde can write and read back.
pub trait Wire: Serialize + DeserializeOwned + Send + 'static {}

impl<T: Serialize + DeserializeOwned + Send + 'static> Wire for T {}

/// A vector of plain data that travels as its bytes. So does a `Vec` of numbers that travels alone, but
/// any other, or one inside a tuple or a struct, is encoded element by element and takes ten times as long.
///
/// ```
/// use farspan::Plain;
///
/// farspan::run(|| {
///     let add_up = |(first, Plain(terms)): (u64, Plain<u64>)| first + terms.iter().sum::<u64>();
///     assert_eq!(farspan::on(farspan::locale(0), (1, Plain(vec![2; 1000])), add_up).wait()?, 2001);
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
        Bytes(bytemuck::cast_slice(&self.0)).serialize(serializer)
    }
}

struct Bytes<'b>(&'b [u8]);

impl Serialize for Bytes<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(self.0)
    }
}

impl<'de, T: Pod> Deserialize<'de> for Plain<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Elements<T>(PhantomData<T>);
        impl<T: Pod> de::Visitor<'_> for Elements<T> {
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
        deserializer.deserialize_bytes(Elements(PhantomData))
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

macro_rules! vectors_of {
    ($($number:ty),*) => {
        /// The contents of a vector of numbers.
        fn numbers_in(value: &dyn Any) -> Option<&[u8]> {
            None$(.or_else(|| Some(bytemuck::cast_slice(value.downcast_ref::<Vec<$number>>()?))))*
        }

        /// Reads into `value`, if that is an `Option` of a vector of numbers.
        fn take_numbers(value: &mut dyn Any, bytes: &mut &[u8]) -> postcard::Result<()> {
            $(if let Some(value) = value.downcast_mut::<Option<Vec<$number>>>() {
                let (Plain(numbers), rest) = postcard::take_from_bytes(bytes)?;
                (*value, *bytes) = (Some(numbers), rest);
            })*
            Ok(())
        }
    };
}

vectors_of!(u8, u16, u32, u64, usize, i8, i16, i32, i64, isize, f32, f64);

const fn may_be_vector<T>() -> bool {
    size_of::<T>() == size_of::<Vec<u8>>()
}

#[inline(always)]
fn append<T: Wire>(value: &T, bytes: &mut Vec<u8>) -> Result<()> {
    let appender = Appender { whole: bytes.len(), bytes };
    match may_be_vector::<T>().then(|| numbers_in(value)).flatten() {
        Some(numbers) => postcard::serialize_with_flavor(&Bytes(numbers), appender),
        None => postcard::serialize_with_flavor(value, appender),
    }
    .map_err(|error| cannot_encode(type_name::<T>(), error))
}

/// Reads the value that `bytes` start with, and moves them on.
#[inline(always)]
fn take<T: Wire>(bytes: &mut &[u8]) -> Result<T> {
    let (mut numbers, failed) = (None, |error| cannot_decode(type_name::<T>(), error));
    if may_be_vector::<T>() {
        take_numbers(&mut numbers, bytes).map_err(failed)?;
    }
    if let Some(numbers) = numbers {
        return Ok(numbers);
    }
    let value;
    (value, *bytes) = postcard::take_from_bytes(bytes).map_err(failed)?;
    Ok(value)
}

#[cold]
fn cannot_encode(name: &str, error: postcard::Error) -> Error {
    Error::Call(format!("cannot encode a {name}: {error}"))
}

#[cold]
fn cannot_decode(name: &str, error: postcard::Error) -> Error {
    let why = crate::array::take_decoding_failure().unwrap_or_else(|| error.to_string());
    Error::Call(format!("{} cannot decode a {name}: {why}", job::get().name(job::get().here)))
}

#[inline]
pub(crate) fn encode<T: Wire>(value: &T) -> Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(size_of::<T>().min(1) * 64);
    append(value, &mut bytes).map(|()| bytes)
}

#[inline]
pub(crate) fn decode<T: Wire>(mut bytes: &[u8]) -> Result<T> {
    take(&mut bytes)
}

/// Appends a value so that even an empty one takes a byte, and can be told from none.
#[inline(always)]
pub(crate) fn append_item<T: Wire>(value: &T, bytes: &mut Vec<u8>) -> Result<()> {
    let before = bytes.len();
    append(value, bytes)?;
    if bytes.len() == before {
        bytes.push(0);
    }
    Ok(())
}

/// Reads what [`append_item`] wrote, from bytes that are not empty.
#[inline(always)]
pub(crate) fn take_item<T: Wire>(bytes: &mut &[u8]) -> Result<T> {
    let before = bytes.len();
    let value = take(bytes)?;
    if bytes.len() == before {
        *bytes = &bytes[1..];
    }
    Ok(value)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_that_cannot_be_encoded_leaves_nothing_behind() {
        let (mut bytes, borrowed) = (vec![7], std::cell::RefCell::new(0));
        std::mem::forget(borrowed.borrow_mut());
        assert!(append(&(1u8, borrowed), &mut bytes).is_err());
        assert_eq!(bytes, [7]);
    }

    #[test]
    fn items_of_any_kind_are_read_back_in_turn() {
        fn check<T: Wire + PartialEq + std::fmt::Debug>(item: T, len: usize) {
            let mut bytes = Vec::new();
            (0..3).for_each(|_| append_item(&item, &mut bytes).unwrap());
            let mut rest = &bytes[..];
            (0..3).for_each(|_| assert_eq!(take_item::<T>(&mut rest).unwrap(), item));
            assert_eq!((rest.len(), bytes.len()), (0, 3 * len), "{item:?}");
        }
        check((), 1);
        check(Vec::<f64>::new(), 1);
        check(vec![1i64, -2], 17);
        check(vec![(); 5], 1);
        check((vec![1i64, -2],), 3);
        check("text".to_owned(), 5);
    }

    #[test]
    fn plain_data_must_be_whole_elements() {
        let bytes = encode(&Plain(vec![1u8; 6])).unwrap();
        assert_eq!(postcard::from_bytes(&bytes), Ok(Plain(vec![0x0101u16; 3])));
        assert!(postcard::from_bytes::<Plain<u32>>(&bytes).is_err());
    }
}
