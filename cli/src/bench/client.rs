//! The end that posts the requests and holds the clock.

use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use hdrhistogram::Histogram;
use softib::verbs::{Completion, CompletionQueue, MemoryRegion, QueuePair, SendOp, SendRequest};
use softib::{Device, Key, Mtu, Remote, Status};

use super::control::{self, Control, Message};
use super::plan::{Operation, Pattern, Plan};
use super::report::Report;

pub fn measure(
    device: &Device,
    control: &mut Control,
    plan: Plan,
    mtu: Option<Mtu>,
    duration: Duration,
) -> Result<Report> {
    let pd = device.alloc_pd()?;
    let (cq, qps) = plan.queue_pairs(&pd, mtu.unwrap_or(device.mtu()))?;
    control.send(&Message::Start { plan, endpoints: control::endpoints(&qps) })?;
    let Message::Ready { rkey, endpoints } = control.reply()? else { bail!("an unexpected reply") };
    control::connect(&qps, &endpoints)?;
    let path_mtu = qps[0].query()?.attributes.path_mtu;
    ensure!(mtu.is_none_or(|mtu| mtu == path_mtu), "the links take an MTU of at most {path_mtu}");

    let pattern = Pattern::new(&plan);
    let local = match plan.operation {
        Operation::Write | Operation::Send => pattern.register(&pd)?,
        Operation::Read | Operation::Atomic => plan.landing_region(&pd)?,
    };
    let (remote, counts) = (Remote { addr: 0, rkey: Key(rkey) }, vec![0; qps.len()]);
    let mut run = Run {
        plan,
        pattern,
        local,
        remote,
        cq,
        qps,
        posted: counts.clone(),
        completed: counts,
        verified: true,
    };
    let (elapsed, round_trips) = run.for_duration(duration)?;

    control.send(&Message::Stop { counts: run.completed.clone() })?;
    let Message::Checked { verified, retransmitted_packets } = control.reply()? else {
        bail!("an unexpected reply")
    };
    let mut report = Report::new(plan, path_mtu, &run.completed, elapsed, &round_trips);
    report.verified = verified && run.verified;
    report.retransmitted_packets = retransmitted_packets + retransmitted(&run.qps)?;
    Ok(report)
}

pub fn retransmitted(qps: &[QueuePair]) -> Result<u64> {
    qps.iter().map(|qp| Ok(qp.counters()?.retransmitted_packets)).sum()
}

struct Run {
    plan: Plan,
    pattern: Pattern,
    local: MemoryRegion,
    remote: Remote,
    cq: CompletionQueue,
    /// A request's id is the index of its queue pair.
    qps: Vec<QueuePair>,
    posted: Vec<u64>,
    completed: Vec<u64>,
    verified: bool,
}

impl Run {
    /// Returns how long it took until the last request had completed, and the round trips in
    /// nanoseconds if they were measured.
    fn for_duration(&mut self, duration: Duration) -> Result<(Duration, Histogram<u64>)> {
        let mut round_trips = Histogram::new(3)?;
        let mut done = Vec::new();
        let (start, mut under_way, mut turn) = (Instant::now(), 0, 0);
        let mut hungry: Vec<usize> =
            (0..if self.plan.latency { 1 } else { self.qps.len() }).collect();
        loop {
            let posted_at = Instant::now();
            for qp in hungry.drain(..) {
                under_way += self.fill(qp)?;
            }
            if under_way == 0 {
                return Ok((start.elapsed(), round_trips));
            }
            while self.cq.poll_many(128, |completion| done.push(completion))? == 0 {}
            if self.plan.latency {
                round_trips.record(posted_at.elapsed().as_nanos() as u64)?;
                turn = (turn + 1) % self.qps.len();
            }
            let goes_on = start.elapsed() < duration;
            for completion in done.drain(..) {
                self.check(&completion)?;
                under_way -= 1;
                hungry.extend(goes_on.then_some(if self.plan.latency {
                    turn
                } else {
                    completion.id as usize
                }));
            }
            hungry.dedup();
        }
    }

    /// Posts until a queue pair has its full depth under way, and says how many that took.
    fn fill(&mut self, qp: usize) -> Result<u64> {
        let numbers = self.posted[qp]..self.completed[qp] + u64::from(self.plan.depth());
        self.qps[qp].post_batch(|batch| {
            numbers.clone().try_for_each(|n| {
                let (slot, message) = (self.plan.slot(qp, n), self.pattern.message(n));
                let (op, local) = match self.plan.operation {
                    Operation::Write => {
                        (SendOp::Write(self.remote.offset(slot.start), None), message)
                    }
                    Operation::Send => (SendOp::SEND, message),
                    Operation::Read => (SendOp::Read(self.remote.offset(message.start)), slot),
                    Operation::Atomic => {
                        (SendOp::FetchAdd(self.remote.offset(self.plan.slot(qp, 0).start), 1), slot)
                    }
                };
                batch.post(&SendRequest::new(qp as u64, op, &[self.local.sge(local)]))
            })
        })?;
        self.posted[qp] = numbers.end;
        Ok(numbers.end - numbers.start)
    }

    fn check(&mut self, completion: &Completion) -> Result<()> {
        ensure!(
            completion.status == Status::Success,
            "a {} failed: {}",
            completion.kind,
            completion.status
        );
        let qp = completion.id as usize;
        let n = self.completed[qp];
        self.completed[qp] += 1;
        let offset = self.plan.slot(qp, n).start;
        self.verified &= match self.plan.operation {
            Operation::Read => self.pattern.spot_check(n, &self.local, offset)?,
            Operation::Atomic => word(&self.local, offset)? == n,
            Operation::Write | Operation::Send => true,
        };
        Ok(())
    }
}

pub fn word(region: &MemoryRegion, offset: u64) -> Result<u64> {
    let mut bytes = [0; 8];
    region.read(offset, &mut bytes)?;
    Ok(u64::from_ne_bytes(bytes))
}
