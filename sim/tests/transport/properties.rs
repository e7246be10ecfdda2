//! Random operations under random faults, against a model that does them one after another.

use std::time::Duration;

use quickcheck::{Arbitrary, Gen, QuickCheck};
use softib_transport::*;
use softib_wire::{Immediate, Key, Mtu, Psn, Trailer};

use crate::pair::{End, Pair, Setup, random_bytes};

/// The size of the responder's memory, and of each request's own local buffer.
const SIZE: u32 = 20_000;

#[test]
fn delivery_is_exactly_once_and_in_order_or_ends_in_a_clean_error() {
    check(1, |case| _ = case.run());
}

#[test]
fn mild_faults_never_end_in_an_error() {
    check(2, |mut case| {
        case.setup.retries = Retries::MAX;
        case.faults.drop /= 20.0;
        case.faults.corrupt /= 20.0;
        assert_eq!(case.run(), [Outcome::Delivered; 2]);
    });
}

/// Without this, the first property could hold by never meeting an error, or nothing else.
#[test]
fn the_cases_meet_both_outcomes() {
    let mut generator = Gen::from_size_and_seed(30, 1);
    let outcomes: Vec<_> = (0..60).flat_map(|_| Case::arbitrary(&mut generator).run()).collect();
    let failures = outcomes.iter().filter(|&&outcome| outcome == Outcome::Failed).count();
    assert!((10..110).contains(&failures), "{failures} of 120 failed");
}

fn check(seed: u64, property: fn(Case)) {
    QuickCheck::new().rng(Gen::from_size_and_seed(30, seed)).tests(400).quickcheck(property);
}

#[derive(Clone, Debug)]
struct Case {
    setup: Setup,
    faults: Faults,
    /// What each end asks of the other, both at once.
    work: [Vec<Work>; 2],
    /// Receives are posted this late, which draws RNR NAKs.
    receive_delay: Duration,
}

/// Chances in percent.
#[derive(Clone, Copy, Debug)]
struct Faults {
    drop: f64,
    duplicate: f64,
    reorder: f64,
    corrupt: f64,
    delay: Duration,
}

#[derive(Clone, Copy, Debug)]
struct Work {
    op: Op,
    addr: u32,
    len: u32,
    /// Where the local buffer is cut in two entries.
    cut: u32,
    signaled: bool,
    inline: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Op {
    Send(Option<Immediate>),
    Write(Option<Immediate>),
    Read,
    FetchAdd(u64),
    /// Whether the word will have the value that it is compared with.
    CompareSwap(bool),
    AtomicWrite(u64),
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Outcome {
    Delivered,
    Failed,
}

impl Case {
    fn run(&self) -> [Outcome; 2] {
        let mut pair = Pair::new(self.setup);
        let Faults { drop, duplicate, reorder, corrupt, delay } = self.faults;
        pair.set_faults(&format!(
            "drop={drop}%,duplicate={duplicate}%,reorder={reorder}%,corrupt={corrupt}%,delay={delay:?}"
        ));
        let (a, b) = (pair.a, pair.b);
        let mut flows = [
            Flow::post(&mut pair, a, b, &self.work[0]),
            Flow::post(&mut pair, b, a, &self.work[1]),
        ];
        pair.net.run_for(self.receive_delay);
        flows.iter_mut().for_each(|flow| flow.post_receives(&mut pair));
        pair.settle();
        flows.map(|flow| flow.check(&mut pair))
    }
}

/// The requests in one direction, and what the model expects of each.
struct Flow {
    requester: End,
    responder: End,
    memory: Buffer,
    /// The responder's memory before each request, and after the last.
    states: Vec<Vec<u8>>,
    steps: Vec<Step>,
    receives: Vec<Buffer>,
}

struct Step {
    work: Work,
    local: Buffer,
    /// The local bytes once the request is complete.
    result: Vec<u8>,
}

impl Flow {
    fn post(pair: &mut Pair, requester: End, responder: End, work: &[Work]) -> Self {
        let mut model = random_bytes(u64::MAX, SIZE as usize);
        let (memory, rkey) = pair.buffer(responder, model.clone());
        let (mut states, mut steps) = (vec![model.clone()], Vec::new());
        for (id, &work) in (0..).zip(work) {
            let data = random_bytes(id, work.len as usize);
            let (local, lkey) = pair.buffer(requester, data.clone());
            let (op, result) = work.apply(&mut model, rkey, &data);
            let sges = split(lkey, work.len, work.cut);
            let request = match work.inline && work.len <= 64 && work.op.carries_data() {
                true => SendRequest::inline(id, op, &data),
                false => SendRequest::new(id, op, &sges),
            };
            // Without a fence, a READ may see what later requests write.
            let mut flags = SendFlags::empty();
            flags.set(SendFlags::FENCE, work.op.writes() && work.overlaps_a_read(&steps));
            flags.set(SendFlags::SIGNALED, work.signaled);
            pair.post_send(requester, request.flags(flags));
            states.push(model.clone());
            steps.push(Step { work, local, result });
        }
        Self { requester, responder, memory, states, steps, receives: Vec::new() }
    }

    fn post_receives(&mut self, pair: &mut Pair) {
        // One more than is needed, for a message that is delivered twice to fall into.
        for id in 0..=self.messages().count() as u64 {
            let (buffer, lkey) = pair.buffer(self.responder, vec![0; SIZE as usize]);
            pair.post_recv(self.responder, id, &split(lkey, SIZE, 1500));
            self.receives.push(buffer);
        }
    }

    fn messages(&self) -> impl Iterator<Item = (usize, &Step)> {
        let takes_receive = |op| matches!(op, Op::Send(_) | Op::Write(Some(_)));
        self.steps.iter().enumerate().filter(move |(_, step)| takes_receive(step.work.op))
    }

    fn check(&self, pair: &mut Pair) -> Outcome {
        let succeeded = self.check_sends(&pair.sends(self.requester));
        let broken =
            |end: End| pair.net[end.host].query_qp(end.qpn).unwrap().state == QpState::Error;
        let (requester_broken, responder_broken) = (broken(self.requester), broken(self.responder));
        assert!(requester_broken || succeeded == self.steps.len());
        self.check_receives(&pair.receives(self.responder), succeeded, responder_broken);

        // The responder has done what succeeded, perhaps more, and at most one request in part.
        let memory = self.memory.to_vec();
        let is_between = |before: &[u8], after: &[u8]| {
            let done = memory.iter().zip(after).take_while(|(is, will_be)| is == will_be).count();
            memory[done..] == before[done..]
        };
        let later = &self.states[succeeded..];
        assert!(memory == later[0] || later.windows(2).any(|pair| is_between(&pair[0], &pair[1])));
        if succeeded == self.steps.len() { Outcome::Delivered } else { Outcome::Failed }
    }

    /// Returns how many requests succeeded.
    fn check_sends(&self, completions: &[Completion]) -> usize {
        let first_error = completions.iter().find(|done| done.status != Status::Success);
        let succeeded = first_error.map_or(self.steps.len(), |done| done.id as usize);
        let expected = self
            .steps
            .iter()
            .enumerate()
            .filter(|(id, step)| step.work.signaled || *id >= succeeded);
        assert!(completions.iter().map(|done| done.id as usize).eq(expected.map(|(id, _)| id)));
        for done in completions.iter().filter(|done| done.id as usize >= succeeded) {
            let is_cause = done.id as usize == succeeded && done.status == Status::RetryExceeded;
            assert!(is_cause || done.status == Status::Flushed, "{done:?}");
        }
        for (id, step) in self.steps[..succeeded].iter().enumerate() {
            assert!(step.local.to_vec() == step.result, "request {id} has the wrong bytes");
        }
        succeeded
    }

    fn check_receives(&self, completions: &[Completion], succeeded: usize, broken: bool) {
        let delivered =
            completions.iter().take_while(|done| done.status == Status::Success).count();
        let at_least = self.messages().filter(|(id, _)| *id < succeeded).count();
        assert!((at_least..=self.messages().count()).contains(&delivered));
        assert_eq!(completions.len(), if broken { self.receives.len() } else { delivered });
        assert!(completions.iter().map(|done| done.id).eq(0..completions.len() as u64));
        assert!(completions[delivered..].iter().all(|done| done.status == Status::Flushed));

        for ((done, (_, step)), buffer) in
            completions[..delivered].iter().zip(self.messages()).zip(&self.receives)
        {
            let (kind, immediate, mut bytes) = match step.work.op {
                Op::Send(immediate) => (WorkKind::Recv, immediate, step.result.clone()),
                Op::Write(immediate) => (WorkKind::RecvWrite, immediate, Vec::new()),
                _ => unreachable!("only these take a receive"),
            };
            bytes.resize(SIZE as usize, 0);
            assert_eq!(
                (done.kind, done.len, done.trailer),
                (kind, step.work.len, trailer(immediate))
            );
            assert!(buffer.to_vec() == bytes, "receive {} has the wrong bytes", done.id);
        }
    }
}

impl Work {
    /// Does it to the model. Returns the operation to post, and the local bytes afterwards.
    fn apply(&self, model: &mut [u8], rkey: Key, local: &[u8]) -> (SendOp, Vec<u8>) {
        let remote = Remote { addr: self.addr.into(), rkey };
        let target = &mut model[self.addr as usize..][..self.len as usize];
        let before = target.to_vec();
        let word = target.first_chunk().map_or(0, |bytes| u64::from_ne_bytes(*bytes));
        let mut store = |word: u64| target.copy_from_slice(&word.to_ne_bytes());
        match self.op {
            Op::Send(immediate) => (SendOp::Send(trailer(immediate)), local.to_vec()),
            Op::Write(immediate) => {
                target.copy_from_slice(local);
                (SendOp::Write(remote, immediate), local.to_vec())
            }
            Op::Read => (SendOp::Read(remote), before),
            Op::FetchAdd(addend) => {
                store(word.wrapping_add(addend));
                (SendOp::FetchAdd(remote, addend), before)
            }
            Op::CompareSwap(hits) => {
                let (compare, swap) = (if hits { word } else { !word }, word.rotate_left(1) ^ 1);
                store(if hits { swap } else { word });
                (SendOp::CompareSwap { remote, compare, swap }, before)
            }
            Op::AtomicWrite(new) => {
                store(new);
                (SendOp::AtomicWrite(remote, new.to_ne_bytes()), local.to_vec())
            }
        }
    }

    fn overlaps_a_read(&self, earlier: &[Step]) -> bool {
        let overlaps =
            |read: Work| read.addr < self.addr + self.len && self.addr < read.addr + read.len;
        earlier.iter().any(|step| step.work.op == Op::Read && overlaps(step.work))
    }
}

impl Op {
    fn carries_data(self) -> bool {
        matches!(self, Self::Send(_) | Self::Write(_))
    }

    fn writes(self) -> bool {
        !matches!(self, Self::Send(_) | Self::Read)
    }
}

fn trailer(immediate: Option<Immediate>) -> Trailer {
    immediate.map_or(Trailer::None, Trailer::Immediate)
}

fn split(lkey: Key, len: u32, cut: u32) -> [Sge; 2] {
    [Sge { addr: 0, len: cut, lkey }, Sge { addr: cut.into(), len: len - cut, lkey }]
}

impl Arbitrary for Case {
    fn arbitrary(g: &mut Gen) -> Self {
        let mut chance = || *g.choose(&[0.0, 0.0, 1.0, 10.0, 30.0]).unwrap();
        let (drop, duplicate, reorder, corrupt) = (chance(), chance(), chance(), chance() / 3.0);
        let mut micros = || Duration::from_micros(*g.choose(&[0, 0, 30, 3000]).unwrap());
        let (delay, receive_delay) = (micros(), micros());
        let setup = Setup {
            seed: u64::arbitrary(g),
            mtus: [*g.choose(&Mtu::ALL).unwrap(); 2],
            first_psn: Psn::default().minus(u32::arbitrary(g) % 400),
            window: *g.choose(&[None, Some(20_000), Some(1 << 20)]).unwrap(),
            retries: Retries::truncate(*g.choose(&[0, 2, 7, 7]).unwrap()),
            max_rd_atomic: *g.choose(&[1, 2, 16]).unwrap(),
        };
        let faults = Faults { drop, duplicate, reorder, corrupt, delay };
        Self { setup, faults, work: [Vec::arbitrary(g), Vec::arbitrary(g)], receive_delay }
    }

    fn shrink(&self) -> Box<dyn Iterator<Item = Self>> {
        let (case, [a, b]) = (self.clone(), self.work.clone());
        Box::new((a, b).shrink().map(move |(a, b)| Self { work: [a, b], ..case.clone() }))
    }
}

impl Arbitrary for Work {
    fn arbitrary(g: &mut Gen) -> Self {
        let (immediate, word) = (Option::arbitrary(g).map(Immediate), u64::arbitrary(g));
        let atomics =
            [Op::FetchAdd(word), Op::CompareSwap(bool::arbitrary(g)), Op::AtomicWrite(word)];
        let atomic = *g.choose(&atomics).unwrap();
        let op = *g.choose(&[Op::Send(immediate), Op::Write(immediate), Op::Read, atomic]).unwrap();
        let (addr, len) = if op == atomic {
            (8 * (u32::arbitrary(g) % 4), 8)
        } else {
            let lengths = [0, u32::arbitrary(g) % 65, 256 << (word % 6), u32::arbitrary(g) % SIZE];
            let len = *g.choose(&lengths).unwrap();
            (u32::arbitrary(g) % (SIZE - len), len)
        };
        let cut = u32::arbitrary(g) % (len + 1);
        Self { op, addr, len, cut, signaled: bool::arbitrary(g), inline: bool::arbitrary(g) }
    }
}
