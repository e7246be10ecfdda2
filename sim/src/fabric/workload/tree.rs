//! The tree of aggregation nodes that sums an all-reduce in the switches.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use crate::fabric::topology::{NodeId, Role, Topology};

/// Its leaves are the hosts. The root comes first, and each node's children are next to each other.
pub(in crate::fabric) struct Tree {
    pub nodes: Vec<Branch>,
}

pub(in crate::fabric) struct Branch {
    pub node: NodeId,
    /// The root is its own parent.
    pub parent: usize,
    pub children: Range<usize>,
}

impl Tree {
    /// Joins `hosts` by shortest paths to the switch whose farthest host is nearest, and gives each
    /// switch on the way an aggregation node.
    pub(in crate::fabric) fn build(topology: &mut Topology, hosts: &[NodeId]) -> Self {
        let edges: BTreeSet<_> = hosts.iter().map(|&host| topology.switch_of(host)).collect();
        let is_trunk = |port| topology.role(topology.neighbour(port)) == Role::Switch;
        let mut farthest = vec![0; topology.nodes().len()];
        for &edge in &edges {
            let (distances, _) = topology.explore([edge], is_trunk);
            farthest.iter_mut().zip(distances).for_each(|(most, it)| *most = it.max(*most));
        }
        let root = topology.all_switches().min_by_key(|switch| farthest[switch.index()]);
        let root = root.expect("hosts hang on switches");

        let (distances, _) = topology.explore([root], |_| true);
        let mut children = BTreeMap::<NodeId, BTreeSet<NodeId>>::new();
        for mut node in hosts.iter().copied() {
            while let Some(parent) = (topology.ports(node).iter())
                .map(|&port| topology.neighbour(port))
                .find(|next| distances[next.index()] < distances[node.index()])
                && children.entry(parent).or_default().insert(node)
            {
                node = parent;
            }
        }

        let (mut nodes, mut parent) = (vec![Branch { node: root, parent: 0, children: 0..0 }], 0);
        while let Some(&Branch { node, .. }) = nodes.get(parent) {
            if let Some(children) = children.remove(&node) {
                nodes[parent].node = topology.aggregator(node);
                nodes[parent].children = nodes.len()..nodes.len() + children.len();
                nodes.extend(children.into_iter().map(|node| Branch {
                    node,
                    parent,
                    children: 0..0,
                }));
            }
            parent += 1;
        }
        Self { nodes }
    }
}
