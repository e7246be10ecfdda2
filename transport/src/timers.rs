//! The queue of deadlines, earliest first.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use softib_wire::Qpn;

use crate::Instant;

/// When to look at which queue pair.
///
/// Deadlines mostly move later, with every ACK. An entry is therefore left where it is, and its
/// queue pair asks for a new one when the old one comes up.
#[derive(Default)]
pub(crate) struct Timers(BinaryHeap<Reverse<(Instant, Qpn)>>);

impl Timers {
    pub(crate) fn insert(&mut self, at: Instant, qpn: Qpn) {
        self.0.push(Reverse((at, qpn)));
    }

    pub(crate) fn next(&self) -> Option<Instant> {
        self.0.peek().map(|Reverse((at, _))| *at)
    }

    pub(crate) fn pop_due(&mut self, now: Instant) -> Option<(Instant, Qpn)> {
        self.next().filter(|&at| at <= now)?;
        self.0.pop().map(|Reverse(entry)| entry)
    }

    /// Sheds the entries that are no longer `wanted`, once they outnumber the queue pairs.
    pub(crate) fn compact(&mut self, qps: usize, wanted: impl Fn(Instant, Qpn) -> bool) {
        if self.0.len() > 2 * qps + 64 {
            self.0.retain(|&Reverse((at, qpn))| wanted(at, qpn));
        }
    }
}
