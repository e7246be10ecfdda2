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
        let (now, switches) = (self.events.now(), &self.setup.switches);
        let likely = self.likely_route(switch, packet)?;
        if switches.routing != Routing::Adaptive || likely == packet.target.last_port {
            return Some(likely);
        }
        let choices = self.router.tables.choices(switch, packet.target.switch);
        let going_on = self.router.flowlets.get(&(switch, packet.flow)).filter(|(port, seen)| {
            now - *seen < switches.flowlet_gap.into() && choices.contains(port)
        });
        let port = going_on.map(|(port, _)| *port).or_else(|| {
            // Of equal queues, it takes the first from where the hash points.
            let (late, early) = choices.split_at(choices.iter().position(|&port| port == likely)?);
            let choices = early.iter().chain(late).copied();
            choices.min_by_key(|&port| self.backlog(Channel { port, lane: packet.lane }))
        })?;
        self.router.flowlets.insert((switch, packet.flow), (port, now));
        Some(port)
    }

    /// The port that a packet takes, unless adaptive routing knows better.
    fn likely_route(&self, switch: NodeId, packet: &Packet) -> Option<PortId> {
        let (Router { tables, salt, .. }, target) = (&self.router, packet.target);
        if switch == target.switch {
            return Some(target.last_port);
        }
        let choices = tables.choices(switch, target.switch);
        let choice = match (choices.len(), self.setup.switches.routing) {
            (0 | 1, _) => 0,
            (count, Routing::Static) => tables.static_choice(switch, target.node, count),
            (count, _) => {
                (mix(salt ^ switch.index() as u64, packet.flow.into()) % count as u64) as usize
            }
        };
        choices.get(choice).copied()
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
