//! Runs one step with this process's streams as its own.

use std::io::{ErrorKind, Read};
use std::sync::mpsc;
use std::time::Duration;

use super::{Client, Console, Sender};
use crate::signal::SIGTERM;
use crate::{Context, Notice, Order, Outcome, Receipt, StepId, StepSpec, Target, lane, os};

/// How long a step waits before its caller is told why.
const QUIET_WAIT: Duration = Duration::from_millis(300);
/// How many pieces of standard input may be on their way.
const INPUT_WINDOW: usize = 8;

fn start(client: &Client, spec: StepSpec, say: &mut dyn FnMut(&str)) -> Result<StepId, Outcome> {
    client.ask(Order::Start(Box::new(spec)), say, |notice| match notice {
        Notice::Accepted(step) => Some(step),
        _ => None,
    })
}

/// Queues a step that goes on without this process, and gives its id.
pub fn detach(client: &Client, spec: StepSpec) -> Result<String, Outcome> {
    let pool = client.identify()?;
    let step = start(client, StepSpec { detached: true, input: None, ..spec }, &mut |_| {})?;
    Ok(format!("{pool}.{step}"))
}

/// Runs a step to its end. Its output goes to `console`, after each rank's number if `label` is
/// set. What a person should know meanwhile goes to `say`, and `watch` sees every other notice.
pub fn attach(
    client: &Client,
    mut spec: StepSpec,
    console: &mut Console,
    label: bool,
    say: &mut dyn FnMut(&str),
    watch: &mut dyn FnMut(&Notice),
) -> Outcome {
    let (lane, address) = match lane::offer().cannot(|| "make a pipe") {
        Ok(offer) => offer,
        Err(error) => return error.into(),
    };
    spec.lane = Some(address);
    spec.input.take_if(|_| os::has_no_input());
    let reads_input = spec.input.is_some();
    let label = |rank: u32| if label { format!("[{rank}] ") } else { String::new() };
    let acknowledge = |receipt: Option<Receipt>| {
        receipt.into_iter().for_each(|receipt| client.send(Order::Consumed(receipt)))
    };
    let step = match start(client, spec, say) {
        Ok(step) => step,
        Err(outcome) => return outcome,
    };
    let (mut unexplained, mut input, mut unwritten) = (true, None::<mpsc::Sender<()>>, None);
    loop {
        let notice = client.receive(if unexplained { Some(QUIET_WAIT) } else { console.timeout() });
        notice.iter().flatten().for_each(&mut *watch);
        let written = match notice.unwrap_or_else(|error| Some(Notice::Ended(step, error.into()))) {
            Some(Notice::Ended(_, outcome)) => {
                // Output that was lost is a failure even if every rank had already succeeded.
                let unwritten = unwritten.or(console.end_step(step).err());
                return unwritten.filter(|_| outcome.status == 0).unwrap_or(outcome);
            }
            Some(Notice::Output(_, chunk, receipt)) => {
                console.show(step, &label(chunk.rank), &chunk).map(|()| acknowledge(receipt))
            }
            Some(Notice::Loaded(_, load, receipt)) => {
                console.unload(step, &label(load.rank), &lane, load).map(|()| acknowledge(receipt))
            }
            None if !unexplained => console.tick(),
            other => {
                match other {
                    None => client.send(Order::Why(step)),
                    Some(Notice::Started(..)) if reads_input => {
                        input = Some(forward_input(client.sender(), step))
                    }
                    Some(Notice::InputTaken(_)) => drop(input.as_ref().map(|input| input.send(()))),
                    Some(Notice::Waiting(_, text) | Notice::Remark(text)) => {
                        console.make_way();
                        say(&text);
                    }
                    _ => {}
                }
                unexplained = false;
                Ok(())
            }
        };
        if let Err(outcome) = written {
            client.send(Order::Stop(Target::Step(step), SIGTERM, Some(outcome.clone())));
            unwritten = Some(outcome);
        }
    }
}

/// Sends standard input to a step, one more piece for each message on the channel.
fn forward_input(sender: Sender, step: StepId) -> mpsc::Sender<()> {
    let (taken, room) = mpsc::channel();
    (0..INPUT_WINDOW).for_each(|_| taken.send(()).unwrap_or_default());
    std::thread::spawn(move || {
        let mut bytes = vec![0; 1 << 16];
        while room.recv().is_ok() {
            let count = loop {
                let mut waits = os::Waits::new();
                waits.readable(rustix::stdio::stdin(), ());
                waits.wait(None);
                // What is typed while this job is in the background is the shell's.
                if os::in_background() {
                    std::thread::sleep(Duration::from_millis(200));
                    continue;
                }
                match std::io::stdin().read(&mut bytes) {
                    Err(error)
                        if matches!(
                            error.kind(),
                            ErrorKind::Interrupted | ErrorKind::WouldBlock
                        ) => {}
                    count => break count.unwrap_or(0),
                }
            };
            sender.send(Order::Input(step, bytes[..count].to_vec()));
            if count == 0 {
                return;
            }
        }
    });
    taken
}
