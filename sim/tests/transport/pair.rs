//! Two hosts with a reliable connection.

use std::time::Duration;

use softib_sim::{HostId, Network};
use softib_transport::*;
use softib_wire::{Gid, Key, Mtu, Psn, Qpn, RnrTimer};

pub struct Pair {
    pub net: Network,
    pub a: End,
    pub b: End,
}

#[derive(Clone, Copy)]
pub struct End {
    pub host: HostId,
    pub pd: PdId,
    pub send_cq: CqId,
    pub recv_cq: CqId,
    pub qpn: Qpn,
}

#[derive(Clone, Copy, Debug)]
pub struct Setup {
    pub seed: u64,
    pub mtus: [Mtu; 2],
    pub first_psn: Psn,
    pub window: Option<u64>,
    pub retries: Retries,
    pub max_rd_atomic: u8,
}

impl Default for Setup {
    fn default() -> Self {
        Self {
            seed: 1,
            mtus: [Mtu::Mtu1024; 2],
            first_psn: Psn::truncate(0xff_fff0),
            window: None,
            retries: Retries::MAX,
            max_rd_atomic: 4,
        }
    }
}

impl Pair {
    pub fn new(setup: Setup) -> Self {
        let mut net = Network::new(setup.seed);
        let [a, b] = [(); 2].map(|()| {
            let host = net.add_host(|config| config.window = setup.window);
            End::new(&mut net, host)
        });
        let mut pair = Self { net, a, b };
        [pair.a, pair.b] = pair.connect(setup);
        pair
    }

    /// Another connection between the same hosts, on the same completion queues.
    pub fn connect(&mut self, setup: Setup) -> [End; 2] {
        let ends = [self.a, self.b].map(|end| end.with_new_qp(&mut self.net, QpType::Rc, None));
        for (end, peer, mtu) in
            [(ends[0], ends[1], setup.mtus[0]), (ends[1], ends[0], setup.mtus[1])]
        {
            let mut attributes = QpAttributes::new(mtu);
            attributes.address = AddressVector::new(peer.gid(&self.net));
            attributes.dest_qp = peer.qpn;
            (attributes.sq_psn, attributes.rq_psn) = (setup.first_psn, setup.first_psn);
            attributes.access = Access::REMOTE;
            attributes.timeout = AckTimeout::truncate(10);
            (attributes.retry_count, attributes.rnr_retry) = (setup.retries, Retries::MAX);
            attributes.min_rnr_timer = RnrTimer::truncate(12);
            attributes.max_rd_atomic = setup.max_rd_atomic;
            attributes.max_dest_rd_atomic = setup.max_rd_atomic;
            for step in QpChange::steps_to_rts(QpType::Rc, &attributes) {
                self.modify(end, &step);
            }
        }
        ends
    }

    pub fn modify(&mut self, end: End, change: &QpChange) {
        end.modify(&mut self.net, change);
    }

    pub fn register(&mut self, end: End, len: u64, memory: impl Memory + 'static) -> Key {
        end.register(&mut self.net, len, memory)
    }

    pub fn buffer(&mut self, end: End, bytes: Vec<u8>) -> (Buffer, Key) {
        end.buffer(&mut self.net, bytes)
    }

    pub fn post_send(&mut self, end: End, request: SendRequest<'_>) {
        let now = self.net.now();
        self.net[end.host].post_send(now, end.qpn, &request).unwrap();
    }

    pub fn post_recv(&mut self, end: End, id: u64, sges: &[Sge]) {
        let now = self.net.now();
        self.net[end.host].post_recv(now, end.qpn, &RecvRequest { id, sges }).unwrap();
    }

    pub fn set_faults(&mut self, rules: &str) {
        self.net.set_faults(&rules.parse().unwrap());
    }

    pub fn settle(&mut self) {
        assert!(self.net.settle(Duration::from_secs(60)), "the network is still busy");
    }

    pub fn sends(&mut self, end: End) -> Vec<Completion> {
        std::iter::from_fn(|| self.net[end.host].poll_cq(end.send_cq)).collect()
    }

    pub fn receives(&mut self, end: End) -> Vec<Completion> {
        std::iter::from_fn(|| self.net[end.host].poll_cq(end.recv_cq)).collect()
    }

    pub fn counters(&self, end: End) -> &Counters {
        self.net[end.host].counters()
    }
}

impl End {
    /// An end that has no queue pair yet.
    pub fn new(net: &mut Network, host: HostId) -> Self {
        let pd = net[host].alloc_pd().unwrap();
        let [send_cq, recv_cq] = [(); 2].map(|()| net[host].create_cq(1 << 16).unwrap());
        Self { host, pd, send_cq, recv_cq, qpn: Qpn::default() }
    }

    pub fn with_new_qp(self, net: &mut Network, qp_type: QpType, srq: Option<SrqId>) -> Self {
        let Self { pd, send_cq, recv_cq, .. } = self;
        let capacity = Capacity { max_send_wr: 1024, max_recv_wr: 1024, ..Capacity::default() };
        let mut spec = QpSpec::new(qp_type, pd, send_cq, recv_cq);
        (spec.srq, spec.capacity) = (srq, capacity);
        Self { qpn: net[self.host].create_qp(spec).unwrap(), ..self }
    }

    pub fn modify(self, net: &mut Network, change: &QpChange) {
        let now = net.now();
        net[self.host].modify_qp(now, self.qpn, change).unwrap();
    }

    pub fn info(self, net: &Network) -> QpInfo {
        net[self.host].query_qp(self.qpn).unwrap()
    }

    pub fn gid(self, net: &Network) -> Gid {
        net[self.host].config().addr.into()
    }

    /// Registers memory with every right, at address 0.
    pub fn register(self, net: &mut Network, len: u64, memory: impl Memory + 'static) -> Key {
        let terms = Registration::new(self.pd, 0, len, Access::all());
        net[self.host].register(terms, Box::new(memory)).unwrap()
    }

    pub fn buffer(self, net: &mut Network, bytes: Vec<u8>) -> (Buffer, Key) {
        let buffer = Buffer::from(bytes);
        (buffer.clone(), self.register(net, buffer.len() as u64, buffer))
    }
}

pub fn random_bytes(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

pub fn statuses(completions: &[Completion]) -> Vec<Status> {
    completions.iter().map(|completion| completion.status).collect()
}
