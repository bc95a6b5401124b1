//! What signals to this process mean for the steps that it has started.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use farspan_launch::signal::{self, SIGHUP, SIGINT, SIGKILL, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use farspan_launch::{Context, Order, Outcome, Result, Sender, Settings, Target, is_ignored};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithRawSiginfo;

/// Calls `handle` on another thread with each signal, and whether the terminal sent it.
pub fn on_signals(mut handle: impl FnMut(i32, bool) + Send + 'static) -> Result<()> {
    let all = [SIGINT, SIGQUIT, SIGTERM, SIGHUP, SIGUSR1, SIGUSR2];
    let wanted = all.into_iter().filter(|&signal| signal != SIGHUP || !is_ignored(SIGHUP));
    let mut signals = SignalsInfo::<WithRawSiginfo>::new(wanted).cannot(|| "handle signals")?;
    std::thread::spawn(move || {
        signals.forever().for_each(|info| handle(info.si_signo, info.si_code > 0))
    });
    Ok(())
}

/// Passes signals on to this process's attached steps. The flag is set once they are to stop.
///
/// With `debugging`, Ctrl-C is the debugger's.
pub fn forward(sender: Sender, settings: &Settings, debugging: bool) -> Result<Arc<AtomicBool>> {
    let stopped = Arc::new(AtomicBool::new(false));
    let (flag, grace) = (Arc::clone(&stopped), settings.grace);
    on_signals(move |signal, _| {
        if matches!(signal, SIGUSR1 | SIGUSR2) || (signal == SIGINT && debugging) {
            return sender.send(Order::Signal(Target::Mine, signal));
        }
        let again = flag.swap(true, Ordering::Relaxed);
        let interrupted =
            Outcome::cancelled(signal, format!("interrupted by {}", signal::name(signal)));
        let (order, patience) = match signal {
            // The ranks may checkpoint, and their statuses count.
            SIGTERM => {
                (Order::Stop(Target::Mine, SIGTERM, None), grace.max(Duration::from_secs(30)))
            }
            SIGINT if !again => (Order::Stop(Target::Mine, SIGINT, Some(interrupted)), grace),
            SIGHUP => (Order::Stop(Target::Mine, SIGTERM, Some(interrupted)), grace),
            _ => (Order::Stop(Target::Mine, SIGKILL, Some(interrupted)), Duration::ZERO),
        };
        sender.send(order);
        // A reader that has stalled must not keep this process; agents clean up without it.
        std::thread::spawn(move || {
            std::thread::sleep(patience + Duration::from_secs(4));
            std::process::exit(128 + signal);
        });
    })?;
    Ok(stopped)
}
