//! Asking libfabric by capability, and ranking its answers: the first is not always usable or best.

use std::ffi::c_int;

use crate::endpoint::MAX_MESSAGE;
use crate::error::{Error, Result};
use crate::library::{Info, Library, Version, text};
use crate::sys;

/// What the job needs.
#[derive(Clone, Debug, Default)]
pub struct Query {
    /// Only this provider: `tcp;ofi_rxm`, or `tcp` for any stack on it.
    pub provider: Option<String>,
    /// Only this interface or device.
    pub interface: Option<String>,
    /// All peers are on this host, so providers that use IP must stay on loopback.
    pub one_host: bool,
    /// Only providers with atomics will do, even ones that emulate them.
    pub atomics: bool,
    /// The number of endpoints in the job.
    pub peers: usize,
    /// A number that the job's endpoints share and other jobs' do not. It is not kept secret.
    pub job: u128,
}

/// The usable answers, best first, and what was wrong with the rest.
pub struct Survey {
    /// The library's release.
    pub version: Version,
    /// Never empty.
    pub candidates: Vec<Candidate>,
    /// What was passed over, and why.
    pub refusals: Vec<(String, String)>,
}

/// How a write is known to have reached the target's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Visibility {
    /// The provider's completion says so.
    DeliveryComplete,
    /// A read follows it on the same connection. verbs accepts delivery-complete but does not provide it.
    FlushingRead,
}

/// One provider on one interface.
pub struct Candidate {
    pub(crate) info: Info,
    /// The provider stack, such as `verbs;ofi_rxm`.
    pub provider: String,
    /// The network. For IP providers this is the subnet.
    pub network: String,
    /// The interface or device.
    pub interface: String,
    /// How writes are completed.
    pub visibility: Visibility,
    pub(crate) has_atomics: bool,
    pub(crate) mode: u64,
    pub(crate) mr_mode: c_int,
    pub(crate) key_size: usize,
    pub(crate) inject_size: usize,
    pub(crate) max_transfer: usize,
    pub(crate) queue_sizes: (usize, usize),
}

/// From best to worst. Hardware that is not listed comes where `*` stands. psm3 and ucx also answer on
/// plain Ethernet; net is what 1.17 calls the next release's tcp; ofi_rxd calls itself unfinished; sockets is deprecated.
const PREFERENCE: [&str; 15] = [
    "cxi",
    "efa",
    "opx",
    "verbs;ofi_rxm",
    "*",
    "tcp",
    "net",
    "tcp;ofi_rxm",
    "psm3",
    "ucx",
    "net;ofi_rxm",
    "verbs;ofi_rxd",
    "udp;ofi_rxd",
    "*;*",
    "sockets",
];
const OVER_IP: [&str; 4] = ["tcp", "net", "udp", "sockets"];
const HARDWARE_ATOMICS: [&str; 2] = ["cxi", "gni"];
/// Interfaces that exist on every node without joining them.
const HOST_ONLY: [&str; 6] = ["docker", "virbr", "br-", "cni", "podman", "usb"];

fn core(provider: &str) -> &str {
    provider.split(';').next().unwrap_or(provider)
}

/// Lower is better.
fn rank(provider: &str, interface: &str, network: &str) -> (Option<usize>, bool, bool, bool) {
    let place = |name: &str| PREFERENCE.iter().position(|&listed| listed == name);
    let tier = place(provider).or(place(if provider.contains(';') { "*;*" } else { "*" }));
    let host_only = HOST_ONLY.iter().any(|prefix| interface.starts_with(prefix))
        || network.starts_with("169.254.");
    (
        tier,
        host_only,
        network.contains(':'),
        !interface.starts_with("ib") && !interface.starts_with("hsn"),
    )
}

impl Candidate {
    fn new(info: Info) -> Self {
        // SAFETY: an answer to hints has all of its attribute structures.
        unsafe {
            let raw = &*info.0;
            // The hint only selects providers; as a default it would make every message wait.
            (*raw.tx).op_flags = 0;
            let provider = text((*raw.fabric).prov_name);
            Candidate {
                visibility: match provider.as_str() {
                    "verbs;ofi_rxm" => Visibility::FlushingRead,
                    _ => Visibility::DeliveryComplete,
                },
                provider,
                network: text((*raw.fabric).name),
                interface: text((*raw.domain).name),
                has_atomics: raw.caps & sys::ATOMIC != 0,
                mode: raw.mode,
                mr_mode: (*raw.domain).mr_mode,
                key_size: (*raw.domain).mr_key_size,
                inject_size: (*raw.tx).inject_size,
                max_transfer: (*raw.ep).max_msg_size,
                queue_sizes: ((*raw.tx).size, (*raw.rx).size),
                info,
            }
        }
    }

    /// The provider, for people.
    pub fn label(&self) -> &str {
        if self.provider == "net" { "tcp (net)" } else { &self.provider }
    }

    /// Provider, interface and network, for people.
    pub fn name(&self) -> String {
        format!("{} on {} ({})", self.label(), self.interface, self.network)
    }

    /// The mode bits and registration modes that the provider requires.
    pub fn modes(&self) -> String {
        let mode = |bit| self.mode & bit != 0;
        let mr = |bit| self.mr_mode & bit != 0;
        let all = [
            (mode(sys::MODE_CONTEXT), "FI_CONTEXT"),
            (mode(sys::MODE_CONTEXT2), "FI_CONTEXT2"),
            (mode(sys::MODE_RX_CQ_DATA), "FI_RX_CQ_DATA"),
            (mr(sys::MR_LOCAL), "FI_MR_LOCAL"),
            (mr(sys::MR_VIRT_ADDR), "FI_MR_VIRT_ADDR"),
            (mr(sys::MR_ALLOCATED), "FI_MR_ALLOCATED"),
            (mr(sys::MR_PROV_KEY), "FI_MR_PROV_KEY"),
            (mr(sys::MR_ENDPOINT), "FI_MR_ENDPOINT"),
        ];
        let required: Vec<_> =
            all.into_iter().filter_map(|(set, name)| set.then_some(name)).collect();
        if required.is_empty() { "none".into() } else { required.join(", ") }
    }

    /// The provider's size limits.
    pub fn limits(&self) -> String {
        let transfer = if self.max_transfer >> 62 != 0 {
            "any size".into()
        } else {
            format!("{} B", self.max_transfer)
        };
        let (inject, (sends, receives), keys) = (self.inject_size, self.queue_sizes, self.key_size);
        format!(
            "inject {inject} B, transfer {transfer}, {sends} sends, {receives} receives, {keys}-byte keys"
        )
    }

    pub(crate) fn is_over_ip(&self) -> bool {
        OVER_IP.contains(&core(&self.provider))
    }

    fn is_called(&self, name: &str) -> bool {
        name == self.provider
            || name == core(&self.provider)
            || (name, &*self.provider) == ("tcp", "net")
    }

    fn refusal(&self, query: &Query) -> Option<String> {
        let over_ip = self.is_over_ip();
        let loopback = self.interface == "lo" || self.network.starts_with("127.");
        Some(match (&query.provider, &query.interface) {
            (Some(wanted), _) if !self.is_called(wanted) => {
                format!("FARSPAN_PROVIDER is {wanted}")
            }
            (_, Some(wanted)) if *wanted != self.interface => {
                format!("FARSPAN_INTERFACE is {wanted}")
            }
            (_, None) if over_ip && loopback && !query.one_host => {
                "loopback does not reach other hosts".into()
            }
            _ if over_ip && self.network.starts_with("fe80") => "its address is link-local".into(),
            _ if self.max_transfer < MAX_MESSAGE => {
                format!("its messages hold only {} bytes", self.max_transfer)
            }
            _ if query.atomics && self.provider.ends_with("ofi_rxd") => {
                "ofi_rxd's atomics crash their target".into()
            }
            _ if core(&self.provider) == "net"
                && Library::loaded().version < Version::new(1, 17) =>
            {
                "it was experimental before 1.17".into()
            }
            _ if self.key_size > 8 => "its memory keys are longer than 8 bytes".into(),
            _ => return None,
        })
    }
}

fn hints(library: &Library, atomics: bool) -> Info {
    let hints = library.hints();
    // SAFETY: fresh hints have all of their attribute structures.
    unsafe {
        let raw = &mut *hints.0;
        raw.caps = sys::MSG
            | sys::RMA
            | sys::LOCAL_COMM
            | sys::REMOTE_COMM
            | if atomics { sys::ATOMIC } else { 0 };
        raw.mode = sys::MODE_CONTEXT | sys::MODE_CONTEXT2 | sys::MODE_RX_CQ_DATA;
        (*raw.ep).kind = sys::EP_RDM;
        (*raw.tx).op_flags = sys::DELIVERY_COMPLETE;
        let domain = &mut *raw.domain;
        domain.mr_mode = sys::MR_LOCAL
            | sys::MR_VIRT_ADDR
            | sys::MR_ALLOCATED
            | sys::MR_PROV_KEY
            | sys::MR_ENDPOINT;
        domain.threading = sys::THREAD_DOMAIN;
        domain.data_progress = sys::PROGRESS_MANUAL;
        domain.resource_mgmt = sys::RM_ENABLED;
    }
    hints
}

fn answers(library: &Library, query: &Query, atomics: bool) -> Vec<Candidate> {
    let hints = hints(library, atomics);
    let ask = |source| library.ask(Some(&hints), source, 0).into_iter().map(Candidate::new);

    if query.one_host && query.interface.as_ref().is_none_or(|name| name == "lo") {
        // Loopback's own entry does not always open; one asked for by address does.
        let mut found: Vec<_> = ask(None).filter(|candidate| !candidate.is_over_ip()).collect();
        for mut candidate in ask(Some(c"127.0.0.1")).filter(Candidate::is_over_ip) {
            (candidate.interface, candidate.network) = ("lo".into(), "127.0.0.1".into());
            found.push(candidate);
        }
        return found;
    }
    ask(None).collect()
}

fn provider_defaults(query: &Query) -> Vec<(&'static str, String)> {
    let digits = format!("{:032x}", query.job);
    let uuid =
        [&digits[..8], &digits[8..12], &digits[12..16], &digits[16..20], &digits[20..]].join("-");
    vec![
        // ofi_rxm sizes its completion queue by this, past what some devices allow.
        ("FI_UNIVERSE_SIZE", query.peers.max(16).to_string()),
        // Otherwise a first contact waits 10 ms at each step.
        ("FI_OFI_RXM_CM_PROGRESS_INTERVAL", "500".into()),
        // Over tcp, ofi_rxm then sends a full message without a handshake. It ignores this elsewhere.
        ("FI_OFI_RXM_EAGER_LIMIT", MAX_MESSAGE.to_string()),
        // Over tcp the default is 4,096 buffers, which take 50 MB more.
        ("FI_OFI_RXM_MSG_RX_SIZE", "128".into()),
        ("FI_PSM3_UUID", uuid.clone()),
        ("FI_OPX_UUID", uuid),
        ("PSM3_NO_CPUAFFINITY", "1".into()),
    ]
}

/// Loads libfabric and lists what it offers for `query`. It sends nothing.
pub fn survey(query: &Query) -> Result<Survey> {
    let library = Library::load(&provider_defaults(query))?;
    let mut found = answers(library, query, query.atomics);
    let in_hardware =
        |candidate: &Candidate| HARDWARE_ATOMICS.contains(&candidate.provider.as_str());
    if !query.atomics && found.iter().any(in_hardware) {
        found.splice(..0, answers(library, query, true).into_iter().filter(in_hardware));
    }
    found.sort_by_key(|candidate| {
        rank(&candidate.provider, &candidate.interface, &candidate.network)
    });

    let mut refusals = Vec::new();
    for info in library.ask(None, None, sys::PROV_ATTR_ONLY) {
        // SAFETY: these answers have the fabric attributes.
        let name = unsafe { text((*(*info.0).fabric).prov_name) };
        if !name.starts_with("ofi_")
            && found.iter().all(|candidate| core(&candidate.provider) != name)
        {
            let atomics = if query.atomics { ", atomics" } else { "" };
            refusals.push((
                name,
                format!("no device here gives it reliable messages{atomics} and RMA between nodes"),
            ));
        }
    }
    let mut candidates: Vec<Candidate> = Vec::new();
    for candidate in found {
        let name = candidate.name();
        match candidate.refusal(query) {
            Some(why) if refusals.iter().all(|(other, _)| *other != name) => {
                refusals.push((name, why))
            }
            None if candidates.iter().all(|other| other.name() != name) => {
                candidates.push(candidate)
            }
            _ => {}
        }
    }
    if candidates.is_empty() {
        let mut message =
            format!("libfabric {} has no provider that can join the locales", library.version);
        if let Ok(filter) = std::env::var("FI_PROVIDER") {
            message += &format!(" (FI_PROVIDER is {filter})");
        }
        message.extend(refusals.iter().map(|(name, why)| format!("\n  {name}: {why}")));
        return Err(Error(message));
    }
    Ok(Survey { version: library.version, candidates, refusals })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hardware_comes_first_and_deprecated_providers_last() {
        let best_first = [
            ("cxi", "cxi0", "cxi"),
            ("verbs;ofi_rxm", "mlx5_0", "IB-0xfe80000000000000"),
            ("newcomer", "x0", "x"),
            ("tcp", "ib0", "10.1.0.0/16"),
            ("tcp", "eth0", "10.0.0.0/24"),
            ("tcp", "eth0", "fd00::/64"),
            ("tcp", "docker0", "172.17.0.0/16"),
            ("net", "eth0", "10.0.0.0/24"),
            ("tcp;ofi_rxm", "eth0", "10.0.0.0/24"),
            ("udp;ofi_rxd", "eth0", "10.0.0.0/24"),
            ("sockets", "eth0", "10.0.0.0/24"),
        ];
        assert!(
            best_first
                .map(|(provider, interface, network)| rank(provider, interface, network))
                .is_sorted_by(|a, b| a < b)
        );
    }
}
