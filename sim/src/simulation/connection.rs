//! A reliable connection between two simulated hosts.

use std::cell::Cell;
use std::collections::VecDeque;
use std::future::poll_fn;
use std::rc::Rc;
use std::task::Poll;

use softib_transport::{
    Access, AckTimeout, AddressVector, Buffer, Memory, PdId, QpAttributes, QpChange, QpSpec,
    QpType, RecvRequest, Registration, Remote, Retries, SendOp, SendRequest, Sge, Status, WorkKind,
};
use softib_wire::{Immediate, Key, Mtu, Psn, Qpn, RnrTimer, Trailer};

use super::Error;
use super::state::{Operation, Queues, Shared};
use crate::HostId;

const MAX_MESSAGE: u32 = 1 << 20;
const RECEIVES: u32 = 16;
const SENDS: u32 = 1 << 15;
const READS: u8 = 16;

/// One end of a reliable connection (RC), with the methods of a live device's `Connection`.
///
/// A message may have 1 MiB, and 16 may wait for [`recv`](Self::recv) before the sender has to. A
/// packet is sent eight times, 67 ms apart, before its operation fails. Dropping an end is like a
/// crash: the peer is not told, and finds out when it next sends.
pub struct Connection {
    state: Shared,
    host: HostId,
    pd: PdId,
    qpn: Qpn,
    /// A receive's id is its index.
    receives: Vec<Region>,
}

/// What the peer sent.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Message {
    /// The bytes of a SEND. For a WRITE with immediate data there are none.
    pub data: Vec<u8>,
    /// The immediate data, if the peer gave any.
    pub immediate: Option<Immediate>,
}

/// Memory that a peer can reach, until it is dropped.
pub struct Region {
    state: Shared,
    host: HostId,
    key: Key,
    memory: Buffer,
}

impl Connection {
    /// Sends a message, and waits until the peer's adapter has it.
    pub async fn send(&self, data: impl Into<Vec<u8>>) -> Result<(), Error> {
        self.perform(SendOp::SEND, data.into()).await.map(drop)
    }

    /// Sends a message with immediate data.
    pub async fn send_with_immediate(
        &self,
        data: impl Into<Vec<u8>>,
        immediate: Immediate,
    ) -> Result<(), Error> {
        self.perform(SendOp::Send(Trailer::Immediate(immediate)), data.into()).await.map(drop)
    }

    /// Waits for the next message. Dropping the future loses none.
    pub async fn recv(&self) -> Result<Message, Error> {
        let done = self.wait(|queues| queues.arrivals.pop_front()).await;
        // On a broken connection it is flushed again, so that every later call fails too.
        self.post_receive(done.id)?;
        check(done.status)?;
        let mut data = vec![0; if done.kind == WorkKind::Recv { done.len as usize } else { 0 }];
        self.receives[done.id as usize].read(0, &mut data)?;
        let immediate = match done.trailer {
            Trailer::Immediate(immediate) => Some(immediate),
            _ => None,
        };
        Ok(Message { data, immediate })
    }

    /// Writes to the peer's memory.
    pub async fn write(&self, target: Remote, data: impl Into<Vec<u8>>) -> Result<(), Error> {
        self.perform(SendOp::Write(target, None), data.into()).await.map(drop)
    }

    /// Writes to the peer's memory, and tells it so by a message without bytes.
    pub async fn write_with_immediate(
        &self,
        target: Remote,
        data: impl Into<Vec<u8>>,
        immediate: Immediate,
    ) -> Result<(), Error> {
        self.perform(SendOp::Write(target, Some(immediate)), data.into()).await.map(drop)
    }

    /// Reads `len` bytes of the peer's memory.
    pub async fn read(&self, source: Remote, len: usize) -> Result<Vec<u8>, Error> {
        self.check_len(len)?;
        self.perform(SendOp::Read(source), vec![0; len]).await.map(Buffer::into_vec)
    }

    /// Adds to an aligned word of the peer's, and gives its old value.
    pub async fn fetch_add(&self, word: Remote, addend: u64) -> Result<u64, Error> {
        self.atomic(SendOp::FetchAdd(word, addend)).await
    }

    /// Replaces an aligned word of the peer's if it equals `compare`, and gives its old value.
    pub async fn compare_swap(&self, word: Remote, compare: u64, swap: u64) -> Result<u64, Error> {
        self.atomic(SendOp::CompareSwap { remote: word, compare, swap }).await
    }

    /// Writes an aligned word of the peer's in one step.
    pub async fn atomic_write(&self, word: Remote, value: u64) -> Result<(), Error> {
        self.perform(SendOp::AtomicWrite(word, value.to_ne_bytes()), Vec::new()).await.map(drop)
    }

    /// Makes `len` zero bytes at this end's host, which all its peers may use as `access` says.
    /// A region may have 2 GiB.
    pub fn alloc(&self, len: usize, access: Access) -> Result<Region, Error> {
        self.check_len(len)?;
        let memory = Buffer::zeroed(len);
        let key = self.register(&memory, access)?;
        Ok(Region { state: self.state.clone(), host: self.host, key, memory })
    }

    /// The host that this end is on.
    pub fn host(&self) -> HostId {
        self.host
    }

    pub(super) fn pair(state: &Shared, a: HostId, b: HostId) -> Result<(Self, Self), Error> {
        let (mut a, mut b) = (Self::new(state, a)?, Self::new(state, b)?);
        let psn = state.borrow_mut().net[a.host].random_psn();
        a.connect(&b, psn)?;
        b.connect(&a, psn)?;
        Ok((a, b))
    }

    fn new(shared: &Shared, host: HostId) -> Result<Self, Error> {
        let mut state = shared.borrow_mut();
        let pd = state.domain(host)?;
        let cq = state.net[host].create_cq(SENDS + RECEIVES)?;
        let mut spec = QpSpec::new(QpType::Rc, pd, cq, cq);
        (spec.capacity.max_send_wr, spec.capacity.max_recv_wr) = (SENDS, RECEIVES);
        spec.signal_all = true;
        let qpn = state.net[host].create_qp(spec)?;
        let (operations, arrivals) = (VecDeque::new(), VecDeque::new());
        state.queues.insert((host, qpn), Queues { cq, operations, arrivals, waiting: Vec::new() });
        Ok(Self { state: shared.clone(), host, pd, qpn, receives: Vec::new() })
    }

    fn connect(&mut self, peer: &Self, psn: Psn) -> Result<(), Error> {
        let mut attributes = QpAttributes::new(Mtu::Mtu4096);
        let address = self.state.borrow().net[peer.host].config().addr;
        (attributes.address, attributes.dest_qp) = (AddressVector::new(address.into()), peer.qpn);
        (attributes.sq_psn, attributes.rq_psn, attributes.access) = (psn, psn, Access::REMOTE);
        attributes.timeout = AckTimeout::truncate(14);
        attributes.min_rnr_timer = RnrTimer::truncate(12);
        (attributes.retry_count, attributes.rnr_retry) = (Retries::MAX, Retries::MAX);
        (attributes.max_rd_atomic, attributes.max_dest_rd_atomic) = (READS, READS);
        for step in &QpChange::steps_to_rts(QpType::Rc, &attributes) {
            let net = &mut self.state.borrow_mut().net;
            let now = net.now();
            net[self.host].modify_qp(now, self.qpn, step)?;
        }
        for id in 0..RECEIVES {
            self.receives.push(self.alloc(MAX_MESSAGE as usize, Access::LOCAL_WRITE)?);
            self.post_receive(id.into())?;
        }
        Ok(())
    }

    async fn atomic(&self, op: SendOp) -> Result<u64, Error> {
        let mut old = [0; 8];
        self.perform(op, old.to_vec())
            .await?
            .read(0, &mut old)
            .map_err(|_| Error::OutsideRegion)?;
        Ok(u64::from_ne_bytes(old))
    }

    /// Carries out `op` on these local bytes, and gives them back.
    async fn perform(&self, op: SendOp, bytes: Vec<u8>) -> Result<Buffer, Error> {
        let (len, memory) = (self.check_len(bytes.len())?, Buffer::from(bytes));
        let key = self.register(&memory, Access::LOCAL_WRITE)?;
        let status = Rc::new(Cell::new(None));
        self.post(op, len, Operation { key, status: status.clone() })?;
        check(self.wait(|_| status.get()).await)?;
        Ok(memory)
    }

    fn post(&self, op: SendOp, len: u32, operation: Operation) -> Result<(), Error> {
        let mut state = self.state.borrow_mut();
        let (now, sges) = (state.net.now(), [Sge { addr: 0, len, lkey: operation.key }]);
        let adapter = &mut state.net[self.host];
        if let Err(error) = adapter.post_send(now, self.qpn, &SendRequest::new(0, op, &sges)) {
            adapter.deregister(operation.key)?;
            return Err(error.into());
        }
        state.queues_of(self.host, self.qpn).operations.push_back(operation);
        Ok(())
    }

    fn post_receive(&self, id: u64) -> Result<(), Error> {
        let net = &mut self.state.borrow_mut().net;
        let sges = [Sge { addr: 0, len: MAX_MESSAGE, lkey: self.receives[id as usize].key }];
        let now = net.now();
        Ok(net[self.host].post_recv(now, self.qpn, &RecvRequest { id, sges: &sges })?)
    }

    async fn wait<T>(&self, mut look: impl FnMut(&mut Queues) -> Option<T>) -> T {
        poll_fn(|cx| {
            let mut state = self.state.borrow_mut();
            let queues = state.queues_of(self.host, self.qpn);
            if let Some(found) = look(queues) {
                return Poll::Ready(found);
            }
            queues.wait(cx.waker());
            Poll::Pending
        })
        .await
    }

    fn register(&self, memory: &Buffer, access: Access) -> Result<Key, Error> {
        let terms = Registration::new(self.pd, 0, memory.len() as u64, access);
        Ok(self.state.borrow_mut().net[self.host].register(terms, Box::new(memory.clone()))?)
    }

    fn check_len(&self, len: usize) -> Result<u32, Error> {
        let max = self.state.borrow().net[self.host].config().limits.max_msg_sz;
        u32::try_from(len).ok().filter(|&len| len <= max).ok_or(Error::TooLong { len, max })
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        let mut state = self.state.borrow_mut();
        let Some(queues) = state.queues.remove(&(self.host, self.qpn)) else { return };
        let now = state.net.now();
        let adapter = &mut state.net[self.host];
        // None of these can fail: the objects exist, and nothing else uses them.
        let _ = adapter.destroy_qp(now, self.qpn).and_then(|()| adapter.destroy_cq(queues.cq));
        let _ = queues.operations.iter().try_for_each(|it| adapter.deregister(it.key));
    }
}

impl Region {
    /// What a peer needs to reach its first byte.
    pub fn remote(&self) -> Remote {
        Remote { addr: 0, rkey: self.key }
    }

    /// Copies bytes out, from `offset` on.
    pub fn read(&self, offset: u64, into: &mut [u8]) -> Result<(), Error> {
        self.memory.read(offset, into).map_err(|_| Error::OutsideRegion)
    }

    /// Copies bytes in, from `offset` on.
    pub fn write(&self, offset: u64, from: &[u8]) -> Result<(), Error> {
        self.memory.write(offset, from).map_err(|_| Error::OutsideRegion)
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        let _ = self.state.borrow_mut().net[self.host].deregister(self.key);
    }
}

fn check(status: Status) -> Result<(), Error> {
    match status {
        Status::Success => Ok(()),
        Status::Flushed => Err(Error::Closed),
        status => Err(Error::Failed(status)),
    }
}
