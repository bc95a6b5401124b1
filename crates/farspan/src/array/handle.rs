//! Arrays as arguments of remote calls. What travels is an id, for which the target finds its own handle.

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::{Atom, AtomicArray, Element, SharedArray, View};

static LIVE: Mutex<BTreeMap<u64, Weak<dyn Any + Send + Sync>>> = Mutex::new(BTreeMap::new());

/// Makes an array findable, then waits until it is so on every member.
#[track_caller]
pub(super) fn share<T: Element>(team: &crate::Team, view: View<T>) -> crate::Result<Arc<View<T>>> {
    let view = Arc::new(view);
    let mut live = LIVE.lock().unwrap_or_else(PoisonError::into_inner);
    live.retain(|_, array| array.strong_count() > 0);
    live.insert(view.region.lease.id, Arc::downgrade(&view) as _);
    drop(live);
    view.begin(team, "the creation of an array")?.meet().map(|_| view)
}

fn find<'de, T: Element, D: Deserializer<'de>>(deserializer: D) -> Result<Arc<View<T>>, D::Error> {
    let id = u64::deserialize(deserializer)?;
    let found =
        LIVE.lock().unwrap_or_else(PoisonError::into_inner).get(&id).and_then(Weak::upgrade);
    found.and_then(|array| array.downcast().ok()).ok_or_else(|| {
        de::Error::custom(
            "it has dropped that array, or never had it; keep it on all members until a barrier",
        )
    })
}

macro_rules! travels_by_id {
    ($($array:ident: $bound:ident),*) => {$(
        impl<T: $bound> Serialize for $array<T> {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                self.0.region.lease.id.serialize(serializer)
            }
        }

        impl<'de, T: $bound> Deserialize<'de> for $array<T> {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                find(deserializer).map($array)
            }
        }

        impl<T> std::ops::Deref for $array<T> {
            type Target = View<T>;
            #[inline(always)]
            fn deref(&self) -> &View<T> {
                &self.0
            }
        }
    )*};
}

travels_by_id!(SharedArray: Element, AtomicArray: Atom);
