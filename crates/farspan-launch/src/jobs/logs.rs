//! Shows what a job or a step has written.

use std::fs::File;
use std::io::{ErrorKind, Read, Seek, SeekFrom};
use std::path::Path;
use std::time::{Duration, Instant};

use farspan_site::scheduler::SCHEDULER_OUTPUT;

use super::control::pause;
use super::{Jobs, Subject};
use crate::record::{Attempt, OutputReader, Steps};
use crate::{Chunk, Console, Context, Error, Outcome, Result, Stream};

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
        let (mut reader, mut position) = (None::<(u32, OutputReader)>, 0);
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
            let wanted =
                subject.step.map_or(if over { Steps::All } else { Steps::None }, Steps::One);
            let attempt = Attempt::latest(&subject.slot, wanted)?;
            match (
                &attempt,
                attempt
                    .as_ref()
                    .and_then(|attempt| attempt.opening.output.as_ref())
                    .filter(|_| subject.step.is_none()),
            ) {
                (_, Some(file)) => show_file(file, &mut position, console)?,
                (Some(attempt), None) => {
                    let (start, end) = subject
                        .step
                        .and_then(|step| attempt.steps.get(&step))
                        .map_or((0, None), |step| step.log);
                    reader.take_if(|(number, _)| *number != attempt.number);
                    let (_, reader) = reader.get_or_insert_with(|| {
                        (attempt.number, OutputReader::new(&subject.slot, attempt.number, start))
                    });
                    reader.read(subject.step, end, |step, chunk| {
                        let label =
                            if label { format!("[{}] ", chunk.rank) } else { String::new() };
                        console.show(step, &label, &chunk).map_err(failed)
                    })?;
                    console.tick().map_err(failed)?;
                    for (&id, step) in attempt.steps.iter().filter(|_| over) {
                        console.end_step(id).map_err(failed)?;
                        if step.truncated {
                            console.make_way();
                            say(&format!(
                                "only the start of the output of {}.{id} was kept; the rest went to the command that ran it",
                                attempt.opening.id
                            ));
                        }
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
