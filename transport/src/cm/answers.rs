//! Final answers (REJ and SIDR_REP), kept for a while in case they were lost.
//!
//! Nothing acknowledges them. Without this memory, a repeated request would reach the application
//! as a new one.

use std::collections::{HashMap, VecDeque};

use softib_wire::Gid;
use softib_wire::cm::CommId;

use super::Transmit;
use crate::Instant;

/// The oldest answers are forgotten early to stay within this many.
const CAPACITY: usize = 2048;

#[derive(Debug, Default)]
pub(super) struct Answers {
    by_request: HashMap<(Gid, CommId), (Instant, Transmit)>,
    oldest_first: VecDeque<(Gid, CommId)>,
}

impl Answers {
    pub fn keep(&mut self, request: CommId, answer: Transmit, until: Instant) {
        let key = (answer.destination, request);
        if self.by_request.insert(key, (until, answer)).is_none() {
            self.oldest_first.push_back(key);
        }
        if self.oldest_first.len() > CAPACITY
            && let Some(oldest) = self.oldest_first.pop_front()
        {
            self.by_request.remove(&oldest);
        }
    }

    pub fn find(&self, now: Instant, peer: Gid, request: CommId) -> Option<Transmit> {
        let &(until, answer) = self.by_request.get(&(peer, request))?;
        (now < until).then_some(answer)
    }
}
