//! What libpmix is told about the server and the step, as arrays of `pmix_info_t`.
//!
//! The strings and arrays are never freed: a process describes one step, once.

use std::ffi::CString;
use std::ops::Range;

use super::Setup;
use crate::libpmix::{Data, Info, TYPE_BOOL, TYPE_UINT32};
use crate::server::runs;

const TYPE_STRING: u16 = 3;
const TYPE_UINT16: u16 = 13;
const TYPE_INFO: u16 = 24;
const TYPE_ARRAY: u16 = 39;
const TYPE_RANK: u16 = 40;

/// `pmix_data_array_t`.
#[repr(C)]
struct Array {
    kind: u16,
    size: usize,
    items: *const Info,
}

fn pointer<T>(key: &str, kind: u16, pointer: *const T) -> Info {
    Info::new(key, kind, Data { bytes: [pointer as usize, 0, 0] })
}

fn text(key: &str, text: impl Into<Vec<u8>>) -> Info {
    pointer(key, TYPE_STRING, CString::new(text).unwrap_or_default().into_raw())
}

fn number(key: &str, number: u32) -> Info {
    Info::new(key, TYPE_UINT32, Data { number })
}

fn rank(key: &str, number: u32) -> Info {
    Info::new(key, TYPE_RANK, Data { number })
}

fn array(key: &str, items: Vec<Info>) -> Info {
    let array = Array { kind: TYPE_INFO, size: items.len(), items: items.leak().as_ptr() };
    pointer(key, TYPE_ARRAY, Box::into_raw(Box::new(array)))
}

fn list(ranks: Range<u32>) -> String {
    ranks.map(|rank| rank.to_string()).collect::<Vec<_>>().join(",")
}

fn directory(key: &str, setup: &Setup) -> Info {
    text(key, setup.directory.as_os_str().as_encoded_bytes())
}

pub fn of_server(setup: &Setup) -> Vec<Info> {
    vec![
        text("pmix.srv.nspace", super::SERVER_NAME),
        rank("pmix.srv.rank", 0),
        text("pmix.hname", setup.host.as_str()),
        directory("pmix.srvr.tmpdir", setup),
        directory("pmix.sys.tmpdir", setup),
    ]
}

pub fn of_step(setup: &Setup) -> Vec<Info> {
    let (world, size) = (&setup.world, setup.world.size());
    let placement: Vec<String> = runs(&world.ranks_per_node).map(list).collect();
    let mut facts = vec![
        text("pmix.jobid", world.name.as_str()),
        number("pmix.job.size", size),
        number("pmix.univ.size", size),
        number("pmix.max.size", size),
        number("pmix.num.nodes", setup.hosts.len() as u32),
        number("pmix.job.napps", world.ranks_per_program.len() as u32),
        text("pmix.nmap", format!("raw:{}", setup.hosts.join(","))),
        text("pmix.pmap", format!("raw:{}", placement.join(";"))),
        directory("pmix.tmpdir", setup),
        directory("pmix.nsdir", setup),
        Info::new("pmix.tdir.rmclean", TYPE_BOOL, Data { flag: true }),
    ];
    let programs: Vec<Range<u32>> = runs(&world.ranks_per_program).collect();
    for (program, ranks) in (0..).zip(&programs) {
        let items = vec![
            number("pmix.appnum", program),
            number("pmix.app.size", ranks.len() as u32),
            rank("pmix.aldr", ranks.start),
        ];
        facts.push(array("pmix.app.arr", items));
    }
    for ((node, host), ranks) in (0..).zip(&setup.hosts).zip(runs(&world.ranks_per_node)) {
        for (short, global) in (0..).zip(ranks) {
            let program = world.program_of(global);
            let items = vec![
                rank("pmix.rank", global),
                rank("pmix.grank", global),
                rank("pmix.apprank", global - programs[program].start),
                number("pmix.appnum", program as u32),
                Info::new("pmix.lrank", TYPE_UINT16, Data { short }),
                Info::new("pmix.nrank", TYPE_UINT16, Data { short }),
                number("pmix.nodeid", node),
                text("pmix.hname", host.as_str()),
            ];
            facts.push(array("pmix.pdata", items));
        }
    }
    facts
}
