//! The network, and who waits for what in it.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::task::Waker;
use std::time::Duration;

use softib_transport::{Completion, CqId, Error, Instant, PdId, Status, WorkKind};
use softib_wire::{Key, Qpn};

use crate::{HostId, Network};

pub(super) type Shared = Rc<RefCell<State>>;

pub(super) struct State {
    pub net: Network,
    /// All connections of a host share one, and so its regions.
    domains: BTreeMap<HostId, PdId>,
    pub queues: BTreeMap<(HostId, Qpn), Queues>,
    /// Each has a number of its own, so that it can be taken back.
    pub sleepers: BTreeMap<(Instant, u64), Waker>,
    pub sleeps: u64,
}

/// What one end of a connection has under way.
pub(super) struct Queues {
    pub cq: CqId,
    /// Oldest first, as they complete.
    pub operations: VecDeque<Operation>,
    pub arrivals: VecDeque<Completion>,
    pub waiting: Vec<Waker>,
}

pub(super) struct Operation {
    /// Its memory stays registered until it completes, even if nobody waits for it any more.
    pub key: Key,
    pub status: Rc<Cell<Option<Status>>>,
}

impl State {
    pub(super) fn new(seed: u64) -> Self {
        Self {
            net: Network::new(seed),
            domains: BTreeMap::new(),
            queues: BTreeMap::new(),
            sleepers: BTreeMap::new(),
            sleeps: 0,
        }
    }

    pub(super) fn domain(&mut self, host: HostId) -> Result<PdId, Error> {
        let pd = self.domains.get(&host).copied().map_or_else(|| self.net[host].alloc_pd(), Ok)?;
        Ok(*self.domains.entry(host).or_insert(pd))
    }

    pub(super) fn queues_of(&mut self, host: HostId, qpn: Qpn) -> &mut Queues {
        self.queues.get_mut(&(host, qpn)).expect("a connection has its queues until it is dropped")
    }

    /// Lets the next thing happen, if there is one by `end`, and wakes whoever waits for it.
    pub(super) fn step_before(&mut self, end: Instant) -> bool {
        // Posting to a broken connection completes at once.
        if self.collect() {
            return true;
        }
        let alarm = self.sleepers.first_key_value().map(|(&(at, _), _)| at).filter(|&at| at <= end);
        if self.net.step_before(alarm.unwrap_or(end)) {
            return true;
        }
        let Some(((at, _), waker)) = alarm.and_then(|_| self.sleepers.pop_first()) else {
            return false;
        };
        self.net.run_for(at - self.net.now());
        waker.wake();
        true
    }

    pub(super) fn is_at_rest(&mut self) -> bool {
        self.sleepers.is_empty() && self.net.settle(Duration::ZERO)
    }

    pub(super) fn elapsed(&self) -> Duration {
        self.net.now() - Instant::ZERO
    }

    /// Hands out the completions that there are, and says whether there were any.
    fn collect(&mut self) -> bool {
        let mut found = false;
        for (&(host, _), queues) in &mut self.queues {
            let adapter = &mut self.net[host];
            while let Some(done) = adapter.poll_cq(queues.cq) {
                if let WorkKind::Recv | WorkKind::RecvWrite = done.kind {
                    queues.arrivals.push_back(done);
                } else if let Some(Operation { key, status }) = queues.operations.pop_front() {
                    status.set(Some(done.status));
                    let _ = adapter.deregister(key);
                }
                queues.waiting.drain(..).for_each(Waker::wake);
                found = true;
            }
        }
        found
    }
}

impl Queues {
    /// Wakes `waker` at the next completion.
    pub(super) fn wait(&mut self, waker: &Waker) {
        if !self.waiting.iter().any(|known| known.will_wake(waker)) {
            self.waiting.push(waker.clone());
        }
    }
}
