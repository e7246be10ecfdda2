//! `[workload.*]`.

use std::time::Duration;

use super::LATEST;
use super::document::{Item, Read, Table, check_name};
use super::topology::node;
use crate::fabric::topology::{NodeId, Role, Topology};
use crate::fabric::workload::{Algorithm, Flow, Needs, Pattern, Tree, Workload};

const MAX_WORKLOADS: usize = 64;
const MAX_SIZE: u64 = 1 << 30;
/// For all workloads together.
const MOST: Needs =
    Needs { connections: 1 << 17, messages: 1 << 22, results: 1 << 24, vector_bytes: 2 << 30 };

#[derive(Clone, Copy)]
enum Kind {
    Flows,
    Incast,
    Permutation,
    AllToAll,
    Allreduce,
}

pub(super) fn read(root: Table<'_>, topology: &mut Topology) -> Read<Vec<Workload>> {
    let table = root.need("workload")?.table()?;
    let (mut workloads, mut needs) = (Vec::new(), Needs::default());
    let islands = topology.islands();
    for item in table.items().into_iter().filter(|item| !item.is_false()) {
        if workloads.len() == MAX_WORKLOADS {
            return Err(item.problem(format!("there can be at most {MAX_WORKLOADS} workloads")));
        }
        check_name(item, &item.key, "-_")?;
        let unnamed = |_| item.problem("a workload is a table with a name: `[workload.NAME]`");
        let workload =
            Reader { table: item.table().map_err(unnamed)?, topology, islands: &islands }.read()?;
        needs = needs.plus(workload.needs());
        check_needs(needs).map_err(|problem| item.problem(problem))?;
        workloads.push(workload);
    }
    if workloads.is_empty() {
        return Err(table.owner.problem("there is no workload"));
    }
    Ok(workloads)
}

fn check_needs(needs: Needs) -> Result<(), String> {
    let counts = [
        (needs.connections, MOST.connections, "connections"),
        (needs.vector_bytes, MOST.vector_bytes, "bytes of vectors to reduce"),
        (needs.messages, MOST.messages, "messages in a round"),
        (needs.results, MOST.results, "flows and ranks, counted in every round"),
    ];
    counts.into_iter().find(|(count, most, _)| count > most).map_or(
        Ok(()),
        |(count, most, what)| {
            Err(format!("that makes {count} {what}, and there can be at most {most}"))
        },
    )
}

struct Reader<'a> {
    table: Table<'a>,
    topology: &'a mut Topology,
    /// Nodes that links join have the same number.
    islands: &'a [usize],
}

impl Reader<'_> {
    fn read(mut self) -> Read<Workload> {
        let table = self.table;
        let (kind, keys): (_, &[_]) = table.need("kind")?.choice(&[
            ("flows", (Kind::Flows, &["flows"][..])),
            ("incast", (Kind::Incast, &["from", "to"])),
            ("permutation", (Kind::Permutation, &["hosts"])),
            ("all-to-all", (Kind::AllToAll, &["hosts"])),
            ("allreduce", (Kind::Allreduce, &["hosts", "algorithm", "slice"])),
        ])?;
        table.only(&[keys, &["kind", "size", "start", "rounds", "priority"]].concat())?;
        let pattern = match kind {
            Kind::Flows => Pattern::Flows(self.flows()?),
            Kind::Incast => Pattern::Flows(self.incast()?),
            Kind::Permutation => Pattern::Permutation { hosts: self.group()?, size: size(table)? },
            Kind::AllToAll => Pattern::AllToAll { hosts: self.group()?, size: size(table)? },
            Kind::Allreduce => self.allreduce()?,
        };
        Ok(Workload {
            name: table.owner.key.clone(),
            pattern,
            start: start(table)?,
            rounds: table.maybe("rounds", |it| it.number(1..=1_000_000))?.unwrap_or(1) as u32,
            priority: table.maybe("priority", |it| it.number(0..=7))?.unwrap_or(3) as u8,
        })
    }

    fn flows(&self) -> Read<Vec<Flow>> {
        let list = self.table.need("flows")?;
        // It has to make sense even if every flow has its own.
        self.table.maybe("size", |_| size(self.table))?;
        let flows = list.list().iter().map(|item| {
            let shapeless = |_| item.problem(r#"a flow looks like { from = "h0", to = "h1" }"#);
            let flow = item.table().map_err(shapeless)?.only(&["from", "to", "size", "start"])?;
            let (from, to) = (self.one_host(flow.need("from")?)?, self.one_host(flow.need("to")?)?);
            self.check_group(item, &[from, to])?;
            let size = size(if flow.get("size").is_some() { flow } else { self.table })?;
            Ok(Flow { from, to, size, start: start(flow)? })
        });
        let flows = Some(flows.collect::<Read<Vec<_>>>()?).filter(|flows| !flows.is_empty());
        flows.ok_or_else(|| list.wrong("the list is empty"))
    }

    fn incast(&self) -> Read<Vec<Flow>> {
        let (to, size) = (self.one_host(self.table.need("to")?)?, size(self.table)?);
        let mut senders = self.hosts("from")?;
        senders.retain(|&host| host != to);
        let blamed = self.table.get("from").unwrap_or(self.table.owner);
        self.check_group(blamed, &[&[to], &senders[..]].concat())?;
        Ok(senders.into_iter().map(|from| Flow { from, to, size, start: Duration::ZERO }).collect())
    }

    fn allreduce(&mut self) -> Read<Pattern> {
        let (table, hosts) = (self.table, self.group()?);
        let in_numbers = |item: &Item, least| match item.size(least..=MAX_SIZE)? {
            size if size % 4 == 0 => Ok(size as u32),
            _ => Err(item.wrong("it holds 32-bit numbers, so it must be a multiple of 4 bytes")),
        };
        let size = in_numbers(table.need("size")?, 4)?;
        let slice = table.maybe("slice", |it| in_numbers(it, 256))?.unwrap_or(64 << 10);
        let choices = [("ring", false), ("in-network", true)];
        let algorithm = match table.maybe("algorithm", |it| it.choice(&choices))? {
            Some(true) => Algorithm::InNetwork(Tree::build(self.topology, &hosts)),
            _ => Algorithm::Ring,
        };
        Ok(Pattern::Allreduce { hosts, size, slice, algorithm })
    }

    fn group(&self) -> Read<Vec<NodeId>> {
        let hosts = self.hosts("hosts")?;
        self.check_group(self.table.get("hosts").unwrap_or(self.table.owner), &hosts)?;
        Ok(hosts)
    }

    fn check_group(&self, item: &Item, hosts: &[NodeId]) -> Read<()> {
        let Some((&first, others)) =
            hosts.split_first().filter(|it| it.1.iter().any(|h| h != it.0))
        else {
            return Err(item.problem("traffic needs two different hosts"));
        };
        let island = |host: NodeId| self.islands[host.index()];
        let Some(&apart) = others.iter().find(|&&host| island(host) != island(first)) else {
            return Ok(());
        };
        let [first, apart] = [first, apart].map(|host| self.topology.name(host));
        Err(item.problem(format!("{apart} is unreachable: no links lead to it from {first}")))
    }

    /// `"all"`, `"h3"`, `"h0..h7"` or a list of those, in the order given.
    fn hosts(&self, key: &str) -> Read<Vec<NodeId>> {
        let all = 0..self.topology.hosts;
        let Some(list) = self.table.get(key) else { return Ok(all.map(NodeId::at).collect()) };
        let (mut hosts, mut is_listed) = (Vec::new(), vec![false; all.end]);
        for item in list.list() {
            let text = item.text()?;
            let (first, last) = text.split_once("..").unwrap_or((text, text));
            let range = match text {
                "all" => all.clone(),
                _ => self.host(item, first)?.index()..self.host(item, last)?.index() + 1,
            };
            if range.is_empty() {
                return Err(item.problem(format!("`{text}` ends before it starts")));
            }
            for host in range.map(NodeId::at) {
                if std::mem::replace(&mut is_listed[host.index()], true) {
                    return Err(item.wrong(format!("{} is there twice", self.topology.name(host))));
                }
                hosts.push(host);
            }
        }
        Ok(hosts)
    }

    fn one_host(&self, item: &Item) -> Read<NodeId> {
        self.host(item, item.text()?)
    }

    fn host(&self, item: &Item, name: &str) -> Read<NodeId> {
        let host = Some(node(self.topology, item, name)?);
        let host = host.filter(|&node| self.topology.role(node) == Role::Host);
        host.ok_or_else(|| item.problem(format!("{name} is a switch, and not a host")))
    }
}

fn size(table: Table<'_>) -> Read<u32> {
    Ok(table.need("size")?.size(1..=MAX_SIZE)? as u32)
}

fn start(table: Table<'_>) -> Read<Duration> {
    Ok(table.maybe("start", |it| it.time(LATEST))?.unwrap_or_default())
}
