//! State that a forked child must not inherit.

use std::sync::atomic::{AtomicPtr, AtomicU32, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// Locks `mutex`, even after a panic: the program was told of that, and may still clean up.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

static FORKS: AtomicU32 = AtomicU32::new(0);

/// Tells a process from its ancestors without a system call.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Generation(u32);

impl Generation {
    #[inline]
    pub(crate) fn current() -> Self {
        Self(FORKS.load(Ordering::Relaxed))
    }
}

/// A static whose value starts afresh in a forked child.
///
/// The parent's value is never dropped there: other threads may have held its locks.
pub(crate) struct PerProcess<T>(AtomicPtr<Version<T>>);

struct Version<T> {
    generation: Generation,
    value: T,
    parent: *const Version<T>,
}

impl<T: Default + Sync> PerProcess<T> {
    pub(crate) const fn new() -> Self {
        Self(AtomicPtr::new(std::ptr::null_mut()))
    }

    pub(crate) fn get(&'static self) -> &'static T {
        loop {
            let newest = self.0.load(Ordering::Acquire);
            // SAFETY: a published version is never freed or changed.
            match unsafe { newest.as_ref() } {
                Some(version) if version.generation == Generation::current() => {
                    return &version.value;
                }
                Some(_) => {}
                None => count_forks(),
            }
            let fresh =
                Version { generation: Generation::current(), value: T::default(), parent: newest };
            let fresh = Box::into_raw(Box::new(fresh));
            if self.0.compare_exchange(newest, fresh, Ordering::AcqRel, Ordering::Acquire).is_err()
            {
                // SAFETY: another thread was first, so this box was never published.
                drop(unsafe { Box::from_raw(fresh) });
            }
        }
    }

    /// The values that this process's ancestors had when they forked.
    pub(crate) fn inherited(&'static self) -> impl Iterator<Item = &'static T> {
        // SAFETY: a published version is never freed or changed.
        let version = |pointer: *const Version<T>| unsafe { pointer.as_ref() };
        std::iter::successors(version(self.0.load(Ordering::Acquire)), move |v| version(v.parent))
            .filter(|version| version.generation != Generation::current())
            .map(|version| &version.value)
    }
}

/// Repeating this is harmless, as generations only have to differ. A `Once` could be caught
/// half-way by a fork.
fn count_forks() {
    extern "C" fn in_child() {
        FORKS.fetch_add(1, Ordering::Relaxed);
    }
    // SAFETY: the handler only touches an atomic, and this library is never unloaded.
    unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
}
