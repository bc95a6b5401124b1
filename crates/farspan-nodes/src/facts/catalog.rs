//! Machine types, from the JSON that each cloud's command line prints.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::Deserialize;
use serde::de::{Deserializer, Error as _, MapAccess, SeqAccess, Visitor};

use crate::error::{Error, Result, excerpt, nearest};
use crate::source::Source;

const ORIGINS: &str = "the JSON output of `aws ec2 describe-instance-types`, \
    `gcloud compute machine-types list --format=json` or `az vm list-skus`";

const LONGEST_HOST: usize = 255;

/// A kind of cloud machine, as its vendor advertises it.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct MachineType {
    pub name: String,
    pub cpus: u32,
    pub threads_per_core: u32,
    pub nominal_mib: u64,
    pub gpus: u32,
    /// As Slurm's `Gres` spells it.
    pub gpu_model: Option<String>,
}

/// The types of all catalogues given, by lower-case name.
#[derive(Debug, Default)]
pub(crate) struct Catalog {
    types: BTreeMap<String, MachineType>,
    by_slug: BTreeMap<String, String>,
    files: Vec<PathBuf>,
}

impl Catalog {
    pub fn add(&mut self, source: &Source) -> Result<()> {
        let mut found = false;
        // Output appended page by page, or zone by zone, is several documents.
        for document in serde_json::Deserializer::from_str(&source.text).into_iter() {
            let Listing(types) = document.map_err(|error: serde_json::Error| {
                let text = error.to_string();
                let cause = text.rsplit_once(" at line ").map_or(&*text, |(cause, _)| cause);
                source.at(error.line().max(1)).error(format!("{cause}; a catalogue is {ORIGINS}"))
            })?;
            found |= !types.is_empty();
            self.by_slug
                .extend(types.iter().map(|machine| (slug(&machine.name), machine.name.clone())));
            self.types
                .extend(types.into_iter().map(|machine| (machine.name.to_lowercase(), machine)));
        }
        if !found {
            return Err(source
                .at(1)
                .error(format!("no machine types here; a catalogue is {ORIGINS}")));
        }
        self.files.push(source.path.clone());
        Ok(())
    }

    pub fn find(&self, name: &str) -> Option<&MachineType> {
        self.types.get(&name.to_lowercase())
    }

    pub fn get(&self, name: &str) -> Result<&MachineType> {
        self.find(name).ok_or_else(|| {
            let name = excerpt(name);
            Error(match self.nearest(&name) {
                None => format!("the size of {name} is unknown; pass --catalog with {ORIGINS}"),
                Some((other, _)) => {
                    let files: Vec<_> =
                        self.files.iter().map(|file| file.to_string_lossy()).collect();
                    format!("no type '{name}' in {}; the nearest is {other}", files.join(" or "))
                }
            })
        })
    }

    pub fn nearest(&self, name: &str) -> Option<(&str, f64)> {
        nearest(name, self.types.values().map(|machine| machine.name.as_str()))
    }

    /// The type with the longest name that is spelt out in a host's name, as in `od-m5-large-7`.
    pub fn named_in(&self, host: &str) -> Option<&MachineType> {
        let host = slug(host.get(..LONGEST_HOST).unwrap_or(host));
        let words: Vec<_> = host.split('-').collect();
        let phrases =
            (0..words.len()).flat_map(|first| (first..words.len()).map(move |last| first..=last));
        let named =
            phrases.filter_map(|phrase| self.find(self.by_slug.get(&words[phrase].join("-"))?));
        named.max_by_key(|machine| machine.name.len())
    }
}

/// A type's name as part of a host name.
pub(crate) fn slug(name: &str) -> String {
    name.chars()
        .map(|c| if c.is_ascii_alphanumeric() { c.to_ascii_lowercase() } else { '-' })
        .collect()
}

/// One JSON document: an array of records, EC2's envelope, or a map from name to record.
struct Listing(Vec<MachineType>);

impl<'de> Deserialize<'de> for Listing {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Listing(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Listing {
    type Value = Self;

    fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("a list of machine types")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut records: A) -> Result<Self, A::Error> {
        while let Some(record) = records.next_element::<Record>()? {
            self.0.extend(record.machine().map_err(A::Error::custom)?);
        }
        Ok(self)
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut entries: A) -> Result<Self, A::Error> {
        while let Some(key) = entries.next_key::<String>()? {
            match key.as_str() {
                "InstanceTypes" => self.0.extend(entries.next_value::<Listing>()?.0),
                "NextToken" | "ResponseMetadata" => {
                    entries.next_value::<serde::de::IgnoredAny>()?;
                }
                _ => self
                    .0
                    .extend(entries.next_value::<Record>()?.machine().map_err(A::Error::custom)?),
            }
        }
        Ok(self)
    }
}

/// The fields of all three clouds; a record has those of one.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase", expecting = "a machine type")]
struct Record {
    #[serde(alias = "InstanceType")]
    name: Option<String>,
    #[serde(rename = "VCpuInfo")]
    ec2_cpus: Option<Ec2Cpus>,
    #[serde(rename = "MemoryInfo")]
    ec2_memory: Option<Ec2Memory>,
    #[serde(rename = "GpuInfo")]
    ec2_gpus: Option<Ec2Gpus>,
    guest_cpus: Option<u32>,
    memory_mb: Option<u64>,
    accelerators: Option<Vec<Accelerator>>,
    resource_type: Option<String>,
    capabilities: Option<Vec<Capability>>,
    number_of_cores: Option<u32>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Ec2Cpus {
    default_v_cpus: u32,
    default_threads_per_core: Option<u32>,
}

#[derive(Deserialize)]
struct Ec2Memory {
    #[serde(rename = "SizeInMiB")]
    mib: u64,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Ec2Gpus {
    gpus: Vec<Ec2Gpu>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Ec2Gpu {
    name: String,
    manufacturer: String,
    count: u32,
    /// A fraction of a GPU has a `Count` of 0.
    logical_gpu_count: Option<u32>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Accelerator {
    guest_accelerator_type: String,
    guest_accelerator_count: u32,
}

#[derive(Deserialize)]
struct Capability {
    name: String,
    value: String,
}

impl Record {
    /// `None` for Azure's disks and the like.
    fn machine(self) -> Result<Option<MachineType>, String> {
        if self.resource_type.as_ref().is_some_and(|kind| kind != "virtualMachines") {
            return Ok(None);
        }
        let name = self.name.ok_or("a record without InstanceType or name")?;
        // Names go into configuration files, so they must stay single words.
        if name.is_empty() || !name.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
        {
            return Err(format!("'{}' is not the name of a machine type", excerpt(&name)));
        }
        let mut machine = MachineType {
            name,
            cpus: 0,
            threads_per_core: 1,
            nominal_mib: 0,
            gpus: 0,
            gpu_model: None,
        };
        if let (Some(cpus), Some(memory)) = (self.ec2_cpus, self.ec2_memory) {
            machine.cpus = cpus.default_v_cpus;
            machine.threads_per_core = cpus.default_threads_per_core.unwrap_or(1);
            machine.nominal_mib = memory.mib;
            for gpu in self.ec2_gpus.into_iter().flat_map(|info| info.gpus) {
                if gpu.manufacturer.eq_ignore_ascii_case("nvidia") {
                    let count =
                        if gpu.count > 0 { gpu.count } else { gpu.logical_gpu_count.unwrap_or(0) };
                    machine.add_gpus(count, &gpu.name);
                }
            }
        } else if let (Some(cpus), Some(mib)) = (self.guest_cpus, self.memory_mb) {
            (machine.cpus, machine.nominal_mib) = (cpus, mib);
            for accelerator in self.accelerators.unwrap_or_default() {
                if let Some(model) = accelerator.guest_accelerator_type.strip_prefix("nvidia-") {
                    machine.add_gpus(
                        accelerator.guest_accelerator_count,
                        model.trim_start_matches("tesla-"),
                    );
                }
            }
        } else if let Some(capabilities) = self.capabilities {
            let number = |name: &str| {
                capabilities.iter().find(|each| each.name == name)?.value.parse::<f64>().ok()
            };
            machine.cpus =
                number("vCPUsAvailable").or_else(|| number("vCPUs")).unwrap_or(0.0) as u32;
            machine.threads_per_core = number("vCPUsPerCore").unwrap_or(1.0) as u32;
            machine.nominal_mib = (number("MemoryGB").unwrap_or(0.0) * 1024.0) as u64;
            machine.gpus = number("GPUs").unwrap_or(0.0) as u32;
        } else if self.number_of_cores.is_some() {
            return Err(
                "this is `az vm list-sizes`, which overstates the CPUs of some sizes".into()
            );
        }
        let plausible = (1..=u32::from(u16::MAX)).contains(&machine.cpus)
            && (1..=crate::LARGEST_NODE_MIB).contains(&machine.nominal_mib)
            && (1..=machine.cpus).contains(&machine.threads_per_core);
        if !plausible {
            return Err(format!(
                "the record of {} lacks a usable CPU count or memory size",
                machine.name
            ));
        }
        Ok(Some(machine))
    }
}

impl MachineType {
    fn add_gpus(&mut self, count: u32, model: &str) {
        self.gpus = self.gpus.saturating_add(count);
        self.gpu_model = Some(slug(&model.replace(' ', ""))).filter(|model| !model.is_empty());
    }
}
