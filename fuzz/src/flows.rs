//! Flow files and their templates, as far as `--dry-run` takes them. Nothing is run.

use farspan_flow::{Flow, fit};
use farspan_plan::{Node, Size};

use crate::{file, parts};

pub fn flows(bytes: &[u8]) {
    let [flow, template] = parts(bytes);
    // A path must not lead out of the run's directory.
    let text = String::from_utf8_lossy(flow).replace("...}", "");
    if text.contains(['/', '\\']) || text.contains("..") {
        return;
    }
    file("input.txt", template);
    let Ok(flow) = Flow::load(&file("flow.toml", flow), None) else { return };
    let node = |name: &str| Node {
        name: name.into(),
        cpus: Node::anonymous_cpus(8),
        bindable: false,
        gpus: Vec::new(),
        memory: Size::mib(4096),
        usable: Size::mib(4000),
        usable_each: None,
    };
    let _ = (fit::check(&flow, ["a", "b", "c"].map(node).into()), flow.skippable());
}
