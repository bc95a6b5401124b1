//! A value of the program's own on each member of a team.

use std::any::{Any, type_name};
use std::ops::Deref;
use std::sync::Arc;

use crate::call::Request;
use crate::engine::Topic;
use crate::objects::{Contents, Lease};
use crate::wire::{decode, encode};
use crate::{Error, Locale, Op, Outbox, Result, Team, Wire};

struct Hold {
    lease: Lease,
    members: Arc<[usize]>,
}

/// One `T` on each member of a team, which remote calls can reach. It dereferences to this locale's.
///
/// A locale's value stays until every member has dropped its handles and their calls have returned.
///
/// ```
/// use std::sync::Mutex;
///
/// farspan::run_spmd(|team| {
///     let visitors = farspan::PerLocale::new(team, Mutex::new(Vec::new()))?;
///     visitors.on(team.locale(0), team.rank(), |list, rank| list.lock().unwrap().push(rank)).wait()?;
///     visitors.batch(team, |list, rank| list.lock().unwrap().push(rank), |out| out.push(0, team.rank()))?;
///     assert!(team.rank() > 0 || visitors.lock().unwrap().len() == 2 * team.size());
///     Ok(())
/// })?;
/// # Ok::<(), farspan::Error>(())
/// ```
///
/// Calls run on other threads, so the value must be `Sync`:
///
/// ```compile_fail,E0277
/// farspan::run_spmd(|team| farspan::PerLocale::new(team, std::cell::Cell::new(0)).map(drop));
/// ```
pub struct PerLocale<T> {
    value: Arc<T>,
    hold: Arc<Hold>,
}

/// # Safety
/// `body` must be the address of a `fn(&T, A) -> R`.
unsafe fn invoke<T: 'static, A: Wire, R: Wire>(
    body: usize,
    value: Option<&(dyn Any + Send + Sync)>,
    args: &[u8],
) -> Result<Vec<u8>> {
    // SAFETY: passed on to the caller.
    let body = unsafe { std::mem::transmute::<usize, fn(&T, A) -> R>(body) };
    let missing = || {
        Error::Call(format!(
            "locale {} has no part of this PerLocale<{}>",
            crate::here(),
            type_name::<T>()
        ))
    };
    encode(&body(value.and_then(|value| value.downcast_ref()).ok_or_else(missing)?, decode(args)?))
}

impl<T: Send + Sync + 'static> PerLocale<T> {
    /// Collectively publishes each member's `value`.
    #[track_caller]
    pub fn new(team: &Team, value: T) -> Result<Self> {
        let (round, value) = (team.begin("PerLocale::new", type_name::<T>(), 0)?, Arc::new(value));
        let contents = Contents { value: Some(value.clone()), ..Contents::default() };
        let lease = Lease::new(round.meet()?, team.members().clone(), contents);
        round.meet()?;
        Ok(PerLocale { value, hold: Arc::new(Hold { lease, members: team.members().clone() }) })
    }

    fn call<A: Wire, R: Wire>(
        &self,
        topic: Topic,
        at: Locale,
        args: A,
        body: fn(&T, A) -> R,
    ) -> Op<R> {
        let object = Some((self.hold.lease.id, self.hold.clone() as _));
        Request { topic, invoke: invoke::<T, A, R>, body: body as usize, object }
            .start(at, encode(&args))
    }

    /// [`on`](crate::on), with the target's value handed to the body.
    pub fn on<A: Wire, R: Wire>(&self, at: Locale, args: A, body: fn(&T, A) -> R) -> Op<R> {
        self.call(Topic::Call, at, args, body)
    }

    /// [`on_fast`](crate::on_fast), with the target's value handed to the body.
    pub fn on_fast<A: Wire, R: Wire>(&self, at: Locale, args: A, body: fn(&T, A) -> R) -> Op<R> {
        self.call(Topic::FastCall, at, args, body)
    }

    /// [`Team::exchange`], with the receiver's value handed to `apply`: many calls with no results, at the
    /// cost of a few bytes each.
    #[track_caller]
    pub fn batch<V: Wire, R>(
        &self,
        team: &Team,
        mut apply: impl FnMut(&T, V),
        body: impl FnOnce(&mut Outbox<'_, V>) -> R,
    ) -> Result<R> {
        let round = team.begin_on(
            &self.hold.members,
            "PerLocale::batch",
            type_name::<V>(),
            self.hold.lease.id,
        )?;
        round.exchange(|item| apply(&self.value, item), body)
    }
}

impl<T> Clone for PerLocale<T> {
    fn clone(&self) -> Self {
        PerLocale { value: self.value.clone(), hold: self.hold.clone() }
    }
}

impl<T> Deref for PerLocale<T> {
    type Target = T;
    fn deref(&self) -> &T {
        &self.value
    }
}
