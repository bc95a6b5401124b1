//! Shows what a job or a step has written.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{ErrorKind, Read, Seek, SeekFrom};
use std::path::Path;
use std::time::{Duration, Instant};

use farspan_site::scheduler::SCHEDULER_OUTPUT;

use super::control::pause;
use super::{Jobs, Subject};
use crate::protocol::ATTACHED_LOG;
use crate::record::{Attempt, OutputReader, Steps};
use crate::{Chunk, Console, Context, Error, Outcome, Result, StepId, Stream};

fn failed(outcome: Outcome) -> Error {
    Error { status: outcome.status, message: outcome.message }
}

/// Shows a file from `position` on, and moves that to its end.
fn show_file(path: &Path, position: &mut u64, console: &mut Console) -> Result<()> {
    let reading = || format!("read {}", path.display());
    let mut file = File::open(path).cannot(reading)?;
    file.seek(SeekFrom::Start(*position)).cannot(reading)?;
    loop {
        let mut bytes = Vec::new();
        match file.by_ref().take(1 << 18).read_to_end(&mut bytes) {
            Ok(0) => return Ok(()),
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            count => *position += count.cannot(reading)? as u64,
        }
        console
            .show(0, "", &Chunk { rank: 0, stream: Stream::Out, bytes, last: false })
            .map_err(failed)?;
    }
}

/// How much of an attempt's recorded output has been shown.
struct Shown {
    attempt: u32,
    reader: OutputReader,
    bytes: BTreeMap<StepId, usize>,
}

/// Where the subject's output begins and ends in the attempt's file.
fn span(subject: &Subject, attempt: &Attempt) -> (u64, Option<u64>) {
    subject.step.and_then(|step| attempt.steps.get(&step)).map_or((0, None), |step| step.log)
}

impl Shown {
    fn none_of(subject: &Subject, attempt: &Attempt) -> Self {
        let reader = OutputReader::new(&subject.slot, attempt.number, span(subject, attempt).0);
        Self { attempt: attempt.number, reader, bytes: BTreeMap::new() }
    }

    fn more(
        &mut self,
        subject: &Subject,
        attempt: &Attempt,
        label: bool,
        console: &mut Console,
    ) -> Result<()> {
        self.reader.read(subject.step, span(subject, attempt).1, |step, chunk| {
            *self.bytes.entry(step).or_default() += chunk.bytes.len();
            let label = if label { format!("[{}] ", chunk.rank) } else { String::new() };
            console.show(step, &label, &chunk).map_err(failed)
        })?;
        console.tick().map_err(failed)
    }

    /// Ends unfinished lines, and says which steps wrote more than was kept.
    fn finish(
        &self,
        subject: &Subject,
        console: &mut Console,
        say: &mut dyn FnMut(&str),
    ) -> Result<()> {
        for (&step, &bytes) in &self.bytes {
            console.end_step(step).map_err(failed)?;
            if (bytes >= ATTACHED_LOG || subject.step.is_some())
                && let Some(attempt) = Attempt::read(&subject.slot, self.attempt, Steps::One(step))?
                && attempt.steps.values().any(|step| step.truncated)
            {
                console.make_way();
                say(&format!(
                    "only the start of the output of {}.{step} was kept; the rest went to the command that ran it",
                    attempt.opening.id
                ));
            }
        }
        Ok(())
    }
}

impl Jobs {
    /// Writes the output of a job, over all of its attempts, or of a step. With `follow`, goes on
    /// until that has ended. With `label`, each line of a step comes after its rank's number.
    pub fn logs(
        &self,
        subject: &Subject,
        follow: bool,
        label: bool,
        console: &mut Console,
        say: &mut dyn FnMut(&str),
    ) -> Result<()> {
        let elements = self.elements(subject);
        if !elements.is_empty() {
            return elements
                .iter()
                .try_for_each(|element| self.logs(element, follow, label, console, say));
        }
        let (since, mut next_query) = (Instant::now(), Instant::now());
        let (mut shown, mut position) = (None::<Shown>, 0);
        loop {
            // The state is taken first, so that nothing written before the end is missed.
            let mut over = !follow;
            if Instant::now() >= next_query {
                over |= self.status(subject, false)?.outcome.is_some();
                next_query = Instant::now()
                    + pause(since).min(Duration::from_secs(if subject.submitted.is_some() {
                        15
                    } else {
                        1
                    }));
            }
            let attempt =
                Attempt::latest(&subject.slot, subject.step.map_or(Steps::None, Steps::One))?;
            let file = attempt.as_ref().and_then(|attempt| attempt.opening.output.as_ref());
            match (&attempt, file.filter(|_| subject.step.is_none())) {
                (_, Some(file)) => show_file(file, &mut position, console)?,
                (Some(attempt), None) => {
                    shown.take_if(|shown| shown.attempt != attempt.number);
                    let shown = shown.get_or_insert_with(|| Shown::none_of(subject, attempt));
                    shown.more(subject, attempt, label, console)?;
                    if over {
                        shown.finish(subject, console, say)?;
                    }
                }
                (None, _) if over => {
                    // Why a job did not get as far as its own record is in the scheduler's file.
                    let queued =
                        self.store.slot(subject.slot.name.split('_').next().unwrap_or_default());
                    let file = queued.directory.join(SCHEDULER_OUTPUT);
                    if file.exists() {
                        show_file(&file, &mut 0, console)?
                    } else {
                        say("the job has not started, so it has no output")
                    }
                }
                (None, _) => {}
            }
            if over {
                return Ok(());
            }
            std::thread::sleep(pause(since).min(Duration::from_millis(200)));
        }
    }
}
