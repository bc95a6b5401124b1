//! What the progress thread sleeps on: a timer, a doorbell, the network and a neighbour's death.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::OnceLock;
use std::time::Duration;

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::pipe::PipeFlags;
use rustix::process::{Pid, PidfdFlags};
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};

#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(crate) enum Source {
    Timer,
    Doorbell,
    Network,
    Neighbour,
}

pub(crate) struct Alarm {
    epoll: OwnedFd,
    timer: OwnedFd,
    /// A pipe, because an eventfd cannot be opened through `/proc`.
    doorbell: (OwnedFd, OwnedFd),
    neighbour: OnceLock<OwnedFd>,
}

impl Alarm {
    pub fn new() -> io::Result<Alarm> {
        let alarm = Alarm {
            epoll: epoll::create(epoll::CreateFlags::CLOEXEC)?,
            timer: rustix::time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?,
            doorbell: rustix::pipe::pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?,
            neighbour: OnceLock::new(),
        };
        alarm.add(&alarm.timer, Source::Timer, EventFlags::IN | EventFlags::ET)?;
        alarm.add(&alarm.doorbell.0, Source::Doorbell, EventFlags::IN)?;
        Ok(alarm)
    }

    fn add(&self, fd: impl AsFd, source: Source, flags: EventFlags) -> io::Result<()> {
        Ok(epoll::add(&self.epoll, fd, EventData::new_u64(source as u64), flags)?)
    }

    /// The descriptor that other processes open in order to ring.
    pub fn doorbell_fd(&self) -> RawFd {
        self.doorbell.1.as_raw_fd()
    }

    pub fn ring(&self) {
        // A full pipe is already ringing.
        let _ = rustix::io::write(&self.doorbell.1, &[0]);
    }

    /// Reports the end of `process`, once. Linux before 5.3 cannot, which leaves it to the starter.
    pub fn watch_process(&self, process: u32) -> io::Result<()> {
        match Pid::from_raw(process as i32)
            .and_then(|pid| rustix::process::pidfd_open(pid, PidfdFlags::empty()).ok())
        {
            Some(fd) => self.add(
                self.neighbour.get_or_init(|| fd),
                Source::Neighbour,
                EventFlags::IN | EventFlags::ONESHOT,
            ),
            None => Ok(()),
        }
    }

    /// Starts or stops listening to the network's descriptor.
    pub fn listen(&self, network: BorrowedFd<'_>, on: bool) -> io::Result<()> {
        if on {
            self.add(network, Source::Network, EventFlags::IN)
        } else {
            Ok(epoll::delete(&self.epoll, network)?)
        }
    }

    /// Sets the timer, replacing any earlier time.
    pub fn set(&self, delay: Duration) {
        let it_value =
            Timespec { tv_sec: delay.as_secs() as _, tv_nsec: delay.subsec_nanos().into() };
        let time = Itimerspec { it_interval: Timespec::default(), it_value };
        rustix::time::timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &time)
            .expect("the timer is valid");
    }

    /// Sleeps until something happens, and returns the most pressing source.
    pub fn sleep(&self) -> Source {
        let mut space = [MaybeUninit::uninit(); 4];
        // An interruption counts as the timer, which is checked against the clock anyway.
        let Ok((events, _)) = epoll::wait(&self.epoll, &mut space, None) else {
            return Source::Timer;
        };
        let fired = |source| events.iter().any(|event| event.data.u64() == source as u64);
        if fired(Source::Doorbell) {
            let _ = rustix::io::read(&self.doorbell.0, &mut [0; 256]);
        }
        [Source::Neighbour, Source::Network, Source::Doorbell]
            .into_iter()
            .find(|&s| fired(s))
            .unwrap_or(Source::Timer)
    }
}

/// Asks for short time slices, with which a thread that wakes runs ahead of one that computes (Linux
/// 6.12 and later; earlier schedulers do so unasked).
pub(crate) fn prefer_this_thread() {
    // SAFETY: the structure is plain data that outlives the calls, which affect only this thread.
    unsafe {
        let mut attributes: libc::sched_attr = std::mem::zeroed();
        if libc::syscall(
            libc::SYS_sched_getattr,
            0,
            &raw mut attributes,
            size_of::<libc::sched_attr>(),
            0,
        ) == 0
        {
            attributes.sched_runtime = 100_000;
            // Threads that this one starts run the program's code, with ordinary slices.
            attributes.sched_flags = libc::SCHED_FLAG_RESET_ON_FORK as u64;
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0);
        }
    }
}
