//! What both ends agree to do, and how they know the right bytes.

use std::ops::Range;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use softib::verbs::{Buffer, Capacity, CompletionQueue, MemoryRegion, ProtectionDomain};
use softib::verbs::{QpType, QueuePair};
use softib::{Access, Limits, Mtu};

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Operation {
    Write,
    Read,
    Send,
    /// Fetch-and-add
    Atomic,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Plan {
    pub operation: Operation,
    pub size: u32,
    pub qps: u32,
    pub latency: bool,
    /// The most requests under way on a queue pair that the device has room for.
    pub max_depth: u32,
}

impl Plan {
    pub const MAX_SIZE: u32 = 1 << 31;
    const MAX_QPS: u32 = 10_000;
    const MAX_MEMORY: u64 = 4 << 30;

    pub fn new(operation: Operation, size: u32, qps: u32, latency: bool, limits: &Limits) -> Self {
        // Each request under way takes up to four receives, and so five completions.
        let max_depth = (limits.max_qp_wr / 4).min(limits.max_cqe / 5 / qps.max(1));
        Self { operation, size, qps, latency, max_depth }
    }

    pub fn check(&self) -> Result<()> {
        ensure!((1..=Self::MAX_QPS).contains(&self.qps), "--qps is from 1 to {}", Self::MAX_QPS);
        ensure!(self.size <= Self::MAX_SIZE, "a message has at most 2 GiB");
        let least = u64::from(self.size) * u64::from(self.qps);
        ensure!(least <= Self::MAX_MEMORY, "--size times --qps is at most 4 GiB");
        Ok(())
    }

    /// How many requests each queue pair has under way: enough to keep the window full.
    pub fn depth(&self) -> u32 {
        let by_bytes = (3 << 19) / self.size.max(1);
        let wanted = (by_bytes.min(128) / self.qps).max(self.double_buffering());
        if self.latency { 1 } else { wanted.min(self.max_depth).max(1) }
    }

    /// How many places each queue pair has for messages to land in, one after another.
    pub fn slots(&self) -> u64 {
        u64::from(match self.operation {
            // A message is acknowledged before its receive is posted again, so there are spares.
            Operation::Send => self.depth() * 2 * self.double_buffering(),
            Operation::Write => self.depth().min(4),
            Operation::Read | Operation::Atomic => self.depth(),
        })
    }

    /// Where message `n` of queue pair `qp` lands.
    pub fn slot(&self, qp: usize, n: u64) -> Range<u64> {
        let start = (qp as u64 * self.slots() + n % self.slots()) * u64::from(self.size);
        start..start + u64::from(self.size)
    }

    /// A region with every slot.
    pub fn landing_region(&self, pd: &ProtectionDomain) -> Result<MemoryRegion> {
        let len = self.slot(self.qps as usize, 0).start;
        Ok(pd.alloc(len as usize, Access::LOCAL_WRITE | Access::REMOTE)?)
    }

    pub fn queue_pairs(
        &self,
        pd: &ProtectionDomain,
        mtu: Mtu,
    ) -> Result<(CompletionQueue, Vec<QueuePair>)> {
        let (max_send_wr, max_recv_wr) = (self.depth(), self.slots() as u32);
        let cq = pd.device().create_cq((max_send_wr + max_recv_wr) * self.qps)?;
        let usual = Capacity::default().within(pd.device().limits());
        let capacity = Capacity { max_send_wr, max_recv_wr, ..usual };
        let builder = pd.queue_pair(QpType::Rc, &cq, &cq).capacity(capacity).mtu(mtu);
        let qps = (0..self.qps).map(|_| builder.clone().create()).collect::<Result<_, _>>()?;
        Ok((cq, qps))
    }

    /// 2 where a second buffer is cheap.
    fn double_buffering(&self) -> u32 {
        if u64::from(self.size) * u64::from(self.qps) <= 16 << 20 { 2 } else { 1 }
    }
}

/// Random bytes that both ends know. Each message is a stretch of them that starts further on
/// than the last, so a stale or misplaced one shows, and making one costs nothing.
pub struct Pattern {
    bytes: Vec<u8>,
    size: u64,
}

impl Pattern {
    const STARTS: u64 = 61;
    /// A cache line, so that every message is aligned alike.
    const STRIDE: u64 = 64;
    /// Comparing every byte would cost as much as moving it, so most messages are spot-checked.
    const WHOLE_EVERY: u64 = 64;

    pub fn new(plan: &Plan) -> Self {
        let size = plan.size.into();
        let mut bytes = vec![0; (size + Self::STARTS * Self::STRIDE) as usize];
        fastrand::Rng::with_seed(4791).fill(&mut bytes);
        Self { bytes, size }
    }

    pub fn register(&self, pd: &ProtectionDomain) -> Result<MemoryRegion> {
        let len = self.bytes.len() as u64;
        Ok(pd.register(Buffer::from(self.bytes.clone()), 0, len, Access::REMOTE_READ)?)
    }

    /// Where message `n` is in the pattern.
    pub fn message(&self, n: u64) -> Range<u64> {
        let start = n % Self::STARTS * Self::STRIDE;
        start..start + self.size
    }

    /// Whether both ends of message `n` are at `offset` in `region`, and now and then all of it.
    pub fn spot_check(&self, n: u64, region: &MemoryRegion, offset: u64) -> Result<bool> {
        if n.is_multiple_of(Self::WHOLE_EVERY) {
            return self.check(n, region, offset);
        }
        let edge = self.size.min(16);
        let holds = |part| self.holds(n, part, region, offset);
        Ok(holds(0..edge)? && holds(self.size - edge..self.size)?)
    }

    /// Whether all of message `n` is at `offset` in `region`.
    pub fn check(&self, n: u64, region: &MemoryRegion, offset: u64) -> Result<bool> {
        self.holds(n, 0..self.size, region, offset)
    }

    fn holds(&self, n: u64, part: Range<u64>, region: &MemoryRegion, offset: u64) -> Result<bool> {
        let expected =
            &self.bytes[self.message(n).start as usize..][part.start as usize..part.end as usize];
        let mut seen = [0; 1024];
        for (at, chunk) in
            (offset + part.start..).step_by(seen.len()).zip(expected.chunks(seen.len()))
        {
            region.read(at, &mut seen[..chunk.len()])?;
            if seen[..chunk.len()] != *chunk {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stale_or_damaged_message_fails_its_check() {
        let pd = softib::Device::with_config(Default::default()).unwrap().alloc_pd().unwrap();
        let pattern = Pattern::new(&Plan::new(Operation::Send, 5000, 1, false, &Limits::default()));
        let region = pattern.register(&pd).unwrap();
        let at = pattern.message(1).start;
        assert!(pattern.check(1, &region, at).unwrap());
        assert!(!pattern.spot_check(2, &region, at).unwrap());

        region.write(at + 2500, &[!pattern.bytes[at as usize + 2500]]).unwrap();
        assert!(!pattern.check(1, &region, at).unwrap());
        assert!(!pattern.spot_check(0, &region, 0).unwrap());
    }
}
