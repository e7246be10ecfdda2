//! Two connected puppets, and a model of what their memory should hold.

use std::net::IpAddr;
use std::ops::Range;

use softib_interop::Host;
use softib_interop::puppet::{Puppet, hash, pattern};

/// The PSN wraps early in every connection.
const FIRST_PSN: u32 = 0xff_fff0;

/// The responder's word that atomics work on. Other requests use what follows it.
const WORD: Range<usize> = 0..8;

/// Bytes between buffers, which must stay as they are. Odd, so that buffers are misaligned.
const GAP: usize = 13;

#[derive(Clone, Copy)]
pub struct Setup {
    pub requester: Host,
    pub responder: Host,
    pub mtu: usize,
}

#[derive(Clone, Copy)]
pub struct Retries {
    pub timeout: u8,
    pub retry: u8,
    pub rnr_retry: u8,
}

impl Retries {
    /// A timeout of 4 s, which the guest's slowness does not reach.
    pub const PATIENT: Self = Self { timeout: 20, retry: 6, rnr_retry: 7 };

    /// For a lossy link. rxe waits out a timeout for every gap in a READ, and with 7 retries never
    /// gives up, so it can be hasty. softib does give up, and must outlast a stalled guest.
    pub fn brisk(requester: Host) -> Self {
        let timeout = if let Host::Rxe(_) = requester { 14 } else { 16 };
        Self { timeout, retry: 7, rnr_retry: 7 }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Op {
    Send,
    SendImm,
    Write,
    WriteImm,
    Read,
    FetchAdd,
    /// A compare-swap that finds what it expects.
    SwapHit,
    SwapMiss,
}

/// Values of `ibv_wc_status`.
#[derive(Clone, Copy)]
pub enum Status {
    Success = 0,
    Flushed = 5,
    RemoteAccess = 10,
    RetryExceeded = 12,
    RnrRetryExceeded = 13,
}

#[derive(Debug)]
pub struct Request {
    id: u64,
    op: Op,
    local: Range<usize>,
    remote: Range<usize>,
    pub rkey: u64,
    /// The immediate, or the addend, or the values to compare and to swap in.
    operands: [u64; 2],
    /// What an atomic should find.
    word: u64,
}

pub struct Pair {
    setup: Setup,
    requester: End,
    responder: End,
    /// The responder's region.
    addr: u64,
    rkey: u64,
    /// What the atomics planned so far leave in [`WORD`].
    word: u64,
    /// The buffers planned since the last check of memory end here.
    used: usize,
    next_id: u64,
}

struct End {
    puppet: Puppet,
    model: Vec<u8>,
}

impl Pair {
    pub fn connect(setup: Setup, retries: Retries) -> Self {
        let start = |host| End { puppet: Puppet::start(host), model: Vec::new() };
        let (requester, responder) = (start(setup.requester), start(setup.responder));
        let mut pair =
            Self { setup, requester, responder, addr: 0, rkey: 0, word: 0, used: 0, next_id: 0 };
        pair.reconnect(retries);
        pair.refill();
        pair
    }

    /// Replaces both QPs.
    pub fn reconnect(&mut self, Retries { timeout, retry, rnr_retry }: Retries) {
        let near = self.requester.puppet.ask("create");
        let far = self.responder.puppet.ask("create");
        (self.addr, self.rkey) = (far[1], far[2]);
        let mtu = self.setup.mtu;
        for (end, peer, qpn) in [
            (&mut self.requester, self.setup.responder, far[0]),
            (&mut self.responder, self.setup.requester, near[0]),
        ] {
            let gid = match peer.addr() {
                IpAddr::V4(addr) => addr.to_ipv6_mapped(),
                IpAddr::V6(addr) => addr,
            };
            end.puppet.ask(&format!(
                "connect {gid} {qpn} {FIRST_PSN} {mtu} {timeout} {retry} {rnr_retry}"
            ));
        }
    }

    /// Posts all of `requests` before it waits for any, and checks all that they did.
    pub fn run(&mut self, requests: impl IntoIterator<Item = (Op, usize)>) {
        let requests: Vec<_> = requests.into_iter().map(|(op, size)| self.plan(op, size)).collect();
        requests.iter().for_each(|request| self.post_receive(request));
        requests.iter().for_each(|request| self.post(request));
        requests.iter().for_each(|request| self.expect_success(request));
        self.check_memory();
    }

    /// Picks fresh buffers and operands.
    pub fn plan(&mut self, op: Op, size: usize) -> Request {
        self.next_id += 1;
        let (id, word) = (self.next_id, self.word);
        let noise = id.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let (operands, next_word) = match op {
            Op::FetchAdd => ([noise, 0], word.wrapping_add(noise)),
            Op::SwapHit => ([word, noise], noise),
            Op::SwapMiss => ([!word, noise], word),
            _ => ([noise >> 32, 0], word),
        };
        self.word = next_word;

        let atomic = matches!(op, Op::FetchAdd | Op::SwapHit | Op::SwapMiss);
        let start = (self.used + GAP).next_multiple_of(if atomic { 8 } else { 1 });
        let local = start..start + size;
        let remote = if atomic { WORD } else { local.start + 1..local.end + 1 };
        self.used = local.end + 1;
        Request { id, op, local, remote, rkey: self.rkey, operands, word }
    }

    /// Posts the receive that `request` consumes, if any.
    pub fn post_receive(&mut self, Request { id, op, remote, .. }: &Request) {
        let room = match op {
            Op::Send | Op::SendImm => remote.len() + GAP / 2,
            Op::WriteImm => 0,
            _ => return,
        };
        self.responder.puppet.ask(&format!("recv {id} {} {room}", remote.start));
    }

    pub fn post(&mut self, request: &Request) {
        let Request { id, op, local, remote, rkey, operands: [a, b], .. } = request;
        let opcode = match op {
            Op::Write => 0,
            Op::WriteImm => 1,
            Op::Send => 2,
            Op::SendImm => 3,
            Op::Read => 4,
            Op::SwapHit | Op::SwapMiss => 5,
            Op::FetchAdd => 6,
        };
        let (offset, size, addr) = (local.start, local.len(), self.addr + remote.start as u64);
        self.requester
            .puppet
            .ask(&format!("post {id} {offset} {size} {opcode} {addr} {rkey} {a} {b}"));
    }

    /// Checks the completions at both ends, and applies the request to the model.
    pub fn expect_success(&mut self, request: &Request) {
        self.expect_status(request, Status::Success);
        let Request { id, op, operands: [a, b], word, .. } = *request;
        let local = &mut self.requester.model[request.local.clone()];
        let remote = &mut self.responder.model[request.remote.clone()];
        match op {
            Op::Send | Op::SendImm | Op::Write | Op::WriteImm => remote.copy_from_slice(local),
            Op::Read | Op::SwapMiss => local.copy_from_slice(remote),
            Op::FetchAdd | Op::SwapHit => {
                local.copy_from_slice(remote);
                let result = if op == Op::FetchAdd { word.wrapping_add(a) } else { b };
                remote.copy_from_slice(&result.to_ne_bytes());
            }
        }

        let with_immediate = [id, Status::Success as u64, local.len() as u64, a];
        let expected = match op {
            Op::Send => &with_immediate[..3],
            Op::SendImm | Op::WriteImm => &with_immediate,
            _ => return,
        };
        assert_eq!(self.responder.puppet.ask("poll"), expected, "the receive of {request:?}");
    }

    /// Checks that `request` fails, that the QP flushes what comes next, and that no memory changed.
    pub fn expect_failure(&mut self, request: &Request, status: Status) {
        self.expect_status(request, status);
        let next = self.plan(Op::Write, 8);
        self.post(&next);
        self.expect_status(&next, Status::Flushed);
        self.check_memory();
    }

    fn expect_status(&mut self, request: &Request, status: Status) {
        let completion = self.requester.puppet.ask("poll");
        assert_eq!(completion[..2], [request.id, status as u64], "id and status of {request:?}");
    }

    /// Compares the buffers used, and the gaps around them, with the model. Then starts afresh.
    pub fn check_memory(&mut self) {
        let size = self.used + self.setup.mtu;
        for (name, end) in [("requester", &mut self.requester), ("responder", &mut self.responder)]
        {
            let mut agrees =
                |size| end.puppet.ask(&format!("hash 0 {size}")) == [hash(&end.model[..size])];
            if !agrees(size) {
                let offsets: Vec<_> = (0..size).collect();
                let first = offsets.partition_point(|offset| agrees(offset + 1));
                panic!("the {name}'s memory is wrong at byte {first}, by request {}", self.next_id);
            }
        }
        self.refill();
    }

    fn refill(&mut self) {
        for (side, end) in [&mut self.requester, &mut self.responder].into_iter().enumerate() {
            let seed = 2 * self.next_id as u32 + side as u32;
            end.puppet.ask(&format!("fill {seed}"));
            end.model = pattern(seed);
        }
        self.word = u64::from_ne_bytes(self.responder.model[WORD].try_into().unwrap());
        self.used = WORD.end;
    }
}
