//! Hosts on one switch, stepped in virtual time.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};
use std::ops::{Index, IndexMut};
use std::time::Duration;

use fastrand::Rng;
use softib_transport::{Adapter, Config, Instant, Route, Sink};
use softib_wire::{Envelope, UDP_PORT, icrc};

use crate::Faults;

/// How long a packet takes from one host to another, once it has been sent.
const LATENCY: Duration = Duration::from_micros(2);
/// Every link runs at 100 Gb/s.
const BITS_PER_NANOSECOND: u64 = 100;

/// Names a host of a [`Network`], and indexes its adapter there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct HostId(usize);

/// Adapters that reach each other, and a clock that jumps from one event to the next.
pub struct Network {
    /// What happens to the packets that are sent from now on.
    pub faults: Faults,
    now: Instant,
    rng: Rng,
    hosts: Vec<Host>,
    /// By time of arrival, and then in the order of sending.
    in_flight: BTreeMap<(Instant, u64), (Envelope, Vec<u8>)>,
    sent: u64,
}

struct Host {
    adapter: Adapter,
    /// When its link has finished with the last packet.
    free_at: Instant,
}

impl Network {
    /// A network without hosts or faults. Everything random in it follows from `seed`.
    pub fn new(seed: u64) -> Self {
        Self {
            faults: Faults::default(),
            now: Instant::ZERO,
            rng: Rng::with_seed(seed),
            hosts: Vec::new(),
            in_flight: BTreeMap::new(),
            sent: 0,
        }
    }

    /// Adds a host with a plain NIC, after `configure` has had its say.
    pub fn add_host(&mut self, configure: impl FnOnce(&mut Config)) -> HostId {
        let id = HostId(self.hosts.len());
        let address = Ipv4Addr::from_bits(Ipv4Addr::new(10, 0, 0, 1).to_bits() + id.0 as u32);
        let mut config = Config::new(address.into(), self.rng.u128(..));
        configure(&mut config);
        self.hosts.push(Host { adapter: Adapter::new(config), free_at: self.now });
        id
    }

    /// The virtual time.
    pub fn now(&self) -> Instant {
        self.now
    }

    /// Lets `duration` pass.
    pub fn run_for(&mut self, duration: Duration) {
        let end = self.now + duration;
        while self.step_before(end) {}
        self.now = end;
    }

    /// Runs until nothing more will happen, and says so, or until `limit` has passed.
    pub fn settle(&mut self, limit: Duration) -> bool {
        let end = self.now + limit;
        while self.step_before(end) {}
        self.next_event().is_none()
    }

    /// Moves to the next event, if there is one by `end`, and lets it happen.
    pub fn step_before(&mut self, end: Instant) -> bool {
        let Some(at) = self.next_event().filter(|&at| at <= end) else { return false };
        self.now = self.now.max(at);
        while let Some(entry) =
            self.in_flight.first_entry().filter(|entry| entry.key().0 <= self.now)
        {
            let (envelope, datagram) = entry.remove();
            self.deliver(&envelope, &datagram);
        }
        for host in 0..self.hosts.len() {
            self.hosts[host].adapter.handle_timeout(self.now);
            self.transmit(host);
        }
        true
    }

    fn next_event(&self) -> Option<Instant> {
        let arrival = self.in_flight.first_key_value().map(|(&(at, _), _)| at);
        let of_hosts = self.hosts.iter().flat_map(|Host { adapter, free_at }| {
            [adapter.poll_timeout(), adapter.wants_to_transmit().then_some(*free_at)]
        });
        of_hosts.chain([arrival]).flatten().min()
    }

    fn deliver(&mut self, envelope: &Envelope, datagram: &[u8]) {
        let is_for = |adapter: &Adapter, dst: IpAddr| {
            adapter.config().address == dst || !adapter.members(dst.into()).is_empty()
        };
        for host in self.hosts.iter_mut().filter(|host| is_for(&host.adapter, envelope.dst())) {
            host.adapter.handle_datagram(self.now, envelope, icrc::verify(envelope, datagram));
        }
    }

    fn transmit(&mut self, index: usize) {
        let host = &mut self.hosts[index];
        if host.free_at > self.now {
            return;
        }
        let mut slot = Slot::default();
        host.adapter.poll_transmit(self.now, &mut slot);
        let Slot { route: Some(route), mut datagram } = slot else { return };
        let (src, dst) = ((host.adapter.config().address, UDP_PORT), (route.dst, UDP_PORT));
        let Some(mut envelope) = Envelope::between(src.into(), dst.into()) else { return };
        (envelope.traffic_class, envelope.hop_limit) = (route.traffic_class, route.hop_limit);
        icrc::seal(&envelope, &mut datagram);

        let bits = 8 * (envelope.wire_len() + datagram.len()) as u64;
        host.free_at = self.now + Duration::from_nanos(bits.div_ceil(BITS_PER_NANOSECOND));
        for delay in self.faults.apply(&mut self.rng, &mut datagram) {
            self.sent += 1;
            let arrival = host.free_at + LATENCY + delay;
            self.in_flight.insert((arrival, self.sent), (envelope, datagram.clone()));
        }
    }
}

impl Index<HostId> for Network {
    type Output = Adapter;

    fn index(&self, host: HostId) -> &Adapter {
        &self.hosts[host.0].adapter
    }
}

impl IndexMut<HostId> for Network {
    fn index_mut(&mut self, host: HostId) -> &mut Adapter {
        &mut self.hosts[host.0].adapter
    }
}

/// A link takes one packet at a time.
#[derive(Default)]
struct Slot {
    route: Option<Route>,
    datagram: Vec<u8>,
}

impl Sink for Slot {
    fn has_room(&self) -> bool {
        self.route.is_none()
    }

    fn reserve(&mut self, len: usize) -> &mut [u8] {
        self.datagram.resize(len + icrc::LEN, 0);
        &mut self.datagram[..len]
    }

    fn commit(&mut self, route: &Route, _len: usize) {
        self.route = Some(*route);
    }
}
