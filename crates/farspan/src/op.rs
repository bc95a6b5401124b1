//! The handle of an operation that is under way.

use std::future::Future;
use std::pin::Pin;
use std::task::{Context, Poll};

use crate::engine::SlotId;
use crate::{Result, job};

/// A transfer or a remote call that has started. It proceeds whether or not the handle is used.
///
/// [`wait`](Op::wait) for it, [`test`](Op::test) it, or `.await` it on any executor. Dropping the handle
/// detaches the operation: an enclosing [`finish`](crate::finish) waits for it and reports its failure.
/// A transfer owns its buffer, so leaking the handle leaks the buffer and harms nothing.
///
/// ```
/// farspan::run(|| {
///     let mut answer = farspan::on(farspan::here(), 6, |n: u32| n * 7);
///     while !answer.test() {
///         // Other work goes here.
///     }
///     assert_eq!(answer.wait()?, 42);
///     Ok(())
/// })?;
/// # Ok::<(), farspan::Error>(())
/// ```
pub struct Op<T: Send + 'static> {
    /// Present until the operation is known to be complete.
    slot: Option<SlotId>,
    state: State<T>,
}

enum State<T> {
    /// A transfer's buffer, or a result that is known.
    Value(Result<T>),
    /// A call's result is still to come.
    Call(fn(&[u8]) -> Result<T>),
    Taken,
}

impl<T: Send + 'static> Op<T> {
    /// `buffer` must keep its memory where it is when it is moved.
    pub(crate) fn transfer(slot: Option<SlotId>, buffer: T) -> Op<T> {
        Op { slot, state: State::Value(Ok(buffer)) }
    }

    pub(crate) fn call(slot: Result<SlotId>, decode: fn(&[u8]) -> Result<T>) -> Op<T> {
        match slot {
            Ok(slot) => Op { slot: Some(slot), state: State::Call(decode) },
            Err(error) => Op { slot: None, state: State::Value(Err(error)) },
        }
    }

    fn settle(&mut self, call: Option<crate::call::Outstanding>) {
        self.slot = None;
        if let (State::Call(decode), Some(mut call)) = (&self.state, call) {
            self.state = State::Value(call.outcome().and_then(|bytes| decode(&bytes)));
        }
    }

    fn take(&mut self) -> Result<T> {
        match std::mem::replace(&mut self.state, State::Taken) {
            State::Value(value) => value,
            _ => panic!("this operation's result has already been taken"),
        }
    }

    /// Waits until the operation is complete. Only a remote call can fail.
    pub fn wait(mut self) -> Result<T> {
        if let Some(slot) = self.slot {
            self.settle(job::engine().wait_for(slot).call);
        }
        self.take()
    }

    /// Whether the operation is complete, so that [`wait`](Op::wait) would return at once.
    pub fn test(&mut self) -> bool {
        let Some(slot) = self.slot else { return true };
        let mut engine = job::engine();
        engine.poll_now();
        let finished = engine.slots.take(slot);
        drop(engine);
        finished.map(|slot| self.settle(slot.call)).is_some()
    }
}

impl<T: Send + 'static> Unpin for Op<T> {}

impl<T: Send + 'static> Future for Op<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        if let Some(slot) = self.slot {
            // A waker is the executor's code, which must not run under the lock.
            let mut waker = Some(context.waker().clone());
            let mut engine = job::engine();
            engine.poll();
            let Some(finished) = engine.slots.take(slot) else {
                std::mem::swap(&mut engine.slots[slot].waker, &mut waker);
                engine.arm();
                return Poll::Pending;
            };
            drop(engine);
            self.settle(finished.call);
        }
        Poll::Ready(self.take())
    }
}

impl<T: Send + 'static> Drop for Op<T> {
    fn drop(&mut self) {
        let state = std::mem::replace(&mut self.state, State::Taken);
        let Some(slot) = self.slot else {
            if let State::Value(Err(error)) = state {
                crate::call::Task::current().fail(error);
            }
            return;
        };
        // If locking panics, in a fast call's body, the buffer must not be freed.
        let state = std::mem::ManuallyDrop::new(state);
        let mut engine = job::engine();
        let state = std::mem::ManuallyDrop::into_inner(state);
        match engine.slots.take(slot) {
            Some(finished) => finished.call.into_iter().for_each(crate::call::Outstanding::abandon),
            None if matches!(state, State::Value(_)) => {
                return engine.slots.detach(slot, Box::new(state));
            }
            None => engine.slots.detach(slot, Box::new(())),
        }
        drop(engine);
    }
}
