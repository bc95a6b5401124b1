//! Values as bytes, for calls and collectives.

use std::any::{Any, type_name};
use std::marker::PhantomData;
use std::mem::DropGuard;

use bytemuck::Pod;
use postcard::{DeserializerError, SerializerError};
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

type DecodingError = DeserializerError<postcard::UnexpectedEnd, !>;

macro_rules! vectors_of {
    ($($number:ty),*) => {
        /// The contents of a vector of numbers.
        fn numbers_in(value: &dyn Any) -> Option<&[u8]> {
            None$(.or_else(|| Some(bytemuck::cast_slice(value.downcast_ref::<Vec<$number>>()?))))*
        }

        /// Reads into `value`, if that is an `Option` of a vector of numbers.
        fn take_numbers(value: &mut dyn Any, bytes: &mut &[u8]) -> Result<(), DecodingError> {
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

/// Adds one value to a buffer, whole or not at all.
#[inline(always)]
fn append<T: Wire>(value: &T, bytes: &mut Vec<u8>) -> Result<()> {
    let whole = bytes.len();
    let mut bytes = DropGuard::new(bytes, |bytes| bytes.truncate(whole));
    match may_be_vector::<T>().then(|| numbers_in(value)).flatten() {
        Some(numbers) => postcard::serialize_with_flavor(&Bytes(numbers), &mut **bytes),
        None => postcard::serialize_with_flavor(value, &mut **bytes),
    }
    .map_err(|error| cannot_encode(type_name::<T>(), error))?;
    DropGuard::dismiss(bytes);
    Ok(())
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

const NOT_SELF_DESCRIBING: &str = "values travel without their field names or types, so serde's \
    `flatten`, `tag` and `untagged`, and `serde_json::Value`, do not work; send those as text";

#[cold]
fn cannot_encode(name: &str, error: SerializerError<!, !>) -> Error {
    let why = match &error {
        SerializerError::Custom(custom) => custom.message().unwrap_or_default(),
        _ => NOT_SELF_DESCRIBING,
    };
    Error::Call(format!("cannot encode a {name}: {why}"))
}

#[cold]
fn cannot_decode(name: &str, error: DecodingError) -> Error {
    let why = match &error {
        DeserializerError::Custom(custom) => custom.message().unwrap_or_default(),
        DeserializerError::Decode(_) => {
            "it reads other fields than it writes, as with serde's `skip_serializing_if`"
        }
        _ => NOT_SELF_DESCRIBING,
    };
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
