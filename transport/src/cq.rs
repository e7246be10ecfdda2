//! Completion queues.

use std::collections::VecDeque;

use softib_wire::Qpn;

use crate::{Completion, Status};

/// Names a completion queue within its adapter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CqId(pub(crate) usize);

/// Which completions an armed queue announces.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Notify {
    /// Errors, and receives of messages that were sent as solicited.
    Solicited,
    /// Any.
    All,
}

pub(crate) struct CompletionQueue {
    entries: VecDeque<Entry>,
    pub(crate) capacity: u32,
    armed: Option<Notify>,
    overrun: bool,
    /// How many send and receive queues complete here.
    pub(crate) users: usize,
}

pub(crate) struct Entry {
    pub(crate) completion: Completion,
    /// The send queue slots that polling this frees: its own, and those of unsignaled requests.
    pub(crate) frees: u32,
    pub(crate) solicited: bool,
}

/// What became of a completion.
pub(crate) enum Pushed {
    Quietly,
    Notifying,
    /// It is the first that did not fit.
    Overrunning,
    /// The queue had overrun before, and stays unusable.
    Lost,
}

impl CompletionQueue {
    pub(crate) fn new(capacity: u32) -> Self {
        Self { entries: VecDeque::new(), capacity, armed: None, overrun: false, users: 0 }
    }

    pub(crate) fn push(&mut self, entry: Entry) -> Pushed {
        if self.overrun {
            return Pushed::Lost;
        }
        if self.len() == self.capacity {
            self.overrun = true;
            return Pushed::Overrunning;
        }
        let urgent = entry.solicited || entry.completion.status != Status::Success;
        self.entries.push_back(entry);
        match self.armed.take_if(|notify| urgent || *notify == Notify::All) {
            Some(_) => Pushed::Notifying,
            None => Pushed::Quietly,
        }
    }

    pub(crate) fn pop(&mut self) -> Option<Entry> {
        self.entries.pop_front()
    }

    /// Asking again for less does not take back an earlier request.
    pub(crate) fn arm(&mut self, notify: Notify) {
        self.armed = self.armed.max(Some(notify));
    }

    /// Takes out the completions of a queue pair that is reset or destroyed.
    pub(crate) fn purge(&mut self, qpn: Qpn) {
        self.entries.retain(|entry| entry.completion.qpn != qpn);
    }

    pub(crate) fn len(&self) -> u32 {
        self.entries.len() as u32
    }
}
