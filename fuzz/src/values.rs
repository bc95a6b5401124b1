//! What people type: host lists and files, sizes, times, arrays, signals and placeholders.

use std::ffi::OsStr;

use farspan_launch::{signal, template};
use farspan_plan::{Size, hostfile, hostlist, time};
use farspan_site::Array;

pub fn values(bytes: &[u8]) {
    let Ok(text) = str::from_utf8(bytes) else { return };
    if let Ok(hosts) = hostlist::expand(text) {
        assert_eq!(hostlist::expand(&hostlist::compress(&hosts)), Ok(hosts));
    }
    if let Some(counts) = hostlist::expand_counts(text).ok().filter(|counts| !counts.is_empty()) {
        assert_eq!(hostlist::expand_counts(&hostlist::compress_counts(&counts)), Ok(counts));
    }
    if let Ok(size) = text.parse::<Size>() {
        assert!(size.to_string().parse::<Size>().is_ok());
    }
    if let Ok(limit) = time::parse_limit(text) {
        assert!(time::parse_limit(&time::show(limit)).is_ok_and(|shown| shown <= limit));
    }
    if let Ok(array) = text.parse::<Array>() {
        let last = array.indices().last().unwrap();
        assert_eq!(array.ordinal(last), array.count());
    }
    let _ = (hostfile::parse(text), signal::parse(text), text.parse::<signal::Warning>());
    let text = OsStr::new(text);
    assert_eq!(template::fill(&template::escape(text), |_| Some("filled".into())), text);
}
