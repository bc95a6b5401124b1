//! The memory that machines really have: `slurmd -C`, Slurm's complaints, or a table.

use super::TYPE_COLUMNS;
use crate::error::{Location, Result, excerpt};
use crate::source::Source;
use crate::table::Table;

const MEMORY_COLUMNS: [&str; 6] =
    ["reportedmib", "realmib", "realmemory", "reported", "real", "mib"];

/// One sighting of a machine's memory.
#[derive(Debug)]
pub(crate) struct Observation {
    pub subject: Subject,
    pub mib: u64,
    pub at: Location,
}

/// Whose memory was seen.
#[derive(Debug)]
pub(crate) enum Subject {
    Type(String),
    /// Words of which one should be a node's name or a host list; logs put it in many places.
    Hosts(Vec<String>),
}

pub(super) fn read(source: &Source) -> Result<Vec<Observation>> {
    let columns = |table: &Table| table.column(&TYPE_COLUMNS).zip(table.column(&MEMORY_COLUMNS));
    let table = Table::find(source, |table| columns(table).is_some());
    let observations = match table.and_then(|table| Some((columns(&table)?, table))) {
        Some((columns, table)) => from_table(&table, columns)?,
        None => from_slurm(source)?,
    };
    if observations.is_empty() {
        return Err(source.at(1).error(
            "no memory sizes here; expected the output of `slurmd -C`, whole \"Low RealMemory\" \
             messages (sinfo -R -o '%N %E'), or a table with the columns 'type' and 'reported_mib'",
        ));
    }
    Ok(observations)
}

fn from_table(table: &Table, (name, memory): (usize, usize)) -> Result<Vec<Observation>> {
    let mut observations = Vec::new();
    table.for_each(|row| {
        if row.overflows() {
            return Err(row.at().error("more cells than the header has; write sizes like 7633"));
        }
        if !row.cell(memory).is_empty() {
            let subject = Subject::Type(row.cell(name).to_owned());
            observations.push(Observation {
                subject,
                mib: mib(row.cell(memory), &row.at())?,
                at: row.at(),
            });
        }
        Ok(())
    })?;
    Ok(observations)
}

fn from_slurm(source: &Source) -> Result<Vec<Observation>> {
    let mut observations = Vec::new();
    let mut record_of = None; // `scontrol show node` names the node lines before the reason
    for (number, line) in source.lines() {
        let line = line.to_lowercase();
        let word_after = |marker: &str| {
            let rest = line.split_once(marker)?.1;
            rest.split([' ', '\t', '<', '/', '"']).next()
        };
        if let Some(name) = word_after("nodename=") {
            record_of = Some(name.to_owned());
        }
        // In scontrol's records and in slurm.conf, RealMemory is what was configured.
        let from_slurmd =
            line.contains("nodename=") && line.contains("boards=") && !line.contains("state=");
        let size = word_after("realmemory (reported:")
            .or_else(|| word_after("low real_memory size ("))
            .or_else(|| word_after("realmemory=").filter(|_| from_slurmd));
        if let Some(size) = size {
            let at = source.at(number);
            let words = line.split([' ', '\t', ':', '|']).filter(|word| !word.is_empty());
            let hosts = record_of.take().into_iter().chain(words.map(str::to_owned)).collect();
            observations.push(Observation {
                subject: Subject::Hosts(hosts),
                mib: mib(size, &at)?,
                at,
            });
        }
    }
    Ok(observations)
}

fn mib(text: &str, at: &Location) -> Result<u64> {
    let size = text.trim_end_matches(".00").trim_end_matches(".0").parse().ok();
    size.filter(|mib| (1..=crate::LARGEST_NODE_MIB).contains(mib)).ok_or_else(|| {
        at.error(format!("'{}' is not a whole number of MiB, such as 7633", excerpt(text)))
    })
}
