//! Meeting the other locales through the starter, and working out which of them share memory.

use std::collections::HashMap;
use std::sync::Mutex;

use farspan_pmi::client::Client;
use serde::{Deserialize, Serialize};

use super::settings::Transport;
use super::{Counters, Job, Member, Settings, fabric, lifeline};
use crate::engine::{Engine, Shared, Watchdog};
use crate::os::{self, Alarm, Code};
use crate::transport::{Network, Node, NodeAddress, Token};
use crate::{Error, Result, Wire};

/// What each locale tells all the others first.
#[derive(Serialize, Deserialize)]
struct Card {
    release: String,
    host: String,
    sharing_domain: String,
    /// The CPUs that it may use: how many, and a digest of which.
    cpus: (usize, u64),
    crowded: Option<bool>,
    transport: Transport,
    address: NodeAddress,
    build: u64,
    /// Whether Farspan's launcher started it, which ends the job if it dies.
    supervised: bool,
    /// Only locale 0's are used: the job's token, and a number that providers may publish.
    random: (Token, u128),
}

pub(super) fn start_error(cause: impl std::fmt::Display) -> Error {
    Error::Start(cause.to_string())
}

/// Every locale's `value`, by way of the starter.
pub(super) fn exchange<T: Wire>(starter: &mut Client, value: &T) -> Result<Vec<T>> {
    let all =
        starter.all_gather(&postcard::to_vec(value).map_err(start_error)?).map_err(start_error)?;
    let decode = |(locale, bytes): (usize, &Vec<u8>)| {
        postcard::from_bytes(bytes)
            .map_err(|_| start_error(format!("locale {locale} has another release of Farspan")))
    };
    all.iter().enumerate().map(decode).collect()
}

fn members(cards: &[Card]) -> Result<Vec<Member>> {
    let (mut nodes, mut hosts, mut rivals) = (HashMap::new(), HashMap::new(), HashMap::new());
    for card in cards {
        *rivals.entry((&card.host, card.cpus)).or_insert(0) += 1;
    }
    let mut members = Vec::new();
    for (locale, card) in cards.iter().enumerate() {
        let Card { release, transport, .. } = &cards[0];
        if (release, transport) != (&card.release, &card.transport) {
            return Err(Error::Start(format!(
                "locales must agree on Farspan's release and on FARSPAN_TRANSPORT: locale 0 has {release} and \
                 {transport:?}, but locale {locale} on {} has {} and {:?}",
                card.host, card.release, card.transport
            )));
        }
        let group = match transport {
            Transport::Auto => 0,
            Transport::Mixed => locale / 2,
            Transport::Fabric => locale,
        };
        let node = *nodes.entry((&card.host, &card.sharing_domain, group)).or_insert(locale);
        let first = *hosts.entry(&card.host).or_insert(locale);
        members.push(Member {
            crowded_host: card
                .crowded
                .unwrap_or(rivals[&(&card.host, card.cpus)] > card.cpus.0)
                .then_some(first),
            host: card.host.clone(),
            process: card.address.process,
            node,
            build: card.build,
        });
    }
    Ok(members)
}

pub(super) fn join(mut starter: Client) -> Result<(Job, &'static Alarm)> {
    let settings = Settings::from_environment()?;
    let (here, locales) = (starter.rank(), starter.size());
    let local_failure = |error| Error::Start(format!("cannot set up locale {here}: {error}"));
    let alarm = &*Box::leak(Box::new(Alarm::new().map_err(local_failure)?));
    let mut node = Node::new(here).map_err(local_failure)?;
    let mut random = [0u128; 2];
    if here == 0 {
        getrandom::fill(bytemuck::bytes_of_mut(&mut random)).map_err(start_error)?;
    }
    let card = Card {
        release: env!("CARGO_PKG_VERSION").into(),
        host: farspan_host::hostname(),
        sharing_domain: os::sharing_domain(),
        cpus: (os::cpus(), os::cpu_digest()),
        crowded: settings.crowded,
        transport: settings.transport,
        address: node.address(alarm),
        build: Code::get().build,
        supervised: std::env::var_os("FARSPAN_NODE_RANK").is_some(),
        random: random.into(),
    };
    let cards = exchange(&mut starter, &card)?;
    let members = members(&cards)?;
    let near = |member: &Member| member.node == members[here].node;
    node.introduce(
        members.iter().zip(&cards).map(|(member, card)| near(member).then_some(card.address)),
    );

    let (token, public) = cards[0].random;
    let (mut network, mut provider, mut network_atomics) = (None, None, 0);
    if !members.iter().all(near) {
        let joined = fabric::join(&mut starter, &settings, &members, public)?;
        if cards.iter().any(|card| !card.supervised) {
            lifeline::start(&mut starter, &members, joined.endpoint.ip())?;
        }
        network = Some(Network::new(joined.endpoint, token, here, locales));
        (provider, network_atomics) = (Some(joined.provider), joined.atomics);
    } else if here == 0 && settings.verbosity > 0 {
        super::say(format_args!(
            "all {locales} locales share memory, so libfabric is not loaded; atomics by CPU"
        ));
    }
    let watchdog = Watchdog::new(alarm, members[here].crowded_host.is_some());
    let job = Job {
        here,
        members,
        provider,
        network_atomics,
        counters: settings.stats.then(|| Counters::new(locales)),
        settings,
        engine: Box::new(Shared::new(Engine::new(
            node,
            network,
            watchdog,
            locales,
            network_atomics,
        ))),
        starter: Mutex::new(starter),
        progress_thread: Mutex::new(None),
    };
    Ok((job, alarm))
}
