//! Which port a switch sends a packet to.

use rustc_hash::FxHashMap;

use super::{Channel, Network, Packet};
use crate::fabric::setup::{Routing, Setup};
use crate::fabric::subnet::Tables;
use crate::fabric::topology::{NodeId, PortId};
use crate::fabric::units::{Time, mix};

pub(super) struct Router<'a> {
    setup: &'a Setup,
    tables: Tables,
    /// Each switch hashes otherwise, or flows that met once would meet at every level.
    salt: u64,
    /// By switch and flow: the port of its last packet, and when that came.
    flowlets: FxHashMap<(NodeId, u32), (PortId, Time)>,
    /// The time of the latest sweep that is planned or done.
    pub last_sweep: Option<Time>,
}

impl<'a> Router<'a> {
    pub(super) fn new(setup: &'a Setup, salt: u64) -> Self {
        let tables = Tables::sweep(&setup.topology, setup.manager.paths, |_| true);
        Self { setup, tables, salt, flowlets: FxHashMap::default(), last_sweep: None }
    }

    pub(super) fn sweep(&mut self, is_up: impl Fn(PortId) -> bool) {
        self.tables = Tables::sweep(&self.setup.topology, self.setup.manager.paths, is_up);
    }
}

impl Network<'_> {
    pub(super) fn route(&mut self, switch: NodeId, packet: &Packet) -> Option<PortId> {
        let last_port = packet.target.last_port;
        let last = self.ports[last_port.index()].owner;
        if switch == last {
            return Some(last_port);
        }
        let Router { tables, salt, flowlets, .. } = &self.router;
        let choices = tables.choices(switch, last);
        if choices.len() < 2 {
            return choices.first().copied();
        }
        let hashed = || {
            (mix(salt ^ switch.index() as u64, packet.flow.into()) % choices.len() as u64) as usize
        };
        let (now, switches) = (self.events.now(), &self.setup.switches);
        match switches.routing {
            Routing::Static => {
                Some(choices[tables.static_choice(switch, packet.target.node, choices.len())])
            }
            Routing::Ecmp => Some(choices[hashed()]),
            Routing::Adaptive => {
                let going_on = flowlets.get(&(switch, packet.flow)).filter(|(port, seen)| {
                    now - *seen < switches.flowlet_gap.into() && choices.contains(port)
                });
                let port = going_on.map(|(port, _)| *port).or_else(|| {
                    let (late, early) = choices.split_at(hashed());
                    let choices = early.iter().chain(late).copied();
                    choices.min_by_key(|&port| self.backlog(Channel { port, lane: packet.lane }))
                })?;
                self.router.flowlets.insert((switch, packet.flow), (port, now));
                Some(port)
            }
        }
    }

    /// How long a packet would wait there. A switch sees for itself that a port is down.
    fn backlog(&self, channel: Channel) -> Time {
        match &self.ports[channel.port.index()] {
            port if !port.is_up => Time(u64::MAX),
            port => {
                (port.free_at - self.events.now()) + Time::to_send(self.queued(channel), port.rate)
            }
        }
    }
}
