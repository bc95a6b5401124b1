//! Asks bjobs about one job. It is asked for delimited fields, but releases before 10.1 lack some
//! of them and sites' wrappers choose formats of their own, so tables and JSON are read too.

use std::collections::HashMap;

use serde_json::Value;

use crate::{Command, Error, Result, Surroundings};

/// A job, or an element of an array. Fields have bjobs's names in lower case, and none is empty.
#[derive(Debug)]
pub struct Row(HashMap<String, String>);

impl Row {
    fn of<'a>(fields: impl Iterator<Item = (&'a str, &'a str)>) -> Self {
        let filled = fields.filter(|(_, value)| !["", "-"].contains(&value.trim()));
        Self(filled.map(|(name, value)| (name.to_ascii_lowercase(), value.trim().into())).collect())
    }

    pub fn get(&self, field: &str) -> Option<&str> {
        self.0.get(field).map(String::as_str)
    }
}

/// The rows of job `id`, with `fields` where bjobs gives them. None is a job that LSF does not know.
pub fn rows(site: &dyn Surroundings, fields: &str, id: &str) -> Result<Vec<Row>> {
    // The job's name is never asked for: it can be a whole script.
    let fields = format!("jobid stat exit_reason {fields}");
    let format = format!("{fields} delimiter='|'");
    let mut reply = site.ask(&Command::new("bjobs").args(["-noheader", "-o", &format, id]))?;
    let not_found = format!("Job <{id}> is not found");
    if reply.status != 0 && !reply.stderr.contains(&not_found) {
        reply = site.ask(&Command::new("bjobs").args(["-w", id]).unset(["LSB_BJOBS_FORMAT"]))?;
    }
    let words = reply.words();
    if words.contains(&not_found) {
        return Ok(Vec::new());
    }
    let stdout = reply.output_of("bjobs")?;
    let mut rows = from_json(&stdout)
        .or_else(|| from_table(&stdout))
        .unwrap_or_else(|| from_delimited(&stdout, &fields));
    let alone = rows.len() == 1 && stdout.trim_start().starts_with('{');
    let is_ours = |found: &str| found.split('[').next() == id.split('[').next();
    rows.retain(|row| row.get("stat").is_some() && row.get("jobid").map_or(alone, is_ours));
    match rows.is_empty() {
        true => Err(Error(format!("bjobs did not give the state of job {id}:{words}"))),
        false => Ok(rows),
    }
}

fn from_delimited(stdout: &str, fields: &str) -> Vec<Row> {
    let row = |line: &str| {
        // Where a wrapper has put in fields of its own, only the leading ones can be relied on.
        let as_asked = line.split('|').count() == fields.split(' ').count();
        let cells = fields.split(' ').zip(line.split('|'));
        Row::of(cells.take(if as_asked { usize::MAX } else { 3 }))
    };
    stdout.lines().map(row).collect()
}

fn from_json(stdout: &str) -> Option<Vec<Row>> {
    let document: Value = serde_json::from_str(stdout).ok()?;
    let records = document.get("RECORDS")?.as_array()?.iter().filter_map(Value::as_object);
    let row = |record: &serde_json::Map<String, Value>| {
        Row::of(record.iter().filter_map(|(name, value)| Some((name.as_str(), value.as_str()?))))
    };
    Some(records.map(row).collect())
}

/// Columns are read up to the first that can have spaces in it.
fn from_table(stdout: &str) -> Option<Vec<Row>> {
    let plain = ["JOBID", "USER", "STAT", "QUEUE", "FROM_HOST", "EXEC_HOST"];
    let mut lines = stdout.lines();
    let heading = lines.find(|line| line.split_whitespace().next() == Some("JOBID"))?;
    let columns = || heading.split_whitespace().take_while(|name| plain.contains(name));
    let mut rows: Vec<Row> = Vec::new();
    for line in lines.filter(|line| !line.trim().is_empty()) {
        // Without -w, each further host has a line to itself.
        let hosts = rows.last_mut().and_then(|row| row.0.get_mut("exec_host"));
        match hosts.filter(|_| line.starts_with(' ') && line.split_whitespace().count() == 1) {
            Some(hosts) => hosts.extend([":", line.trim()]),
            None => rows.push(Row::of(columns().zip(line.split_whitespace()))),
        }
    }
    Some(rows)
}
