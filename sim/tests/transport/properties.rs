//! Random operations under random faults, against a model that does them one after another.

use std::time::Duration;

use fastrand::Rng;
use quickcheck::{Arbitrary, Gen, QuickCheck};
use softib_transport::*;
use softib_wire::{Mtu, Psn};

use crate::model::{Flow, Receives, Work};
use crate::pair::{Pair, Setup};

/// The size of the responder's memory, and of each receive.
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
        let mut flows = [(0, pair.a, pair.b), (1, pair.b, pair.a)].map(|(index, from, to)| {
            let mut flow = Flow::new(&mut pair.net, from, to, SIZE, index as u64);
            self.work[index].iter().for_each(|&work| flow.post(&mut pair.net, work));
            (flow, Receives::own(to, SIZE))
        });
        pair.net.run_for(self.receive_delay);
        for (work, (_, receives)) in self.work.iter().zip(&mut flows) {
            // One more than is needed, for a message that is delivered twice to fall into.
            let messages = work.iter().filter(|work| work.op.takes_receive()).count();
            (0..=messages).for_each(|_| receives.post(&mut pair.net));
        }
        pair.settle();
        flows.map(|(flow, receives)| outcome(&mut pair, flow, receives))
    }
}

/// Shows the model what has happened in one direction.
fn outcome(pair: &mut Pair, mut flow: Flow, mut receives: Receives) -> Outcome {
    let [requester_broken, responder_broken] =
        [flow.requester, flow.responder].map(|end| end.info(&pair.net).state == QpState::Error);
    for done in pair.receives(flow.responder) {
        match receives.complete(&done) {
            Some(bytes) => flow.receive(&done, &bytes),
            None => assert!(responder_broken),
        }
    }
    assert!(!responder_broken || receives.left() == 0);
    pair.sends(flow.requester).iter().for_each(|done| flow.complete(done));
    flow.expect_all_ended();
    flow.check_memory();

    let Some(status) = flow.failure() else { return Outcome::Delivered };
    assert!(requester_broken && matches!(status, Status::RetryExceeded | Status::Flushed));
    Outcome::Failed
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
        Self::random(&mut Rng::with_seed(u64::arbitrary(g)), QpType::Rc, SIZE)
    }
}
