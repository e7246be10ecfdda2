//! A receive queue, each of whose buffers comes back at most once.

use softib_sim::Network;
use softib_transport::{Buffer, Completion, RecvRequest, SrqId, Status};

use super::split;
use crate::pair::End;

pub struct Receives {
    end: End,
    srq: Option<SrqId>,
    len: u32,
    /// By id. Those that have completed are gone.
    buffers: Vec<Option<Buffer>>,
    completed: usize,
    flushed: bool,
}

impl Receives {
    /// A queue pair's own, with buffers of `len` bytes.
    pub fn own(end: End, len: u32) -> Self {
        Self { end, srq: None, len, buffers: Vec::new(), completed: 0, flushed: false }
    }

    pub fn shared(end: End, srq: SrqId, len: u32) -> Self {
        Self { srq: Some(srq), ..Self::own(end, len) }
    }

    pub fn post(&mut self, net: &mut Network) {
        let (buffer, lkey) = self.end.buffer(net, vec![0; self.len as usize]);
        let sges = split(lkey, self.len, self.len / 13);
        let request = RecvRequest { id: self.buffers.len() as u64, sges: &sges };
        let (now, adapter) = (net.now(), &mut net[self.end.host]);
        match self.srq {
            Some(srq) => adapter.post_srq_recv(srq, &request).unwrap(),
            None => adapter.post_recv(now, self.end.qpn, &request).unwrap(),
        }
        self.buffers.push(Some(buffer));
    }

    /// Takes a completion, and gives its buffer's bytes unless it was flushed.
    pub fn complete(&mut self, done: &Completion) -> Option<Vec<u8>> {
        let buffer = self.buffers[done.id as usize].take().expect("a receive completes only once");
        let is_flushed = done.status == Status::Flushed;
        assert!(is_flushed || done.status == Status::Success, "{done:?}");
        // Messages to several queue pairs end in any order.
        if self.srq.is_none() {
            assert!(done.id == self.completed as u64 && is_flushed >= self.flushed, "{done:?}");
        }
        (self.completed, self.flushed) = (self.completed + 1, is_flushed);
        (!is_flushed).then(|| buffer.to_vec())
    }

    /// How many have been posted and have not completed.
    pub fn left(&self) -> usize {
        self.buffers.len() - self.completed
    }
}
