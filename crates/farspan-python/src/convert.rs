//! Python's values as a flow's, and Farspan's errors as Python's.

use farspan_flow::{Data, MAX_MEMBERS, Place, Value};
use farspan_launch::{Error, Outcome};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyMapping, PyString};

/// No key takes anything deeper, and a list can hold itself.
const DEEPEST: usize = 4;
/// An iterator may never end.
const LONGEST: usize = 10 * MAX_MEMBERS;

mod exceptions {
    pyo3::import_exception!(farspan._errors, Error);
    pyo3::import_exception!(farspan._errors, UsageError);
}

pub fn raise(outcome: impl Into<Outcome>) -> PyErr {
    match outcome.into() {
        Outcome { status: Error::USAGE, message, .. } => exceptions::UsageError::new_err(message),
        Outcome { status, message, .. } => exceptions::Error::new_err((message, status)),
    }
}

/// Reads a mapping of keys, without those that are `None`.
pub fn value(object: &Bound<PyAny>, place: &Place) -> PyResult<Value> {
    nested(object, place, "the keys", 0)
}

fn nested(object: &Bound<PyAny>, place: &Place, key: &str, depth: usize) -> PyResult<Value> {
    let refuse = |problem: &str| raise(place.error(format!("{key} {problem}")));
    let data = if depth > DEEPEST {
        return Err(refuse("is nested too deeply"));
    } else if let Ok(text) = object.cast::<PyString>() {
        Data::Text(text.to_cow()?.into())
    } else if let Ok(flag) = object.cast::<PyBool>() {
        Data::Text(flag.is_true().to_string())
    } else if object.is_instance_of::<PyBytes>() {
        return Err(refuse("is bytes; decode it"));
    } else if let Ok(mapping) = object.cast::<PyMapping>() {
        let mut entries = Vec::new();
        for item in mapping.items()? {
            let (key, item): (String, Bound<PyAny>) = item.extract()?;
            if depth > 0 || !item.is_none() {
                let item = nested(&item, place, &key, depth + 1)?;
                entries.push((key, item));
            }
        }
        Data::Table(entries)
    } else if let Ok(items) = object.try_iter() {
        let items = items.take(LONGEST + 1).map(|item| nested(&item?, place, key, depth + 1));
        let items: Vec<Value> = items.collect::<PyResult<_>>()?;
        if items.len() > LONGEST {
            return Err(refuse(&format!("has more than {LONGEST} values")));
        }
        Data::List(items)
    } else if object.hasattr("__float__")? {
        Data::Text(object.str()?.to_cow()?.into())
    } else if object.hasattr("__fspath__")? {
        Data::Text(object.call_method0("__fspath__")?.extract()?)
    } else {
        let kind = object.get_type().name()?;
        return Err(refuse(&format!(
            "has a {kind}; use a string, a number, a path, a list or a dict"
        )));
    };
    Ok(Value { data, place: place.clone() })
}
