//! Having all locales agree on a provider, opening it, and saying what was chosen and why.

use farspan_fabric::{AtomicType, Candidate, Endpoint, Query, Survey, Visibility};
use farspan_pmi::client::Client;
use serde::{Deserialize, Serialize};

use super::bootstrap::{exchange, start_error};
use super::settings::Atomics;
use super::{Member, Settings, say};
use crate::{Error, Result};

pub(super) struct Joined {
    pub endpoint: Endpoint,
    pub provider: String,
    /// The atomic types that the network handles, one bit each.
    pub atomics: u8,
}

/// What one locale's libfabric can do.
#[derive(Serialize, Deserialize)]
struct Offer {
    version: String,
    /// Providers and their networks, best first.
    choices: Vec<(String, String)>,
}

fn query(settings: &Settings, one_host: bool, peers: usize, job: u128) -> Query {
    let (provider, interface) = (settings.provider.clone(), settings.interface.clone());
    Query {
        provider,
        interface,
        one_host,
        atomics: settings.atomics == Atomics::Network,
        peers,
        job,
    }
}

/// The types on which this endpoint does every operation. Unless that was forced, a survey only grants
/// atomics where they are done in hardware.
fn atomic_types(endpoint: &Endpoint, settings: &Settings) -> u8 {
    let usable =
        |&kind: &AtomicType| settings.atomics != Atomics::Cpu && endpoint.has_every_atomic(kind);
    AtomicType::ALL.into_iter().filter(usable).fold(0, |types, kind| types | 1 << kind as u8)
}

/// Every locale's value, or the first locale's failure.
fn all_or_first_failure<T>(
    outcomes: Vec<Result<T, String>>,
    members: &[Member],
) -> Result<Vec<T>, String> {
    let named = |(locale, outcome): (usize, Result<T, String>)| {
        outcome.map_err(|why| format!("locale {locale} on {}: {why}", members[locale].host))
    };
    outcomes.into_iter().enumerate().map(named).collect()
}

fn check_versions(offers: &[Offer], members: &[Member]) -> Result<()> {
    let Some(odd) = offers.iter().position(|offer| offer.version != offers[0].version) else {
        return Ok(());
    };
    Err(Error::Start(format!(
        "locale 0 on {} has libfabric {}, but locale {odd} on {} has {}; releases do not reliably work \
         together, so point LD_LIBRARY_PATH at the same one everywhere",
        members[0].host, offers[0].version, members[odd].host, offers[odd].version
    )))
}

/// The choices to try, in order: locale 0's providers, each first on the networks that all locales have,
/// then on whichever network each locale prefers.
fn agree(offers: &[Offer]) -> Vec<(&str, Option<&str>)> {
    let mut agreed = Vec::new();
    for group in offers[0].choices.chunk_by(|a, b| a.0 == b.0) {
        let provider = group[0].0.as_str();
        let common =
            group.iter().filter(|choice| offers.iter().all(|offer| offer.choices.contains(choice)));
        let before = agreed.len();
        agreed.extend(common.map(|(_, network)| (provider, Some(network.as_str()))));
        if agreed.len() == before
            && offers.iter().all(|offer| offer.choices.iter().any(|choice| choice.0 == provider))
        {
            agreed.push((provider, None));
        }
    }
    agreed
}

pub(super) fn join(
    starter: &mut Client,
    settings: &Settings,
    members: &[Member],
    job: u128,
) -> Result<Joined> {
    let one_host = members.iter().all(|member| member.host == members[0].host);
    let survey = farspan_fabric::survey(&query(settings, one_host, members.len(), job));
    let offer = survey.as_ref().map_err(ToString::to_string).map(|survey| Offer {
        version: survey.version.to_string(),
        choices: survey
            .candidates
            .iter()
            .map(|found| (found.provider.clone(), found.network.clone()))
            .collect(),
    });
    let offers = all_or_first_failure(exchange(starter, &offer)?, members).map_err(Error::Start)?;
    let survey = survey.map_err(start_error)?;
    check_versions(&offers, members)?;
    let mut failures = Vec::new();
    for (provider, network) in agree(&offers) {
        let matches = |found: &&Candidate| {
            found.provider == provider && network.is_none_or(|name| found.network == name)
        };
        let candidate = survey.candidates.iter().find(matches).expect("every locale offered it");
        let opened = candidate.open(members.len());
        let mine = opened
            .as_ref()
            .map_err(Clone::clone)
            .and_then(|open| Ok((open.address()?, atomic_types(open, settings))));
        let peers = match all_or_first_failure(
            exchange(starter, &mine.map_err(|error| error.to_string()))?,
            members,
        ) {
            Ok(peers) => peers,
            Err(why) => {
                failures.push((candidate.name(), why));
                continue;
            }
        };
        let mut endpoint = opened.map_err(start_error)?;
        peers
            .iter()
            .try_for_each(|(address, _)| endpoint.add_peer(address))
            .map_err(start_error)?;
        let atomics = peers.iter().fold(u8::MAX, |common, (_, types)| common & types);
        if settings.atomics == Atomics::Network && atomics == 0 {
            failures.push((
                candidate.name(),
                "FARSPAN_ATOMICS is network, but it lacks some operations".into(),
            ));
            continue;
        }
        if settings.verbosity > 0 && starter.rank() == 0 {
            describe(&survey, candidate, &endpoint, atomics, &failures, settings.verbosity)
                .lines()
                .for_each(say);
        }
        if settings.verbosity > 1 {
            say(format_args!(
                "locale {} listens at {}",
                starter.rank(),
                endpoint.address_text().map_err(start_error)?
            ));
        }
        return Ok(Joined { endpoint, provider: candidate.label().to_owned(), atomics });
    }
    let mut message = String::from(
        "no libfabric provider works on every locale; see `farspan doctor -vv` on each node",
    );
    message.extend(failures.iter().map(|(name, why)| format!("\n  {name}: {why}")));
    Err(Error::Start(message))
}

fn describe(
    survey: &Survey,
    chosen: &Candidate,
    endpoint: &Endpoint,
    atomics: u8,
    failures: &[(String, String)],
    verbosity: u8,
) -> String {
    let visibility = match chosen.visibility {
        Visibility::DeliveryComplete => "delivery-complete writes",
        Visibility::FlushingRead => "a flushing read after each write",
    };
    let types = AtomicType::ALL.into_iter().filter(|&kind| atomics >> kind as u8 & 1 != 0);
    let atomics =
        match types.map(|kind| format!("{kind:?}").to_lowercase()).collect::<Vec<_>>().join(", ") {
            none if none.is_empty() => "by the owning node's CPU".to_owned(),
            types => format!("by the network for {types}; otherwise by the owning node's CPU"),
        };
    let mut lines = vec![
        format!("libfabric {}, provider {}", survey.version, chosen.name()),
        format!("  modes: {}", chosen.modes()),
        format!("  limits: {}", chosen.limits()),
        format!("  visibility: {visibility}; an acknowledgement for packed operations"),
        format!("  atomics: {atomics}"),
        format!(
            "  progress: {}",
            if endpoint.wait_fd().is_some() {
                "woken by the provider"
            } else {
                "polled at intervals"
            }
        ),
    ];
    let passed_over = |(name, why): &(String, String)| format!("  passed over {name}: {why}");
    lines.extend(failures.iter().map(passed_over));
    if verbosity > 1 {
        let place = survey.candidates.iter().position(|other| std::ptr::eq(other, chosen));
        for (index, other) in
            survey.candidates.iter().enumerate().filter(|&(index, _)| Some(index) != place)
        {
            let why = if Some(index) < place { "some locales lack it" } else { "it ranks lower" };
            if failures.iter().all(|(name, _)| *name != other.name()) {
                lines.push(passed_over(&(other.name(), why.into())));
            }
        }
        lines.extend(survey.refusals.iter().map(passed_over));
    }
    lines.join("\n")
}

/// What a job of several nodes would use on this one. With a `verbosity` of 2 it also says why each other
/// provider would be passed over. It opens an endpoint for a moment, and sends nothing.
///
/// ```no_run
/// println!("{}", farspan::describe_fabric(2)?);
/// # Ok::<(), farspan::Error>(())
/// ```
pub fn describe_fabric(verbosity: u8) -> Result<String> {
    let settings = Settings::from_environment()?;
    let outward = match describe_first_to_open(&settings, false, verbosity) {
        Ok(description) => return Ok(description),
        Err(error) => error,
    };
    let Ok(on_loopback) = describe_first_to_open(&settings, true, verbosity) else {
        return Err(outward);
    };
    let reasons = if verbosity > 1 { format!("\n{outward}") } else { String::new() };
    Ok(format!(
        "only loopback works here, so this node cannot join others; check that an interface is up \
         and has an address\n{on_loopback}{reasons}"
    ))
}

fn describe_first_to_open(settings: &Settings, one_host: bool, verbosity: u8) -> Result<String> {
    let survey = farspan_fabric::survey(&query(settings, one_host, 2, 0)).map_err(start_error)?;
    let mut failures = Vec::new();
    for candidate in &survey.candidates {
        match candidate.open(2) {
            Ok(open) => {
                let atomics = atomic_types(&open, settings);
                return Ok(describe(&survey, candidate, &open, atomics, &failures, verbosity));
            }
            Err(error) => failures.push((candidate.name(), error.to_string())),
        }
    }
    let reasons: String = failures.iter().map(|(name, why)| format!("\n  {name}: {why}")).collect();
    Err(Error::Start(format!("no provider of libfabric {} opens here{reasons}", survey.version)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn offer(choices: &[(&str, &str)]) -> Offer {
        Offer {
            version: "2.0".into(),
            choices: choices.iter().map(|&(a, b)| (a.into(), b.into())).collect(),
        }
    }

    #[test]
    fn a_locale_with_another_release_is_named() {
        let members = ["a", "b", "c"].map(|host| Member {
            host: host.into(),
            process: 1,
            node: 0,
            crowded_host: None,
            build: 0,
        });
        let mut offers = [offer(&[]), offer(&[]), offer(&[])];
        assert!(check_versions(&offers, &members).is_ok());
        offers[2].version = "1.17".into();
        let said = check_versions(&offers, &members).unwrap_err().to_string();
        assert!(said.contains("has libfabric 2.0, but locale 2 on c has 1.17"), "{said}");
    }

    #[test]
    fn locales_agree_on_what_all_of_them_have() {
        let login =
            offer(&[("verbs", "ib"), ("tcp", "public"), ("tcp", "cluster"), ("udp", "rack1")]);
        let compute = offer(&[("tcp", "cluster"), ("udp", "rack2")]);
        assert_eq!(agree(&[login, compute]), [("tcp", Some("cluster")), ("udp", None)]);
        assert_eq!(agree(&[offer(&[("efa", "a")]), offer(&[("tcp", "a")])]), []);
    }
}
