//! Whether the program is calling without a break.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use softib_transport::Instant;

/// A longer gap between two calls ends a run of them.
const GAP: Duration = Duration::from_micros(50);
/// A run is relied on once it is this long.
const SUSTAINED: Duration = Duration::from_micros(200);
/// Stands for the end of a call that has not ended. However long that takes, it is no gap.
const INSIDE: u64 = u64::MAX;

/// The current run of posts and polls, in nanoseconds. Only the holder of the engine extends it.
#[derive(Default)]
pub(super) struct Calls {
    first: AtomicU64,
    last: AtomicU64,
}

impl Calls {
    pub(super) fn enter(&self, now: Instant) {
        if now - Instant::from_nanos(self.last.load(Relaxed)) > GAP {
            self.first.store(now.as_nanos(), Relaxed);
        }
        self.last.store(INSIDE, Relaxed);
    }

    pub(super) fn leave(&self, now: Instant) {
        self.last.store(now.as_nanos(), Relaxed);
    }

    /// The program has said that it will sleep.
    pub(super) fn end_run(&self) {
        self.last.store(0, SeqCst);
    }

    pub(super) fn was_ended(&self) -> bool {
        self.last.load(SeqCst) == 0
    }

    pub(super) fn is_sustained(&self, now: Instant) -> bool {
        let [first, last] =
            [&self.first, &self.last].map(|at| Instant::from_nanos(at.load(SeqCst)));
        now - last <= GAP && last.min(now) - first >= SUSTAINED
    }
}
