//! What hosts send: each workload is a set of WRITEs, some of which wait for others.

mod data;
mod driver;
mod plan;
mod tree;

use std::time::Duration;

pub(super) use self::data::find_bytes;
pub(super) use self::driver::Driver;
pub(super) use self::tree::Tree;
use super::topology::NodeId;

pub(super) struct Workload {
    pub name: String,
    pub pattern: Pattern,
    pub start: Duration,
    /// Each round begins when all of the one before has arrived.
    pub rounds: u32,
    pub priority: u8,
}

pub(super) enum Pattern {
    Flows(Vec<Flow>),
    /// Each host sends to one other, and hears from one other.
    Permutation {
        hosts: Vec<NodeId>,
        size: u32,
    },
    AllToAll {
        hosts: Vec<NodeId>,
        size: u32,
    },
    /// Each host ends with the sum of all hosts' vectors, which travel in slices.
    Allreduce {
        hosts: Vec<NodeId>,
        size: u32,
        slice: u32,
        algorithm: Algorithm,
    },
}

#[derive(Clone, Copy)]
pub(super) struct Flow {
    pub from: NodeId,
    pub to: NodeId,
    pub size: u32,
    /// From the start of each round.
    pub start: Duration,
}

pub(super) enum Algorithm {
    Ring,
    InNetwork(Tree),
}

/// What workloads take to run, at most.
#[derive(Clone, Copy, Default)]
pub(super) struct Needs {
    pub connections: u64,
    pub messages: u64,
    /// Latencies to keep.
    pub results: u64,
    pub vector_bytes: u64,
}

impl Workload {
    pub(super) fn needs(&self) -> Needs {
        let flows = |count: usize| (count as u64, count as u64, count as u64, 0);
        let (members, connections, messages, vector_bytes) = match &self.pattern {
            Pattern::Flows(list) => flows(list.len()),
            Pattern::Permutation { hosts, .. } => flows(hosts.len()),
            Pattern::AllToAll { hosts, .. } => flows(hosts.len() * (hosts.len() - 1)),
            Pattern::Allreduce { hosts, size, slice, algorithm } => {
                let (ranks, size, slice) =
                    (hosts.len() as u64, u64::from(*size), u64::from(*slice));
                match algorithm {
                    Algorithm::Ring => {
                        let slices = ranks * (4 * (size / 4).div_ceil(ranks)).div_ceil(slice);
                        (ranks, ranks, slices.min(size / 4) * 2 * (ranks - 1), ranks * size)
                    }
                    Algorithm::InNetwork(tree) => {
                        let nodes = tree.nodes.len() as u64;
                        (
                            ranks,
                            2 * (nodes - 1),
                            size.div_ceil(slice) * 2 * (nodes - 1),
                            nodes * size,
                        )
                    }
                }
            }
        };
        Needs { connections, messages, results: members * u64::from(self.rounds), vector_bytes }
    }
}

impl Needs {
    pub(super) fn plus(self, other: Self) -> Self {
        Self {
            connections: self.connections + other.connections,
            messages: self.messages + other.messages,
            results: self.results + other.results,
            vector_bytes: self.vector_bytes + other.vector_bytes,
        }
    }
}
