//! The far end. Except for SENDs it makes no call while it is measured: its device does the work.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use softib::verbs::{CompletionQueue, MemoryRegion, QueuePair, RecvRequest};
use softib::{Device, Status};

use super::client::{retransmitted, word};
use super::control::{self, Control, Message};
use super::plan::{Operation, Pattern, Plan};

pub fn serve(device: &Device, mut control: Control) -> Result<()> {
    while let Some(message) = control.next()? {
        let Message::Start { plan, endpoints } = message else { bail!("an unexpected message") };
        if let Err(error) = serve_one(device, &mut control, plan, &endpoints) {
            let _ = control.send(&Message::Failed { reason: format!("{error:#}") });
            return Err(error);
        }
    }
    Ok(())
}

fn serve_one(device: &Device, control: &mut Control, plan: Plan, peers: &[String]) -> Result<()> {
    plan.check()?;
    let (pd, pattern) = (device.alloc_pd()?, Pattern::new(&plan));
    let (cq, qps) = plan.queue_pairs(&pd, device.mtu())?;
    control::connect(&qps, peers)?;
    let region = match plan.operation {
        Operation::Read => pattern.register(&pd)?,
        _ => plan.landing_region(&pd)?,
    };
    let target = Target { plan, pattern, region, cq, qps };
    if plan.operation == Operation::Send {
        for qp in 0..target.qps.len() {
            (0..plan.slots()).try_for_each(|n| target.post_receive(qp, n))?;
        }
    }
    let endpoints = control::endpoints(&target.qps);
    control.send(&Message::Ready { rkey: target.region.key().0, endpoints })?;

    let verified = match plan.operation {
        Operation::Send => target.receive_until_stopped(control)?,
        _ => target.holds_last_messages(&counts(control.next()?)?)?,
    };
    control.send(&Message::Checked { verified, retransmitted_packets: retransmitted(&target.qps)? })
}

fn counts(message: Option<Message>) -> Result<Vec<u64>> {
    let Some(Message::Stop { counts }) = message else { bail!("the other end has gone") };
    Ok(counts)
}

struct Target {
    plan: Plan,
    pattern: Pattern,
    cq: CompletionQueue,
    /// A receive's id is the index of its queue pair.
    qps: Vec<QueuePair>,
    /// Last, so that it outlives the receives that are still posted.
    region: MemoryRegion,
}

impl Target {
    fn receive_until_stopped(&self, control: &Control) -> Result<bool> {
        let (mut received, mut verified) = (vec![0; self.qps.len()], true);
        let (mut done, mut sent) = (Vec::new(), None::<Vec<u64>>);
        loop {
            if self.cq.poll_many(128, |completion| done.push(completion))? == 0 {
                if let Some(sent) = sent {
                    return Ok(verified && received == sent && self.holds_last_messages(&sent)?);
                }
                sent = control
                    .next_within(Duration::ZERO)?
                    .map(|stop| counts(Some(stop)))
                    .transpose()?;
            }
            for completion in done.drain(..) {
                ensure!(
                    completion.status == Status::Success,
                    "a receive failed: {}",
                    completion.status
                );
                let qp = completion.id as usize;
                let n = received[qp];
                received[qp] += 1;
                verified &= completion.len == self.plan.size
                    && self.pattern.spot_check(n, &self.region, self.plan.slot(qp, n).start)?;
                self.post_receive(qp, n)?;
            }
        }
    }

    /// Whether the memory is, to the byte, as that many requests leave it.
    fn holds_last_messages(&self, counts: &[u64]) -> Result<bool> {
        let mut verified = counts.len() == self.qps.len();
        for (qp, &count) in counts.iter().enumerate().take(self.qps.len()) {
            match self.plan.operation {
                Operation::Read => {}
                Operation::Atomic => {
                    verified &= word(&self.region, self.plan.slot(qp, 0).start)? == count
                }
                Operation::Write | Operation::Send => {
                    for n in count.saturating_sub(self.plan.slots())..count {
                        verified &=
                            self.pattern.check(n, &self.region, self.plan.slot(qp, n).start)?;
                    }
                }
            }
        }
        Ok(verified)
    }

    fn post_receive(&self, qp: usize, n: u64) -> Result<()> {
        let sges = &[self.region.sge(self.plan.slot(qp, n))];
        Ok(self.qps[qp].post_recv(&RecvRequest { id: qp as u64, sges })?)
    }
}
