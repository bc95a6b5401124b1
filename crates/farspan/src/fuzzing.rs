//! What the fuzzer feeds. Messages are read and not acted on, since they hold raw addresses.

use crate::engine::record::{Reader, Record};
use crate::transport::{Token, network};

/// Reads `bytes` as a stranger's message, and as the contents of one of the job's.
pub fn messages(bytes: &[u8]) {
    const TOKEN: Token = 0x7b1d_90c4_e25f_0a86_33d7_4c19_f8ae_6205;
    assert!(network::open(TOKEN, bytes).is_none() || bytes.starts_with(&TOKEN.to_le_bytes()));
    let mut reader = Reader(bytes);
    while let Some(record) = reader.record() {
        std::hint::black_box(reader.address_ahead());
        if let Record::Message(_, letter) = record {
            assert!(crate::team::all_to_all::read(letter).count() <= letter.len());
            let _ = postcard::from_bytes::<(crate::Plain<u32>, Vec<(String, Option<u64>)>)>(letter);
        }
    }
}
