//! Remote calls. What travels is two offsets into the program's code, the body's and that of a function
//! which knows its types, so calls work under address randomisation and in generic code.

mod pool;
mod task;

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

pub(crate) use pool::{Pool, serve, start_worker};
pub(crate) use task::Task;
pub use task::finish;

use crate::engine::{Engine, Envelope, IN_FAST_BODY, Rest, SlotId, Topic};
use crate::error::panic_message;
use crate::objects::Value;
use crate::os::Code;
use crate::wire::{decode, encode};
use crate::{Activity, Error, Locale, Op, Result, Team, Wire, job};

/// Decodes the arguments, runs a body (given as its address) with any per-locale value, and encodes the
/// result.
pub(crate) type Invoke =
    unsafe fn(usize, Option<&(dyn Any + Send + Sync)>, &[u8]) -> Result<Vec<u8>>;

/// The first word of a `Return` is the caller's slot; the second is one of these.
const RETURNED: u64 = 0;
const PANICKED: u64 = 1;
const FAILED: u64 = 2;

/// What a task may have outstanding before its next call waits, counted in bytes of arguments plus a
/// charge for each call: 256 ordinary calls, or 8,192 fast ones.
const WINDOW: usize = 16 << 20;
const CHARGE: usize = 64 << 10;
const FAST_CHARGE: usize = 2 << 10;

/// A call that this locale made.
pub(crate) struct Outstanding {
    to: usize,
    task: Arc<Task>,
    charge: usize,
    /// Keeps the per-locale value that the call is for from being released.
    object: Option<Value>,
    status: u64,
    reply: Vec<u8>,
}

impl Outstanding {
    /// The encoded result of a call that has returned.
    pub fn outcome(&mut self) -> Result<Vec<u8>> {
        let reply = std::mem::take(&mut self.reply);
        let message = || String::from_utf8_lossy(&reply).into_owned();
        match self.status {
            RETURNED => Ok(reply),
            PANICKED => Err(Error::Panicked { locale: Locale(self.to), message: message() }),
            _ => Err(Error::Call(message())),
        }
    }

    /// Nobody will ask for the result, so a failure goes to the task that made the call.
    pub fn abandon(mut self) {
        if let Err(error) = self.outcome() {
            self.task.fail(error);
        }
    }
}

fn offset_of(address: usize) -> Result<u64> {
    let code = &Code::get().addresses;
    let offset =
        u32::try_from(address.wrapping_sub(code.start)).ok().filter(|_| code.contains(&address));
    let outside = "a remote call's body must be in the same binary as Farspan; wrap a shared library's function in a closure";
    offset.map(u64::from).ok_or_else(|| Error::Call(outside.into()))
}

/// Everything about a call but its arguments.
pub(crate) struct Request {
    pub topic: Topic,
    pub invoke: Invoke,
    pub body: usize,
    /// The id of a per-locale value, and this locale's hold on it.
    pub object: Option<(u64, Value)>,
}

impl Request {
    pub fn start<R: Wire>(self, to: Locale, args: Result<Vec<u8>>) -> Op<R> {
        Op::call(args.and_then(|args| self.send(to.index(), args)), decode::<R>)
    }

    /// The three words of a call are the caller's slot, the two offsets, and the id of its object.
    fn send(self, to: usize, args: Vec<u8>) -> Result<SlotId> {
        let job = job::get();
        if job.members[to].build != job.members[job.here].build {
            return Err(Error::Call(format!(
                "cannot call {}: it runs a different binary",
                job.name(to)
            )));
        }
        let code = offset_of(self.invoke as usize)? << 32 | offset_of(self.body)?;
        let charge = args.len() + if self.topic == Topic::FastCall { FAST_CHARGE } else { CHARGE };
        let (task, mut engine) = (Task::current(), job.engine.lock());
        // A team's members wait for each other, so all of them must be called.
        if task.load() >= WINDOW && self.topic != Topic::TeamCall {
            engine.wait(Rest::Watching, |_| (task.load() <= WINDOW / 2).then_some(()));
            engine = job.engine.lock();
        }
        assert!(!engine.closing, "remote calls cannot be made after farspan::run has returned");
        job.count(Activity::Call, to, args.len());
        let alone = task.add_load(charge) == 0;
        let (id, object) = self.object.unzip();
        let slot = engine.slots.open();
        engine.slots.calls += 1;
        engine.slots[slot].call =
            Some(Outstanding { to, task, charge, object, status: RETURNED, reply: Vec::new() });
        let envelope = Envelope(self.topic, [slot.word(), code, id.unwrap_or(0)]);
        // Fast calls that follow one another are packed together.
        if alone || self.topic != Topic::FastCall {
            engine.send(to, envelope, args.into());
            engine.flush();
        } else {
            engine.pack_message(to, envelope, args.into());
        }
        engine.leave();
        Ok(slot)
    }
}

/// A call that this locale must run.
struct Incoming {
    from: usize,
    words: [u64; 3],
    object: Option<Value>,
}

impl Incoming {
    /// The status and bytes of the reply. `around` runs the body.
    fn run(
        &self,
        args: &[u8],
        around: impl FnOnce(&dyn Fn() -> Result<Vec<u8>>) -> Result<Vec<u8>>,
    ) -> (u64, Vec<u8>) {
        let code = &Code::get().addresses;
        let [invoke, body] = [self.words[1] >> 32, self.words[1] & 0xffff_ffff]
            .map(|offset| code.start + offset as usize);
        assert!(
            code.contains(&invoke) && code.contains(&body),
            "locale {} called outside the program",
            self.from
        );
        // SAFETY: the caller is a locale of this job and runs this very binary, in which these offsets are
        // an `Invoke` and a body of the type that it expects. The code is mapped in one piece.
        let call = || unsafe {
            std::mem::transmute::<usize, Invoke>(invoke)(body, self.object.as_deref(), args)
        };
        match catch_unwind(AssertUnwindSafe(|| around(&call))) {
            Ok(Ok(result)) => (RETURNED, result),
            Ok(Err(error)) => (FAILED, error.to_string().into_bytes()),
            Err(panic) => (PANICKED, panic_message(&*panic).into_bytes()),
        }
    }

    fn answer(&self, status: u64) -> Envelope {
        Envelope(Topic::Return, [self.words[0], status, 0])
    }
}

impl Engine {
    fn incoming(&self, from: usize, words: [u64; 3]) -> Incoming {
        Incoming {
            from,
            words,
            object: (words[2] != 0).then(|| self.objects.value(words[2])).flatten(),
        }
    }

    pub fn run_fast_call(&mut self, from: usize, words: [u64; 3], args: &[u8]) {
        let call = self.incoming(from, words);
        IN_FAST_BODY.set(true);
        let (status, reply) = call.run(args, |body| body());
        IN_FAST_BODY.set(false);
        self.pack_message(from, call.answer(status), reply.into());
    }

    pub fn finish_call(&mut self, [slot, status, _]: [u64; 3], reply: Vec<u8>) {
        let slot = SlotId::from_word(slot);
        let call = self.slots[slot].call.as_mut().expect("the slot is a call's");
        (call.status, call.reply) = (status, reply);
        call.task.remove_load(call.charge);
        // It may be the last hold, and letting go of that needs the lock.
        let object = call.object.take();
        self.afterwards
            .extend(object.map(|object| crate::engine::Afterwards::Drop(Box::new(object))));
        self.slots.calls -= 1;
        self.finish_part(slot);
    }
}

/// # Safety
/// `body` must be the address of a `fn(A) -> R`.
unsafe fn invoke<A: Wire, R: Wire>(
    body: usize,
    _: Option<&(dyn Any + Send + Sync)>,
    args: &[u8],
) -> Result<Vec<u8>> {
    // SAFETY: passed on to the caller.
    let body = unsafe { std::mem::transmute::<usize, fn(A) -> R>(body) };
    encode(&body(decode(args)?))
}

/// Starts `body(args)` on a locale. The body is a function or a closure that captures nothing; a `static`
/// that it names is that locale's copy. It runs on a thread of its own, and may block and communicate.
///
/// The call is complete when the body has returned and whatever it started is complete too. A panic in it
/// comes back as [`Error::Panicked`]. With 256 calls or 16 MiB of arguments outstanding, the next call
/// waits for room.
///
/// ```
/// farspan::run(|| {
///     let squares: Vec<_> = farspan::locales().map(|at| farspan::on(at, 7, |n: u64| n * n)).collect();
///     for square in squares {
///         assert_eq!(square.wait()?, 49);
///     }
///     Ok(())
/// })?;
/// # Ok::<(), farspan::Error>(())
/// ```
///
/// What the body needs must be among its arguments:
///
/// ```compile_fail,E0308
/// let n = 7;
/// farspan::on(farspan::here(), (), move |()| n * n);
/// ```
pub fn on<A: Wire, R: Wire>(at: Locale, args: A, body: fn(A) -> R) -> Op<R> {
    Request { topic: Topic::Call, invoke: invoke::<A, R>, body: body as usize, object: None }
        .start(at, encode(&args))
}

/// [`on`] for a short body that neither blocks nor communicates. It runs in whichever thread finds the
/// message, and holds up the locale's communication meanwhile. Fast calls made in a row are packed into
/// one message. A body that tries to reach another node panics.
///
/// ```
/// use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
/// static TICKETS: AtomicU64 = AtomicU64::new(0);
///
/// farspan::run(|| {
///     let ticket = farspan::on_fast(farspan::locale(0), (), |()| TICKETS.fetch_add(1, Relaxed)).wait()?;
///     assert_eq!(ticket, 0);
///     Ok(())
/// })?;
/// # Ok::<(), farspan::Error>(())
/// ```
pub fn on_fast<A: Wire, R: Wire>(at: Locale, args: A, body: fn(A) -> R) -> Op<R> {
    Request { topic: Topic::FastCall, invoke: invoke::<A, R>, body: body as usize, object: None }
        .start(at, encode(&args))
}

/// # Safety
/// `body` must be the address of a `fn(&Team, A) -> Result<R>`.
unsafe fn invoke_team<A: Wire, R: Wire>(
    body: usize,
    _: Option<&(dyn Any + Send + Sync)>,
    args: &[u8],
) -> Result<Vec<u8>> {
    // SAFETY: passed on to the caller.
    let body = unsafe { std::mem::transmute::<usize, fn(&Team, A) -> Result<R>>(body) };
    let (id, args) = args.split_first_chunk().expect("a team's id comes first");
    // Every member hears of a failure, the caller among them.
    let outcome = Team::of_all(u64::from_ne_bytes(*id)).perform(|team| body(team, decode(args)?));
    encode(&outcome.ok().and_then(Result::ok))
}

/// Runs `body(team, args)` on every locale at once, this one included, and returns their results in order.
/// If it fails or panics on one, the others' collectives return that failure, and so does this.
///
/// ```
/// farspan::run(|| {
///     let totals = farspan::spmd(10, |team, each: usize| team.all_reduce(each, |a, b| a + b))?;
///     assert!(totals.iter().all(|&total| total == 10 * farspan::locales().len()));
///     Ok(())
/// })?;
/// # Ok::<(), farspan::Error>(())
/// ```
pub fn spmd<A: Wire, R: Wire>(args: A, body: fn(&Team, A) -> Result<R>) -> Result<Vec<R>> {
    let (job, id) = (job::get(), Team::fresh_id());
    if let Some(odd) =
        job.members.iter().position(|member| member.build != job.members[job.here].build)
    {
        return Err(Error::Call(format!(
            "{} runs a different binary; use run_spmd",
            job.name(odd)
        )));
    }
    let encoded = [&id.to_ne_bytes()[..], &encode(&args)?].concat();
    offset_of(body as usize)?;
    let start = |at| {
        let request = Request {
            topic: Topic::TeamCall,
            invoke: invoke_team::<A, R>,
            body: body as usize,
            object: None,
        };
        request.start::<Option<R>>(at, Ok(encoded.clone()))
    };
    let others: Vec<_> = crate::locales().filter(|&at| at != crate::here()).map(start).collect();
    let mine = Team::of_all(id).perform(|team| body(team, args));
    let others: Vec<_> = others.into_iter().map(Op::wait).collect();
    let mine = mine.unwrap_or_else(|panic| {
        Err(Error::Panicked { locale: crate::here(), message: panic_message(&*panic) })
    })?;
    let unwrap = |result: Result<Option<R>>| {
        Ok(result?.expect("a body ends well on all members or on none"))
    };
    let mut results = others.into_iter().map(unwrap).collect::<Result<Vec<_>>>()?;
    results.insert(job.here, mine);
    Ok(results)
}
