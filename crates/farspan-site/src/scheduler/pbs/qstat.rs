//! Finds one job in what `qstat -f ID` prints. Sites wrap qstat and add flags of their own, so
//! that may be JSON or a table as well as the full text.

use std::collections::HashMap;

use super::job::Job;
use super::json;
use super::output::sequence;
use crate::{Error, Reply, Result};

type Attributes = HashMap<String, String>;

/// `None` is a job that the server does not know.
pub fn job(reply: Reply, id: &str) -> Result<Option<Job>> {
    let unknown = ["Unknown Job Id", "not configured to maintain job history"];
    if reply.status != 0 && unknown.iter().any(|sign| reply.stderr.contains(sign)) {
        return Ok(None);
    }
    let unread = Error(format!("qstat did not give the state of job {id}:{}", reply.words()));
    let stdout = reply.output_of("qstat")?.replace("\r\n", "\n");
    let found = [from_text, from_json, from_table].into_iter().filter_map(|read| read(&stdout, id));
    found.into_iter().find(|all| all.contains_key("job_state")).map(Job).map(Some).ok_or(unread)
}

fn from_text(stdout: &str, id: &str) -> Option<Attributes> {
    // A line that starts with a tab continues the one before, even in the middle of a word.
    let text = stdout.replace("\n\t", "");
    let heads = |line: &str| {
        line.strip_prefix("Job Id:").is_some_and(|found| sequence(found.trim()) == sequence(id))
    };
    let mut lines = text.lines();
    lines.find(|line| heads(line))?;
    let (mut attributes, mut past_variables) = (Attributes::new(), false);
    for line in lines.take_while(|line| !line.starts_with("Job Id:")) {
        let Some((key, value)) = line.strip_prefix("    ").and_then(|line| line.split_once(" = "))
        else {
            continue;
        };
        // A variable's value can hold lines that look like attributes. The real ones come either
        // before the variables or after such lines.
        let late = past_variables && ["comment", "Exit_status", "exit_status"].contains(&key);
        if late || !attributes.contains_key(key) {
            attributes.insert(key.to_string(), value.trim().to_string());
        }
        past_variables |= key == "Variable_List";
    }
    Some(attributes)
}

fn from_json(stdout: &str, id: &str) -> Option<Attributes> {
    let document = json::document(stdout)?;
    let mut jobs = document.get("Jobs")?.as_object()?.iter();
    jobs.find(|(found, _)| sequence(found) == sequence(id)).map(|(_, job)| json::attributes(job))
}

/// A table has the state under `S`, and perhaps a comment after or below the row. It cuts long
/// fields with `*`, so a job is known by its number, and only if that is whole.
fn from_table(stdout: &str, id: &str) -> Option<Attributes> {
    let mut lines = stdout.lines();
    let heading = lines.find(|line| line.to_ascii_lowercase().starts_with("job id "))?;
    let rule = lines.next()?;
    // A heading may be two words, so columns are counted on the rule beneath.
    let state = rule.get(..heading.find(" S ")?)?.split_whitespace().count();
    let is_ours = |row: &&str| row.split(' ').next().map(sequence) == Some(sequence(id));
    let cells: Vec<&str> = lines.find(is_ours)?.split_whitespace().collect();
    let after = cells.get(rule.split_whitespace().count()..)?.join(" ");
    let below = lines.next().filter(|line| line.starts_with(' ')).unwrap_or_default().trim();
    let comment = [after.as_str(), below].into_iter().find(|text| !["", "--"].contains(text));
    let state = ("job_state".into(), cells.get(state)?.to_string());
    Some(comment.map(|text| ("comment".into(), text.into())).into_iter().chain([state]).collect())
}
