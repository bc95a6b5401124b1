//! What is known of machines apart from any configuration: sizes, prices and real memory.

mod catalog;
mod observed;
mod prices;

use std::collections::{HashMap, HashSet};
use std::path::Path;

use farspan_plan::hostlist;
use serde::Serialize;

pub(crate) use catalog::{Catalog, MachineType, slug};
use observed::{Observation, Subject};

use crate::config::{Group, Node};
use crate::error::{Error, Result};
use crate::source::Source;

const TYPE_COLUMNS: [&str; 9] = [
    "instancetype",
    "machinetype",
    "apiname",
    "type",
    "vmsize",
    "armskuname",
    "sku",
    "instance",
    "name",
];

/// The memory that a booted machine reports to Slurm.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct RealMemory {
    /// The size.
    pub mib: u64,
    /// Whether it is an estimate rather than a measurement.
    pub estimated: bool,
}

impl RealMemory {
    /// At or below the measurement for 592 of 594 EC2 types.
    fn estimate(nominal_mib: u64) -> Self {
        let mib = (nominal_mib * 80 / 100).max((nominal_mib * 955 / 1000).saturating_sub(512));
        Self { mib, estimated: true }
    }
}

/// The least memory seen on each type, and on each group's own nodes.
type Measured = (HashMap<String, u64>, Vec<Option<u64>>);

/// The catalogues, prices and measurements that an administrator supplied.
#[derive(Debug, Default)]
pub struct Facts {
    pub(crate) catalog: Catalog,
    prices: HashMap<String, f64>,
    /// One list a file.
    observations: Vec<Vec<Observation>>,
    node_types: Vec<(String, HashSet<String>, String)>,
}

impl Facts {
    /// Adds the machine types in a cloud's JSON listing.
    pub fn read_catalog(&mut self, path: &Path) -> Result<()> {
        self.catalog.add(&Source::read(path)?)
    }

    /// Adds a table of hourly prices.
    pub fn read_prices(&mut self, path: &Path) -> Result<()> {
        self.prices.extend(prices::read(&Source::read(path)?)?);
        Ok(())
    }

    /// Adds measurements of real memory. `of_type` says whose they are, where the file does not.
    pub fn read_memory(&mut self, path: &Path, of_type: Option<&str>) -> Result<()> {
        let mut observations = observed::read(&Source::read(path)?)?;
        if let Some(name) = of_type {
            let name = &self.catalog.get(name)?.name;
            for each in
                observations.iter_mut().filter(|each| matches!(each.subject, Subject::Hosts(_)))
            {
                each.subject = Subject::Type(name.clone());
            }
        }
        self.observations.push(observations);
        Ok(())
    }

    /// States the type of nodes whose names and features do not give it away.
    pub fn set_node_type(&mut self, nodes: &str, name: &str) -> Result<()> {
        let hosts = hostlist::expand(nodes).map_err(|cause| Error(cause.to_string()))?;
        let name = self.catalog.get(name)?.name.clone();
        self.node_types.push((nodes.to_owned(), hosts.into_iter().collect(), name));
        Ok(())
    }

    /// Fills in each group's types, nominal and real memory, and price.
    pub(crate) fn describe(&self, groups: &mut [Group], nodes: &[Node]) -> Result<()> {
        for (list, hosts, name) in &self.node_types {
            let mut named = nodes.iter().filter(|node| hosts.contains(&node.name)).peekable();
            if named.peek().is_none() {
                return Err(Error(format!(
                    "--node-type names {list}, but there are no such nodes"
                )));
            }
            named.for_each(|node| groups[node.group].types = vec![name.clone()]);
        }
        for group in groups.iter_mut().filter(|group| group.types.is_empty()) {
            let featured = group.features.iter().find_map(|feature| self.catalog.find(feature));
            let machine = featured.or_else(|| self.catalog.named_in(&group.names));
            group.types.extend(machine.map(|machine| machine.name.clone()));
        }
        let (by_type, by_group) = self.measurements(groups, nodes)?;
        for (group, own) in groups.iter_mut().zip(by_group) {
            let machines: Vec<_> =
                group.types.iter().filter_map(|name| self.catalog.find(name)).collect();
            let measured = |mib| RealMemory { mib, estimated: false };
            let real = |machine: &&MachineType| match by_type.get(&machine.name) {
                Some(&mib) => measured(mib),
                None => RealMemory::estimate(machine.nominal_mib),
            };
            group.nominal_mib = machines.iter().map(|machine| machine.nominal_mib).min();
            group.real = machines.iter().map(real).chain(own.map(measured)).min();
            let prices =
                group.types.iter().filter_map(|name| self.prices.get(&name.to_lowercase()));
            group.price = prices.copied().reduce(f64::min);
        }
        Ok(())
    }

    fn measurements(&self, groups: &[Group], nodes: &[Node]) -> Result<Measured> {
        let mut by_type = HashMap::new();
        let mut by_group = vec![None::<u64>; groups.len()];
        if self.observations.is_empty() {
            return Ok((by_type, by_group));
        }
        let group_of: HashMap<_, _> =
            nodes.iter().map(|node| (node.name.to_lowercase(), node.group)).collect();
        for file in &self.observations {
            let mut attributed = false;
            for seen in file {
                let mut machines = Vec::new();
                match &seen.subject {
                    Subject::Type(name) => machines.extend(self.catalog.find(name)),
                    Subject::Hosts(words) => {
                        let hosts = words
                            .iter()
                            .flat_map(|word| hostlist::expand(word).unwrap_or_default());
                        for &index in hosts.filter_map(|host| group_of.get(&host)) {
                            attributed = true;
                            by_group[index] =
                                Some(by_group[index].map_or(seen.mib, |mib| mib.min(seen.mib)));
                            if let [only] = &groups[index].types[..] {
                                machines.extend(self.catalog.find(only));
                            }
                        }
                        if machines.is_empty() {
                            machines
                                .extend(words.iter().find_map(|word| self.catalog.named_in(word)));
                        }
                    }
                }
                for machine in machines {
                    attributed = true;
                    plausible(seen, machine)?;
                    let least = by_type.entry(machine.name.clone()).or_insert(seen.mib);
                    *least = seen.mib.min(*least);
                }
            }
            if !attributed {
                return Err(file[0].at.error(
                    "this file names no node of the configuration and no type of the catalogue; \
                     say which type was measured with --real-memory TYPE=FILE",
                ));
            }
        }
        Ok((by_type, by_group))
    }
}

/// A figure in other units, or of another type, would yield a guard that does not guard.
fn plausible(seen: &Observation, machine: &MachineType) -> Result<()> {
    let nominal = machine.nominal_mib;
    if (nominal / 2..=nominal + nominal / 20).contains(&seen.mib) {
        return Ok(());
    }
    Err(seen.at.error(format!(
        "{} MiB cannot be the memory of {}, which nominally has {nominal} MiB; check the type and the unit",
        seen.mib, machine.name
    )))
}
