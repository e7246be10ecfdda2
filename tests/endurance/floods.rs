//! Whatever strangers send, a device goes on with its work, in the same memory, and says little.

use std::net::{Ipv4Addr, SocketAddr, UdpSocket};

use fastrand::Rng;
use softib::cm::{Event, Id, Offer, PortSpace};
use softib::verbs::*;
use softib::{Endpoint, Mtu, Psn, Qpn};
use softib_wire::cm::{CommId, Mad, Message};
use softib_wire::{Envelope, Header, Opcode, Packet, icrc};

use crate::common::eventually;
use crate::process::{alone, heap};
use crate::rig::*;

/// What the flooded device may have gained, once a first flood has filled its bounded tables.
const SLACK: usize = 64 << 10;

#[test]
fn a_flood_disturbs_neither_a_transfer_nor_memory_nor_the_log() {
    let log = alone(|| {
        let (sender, victim) = (Rig::new(), Rig::new());
        let (qp, target_qp) = sender.connect(&victim, QpType::Rc);
        let (source, target) = (sender.filled(256 << 10), victim.pd.alloc(256 << 10, ALL).unwrap());
        let secret = victim.filled(4096);
        let mut rng = Rng::with_seed(1);
        let mut round = |n: u32| {
            // Each flood comes from a new address, which has a connection of its own to abuse.
            let stranger = Stranger::at([127, 48, (n >> 8) as u8, n as u8].into(), &victim);
            let (own_pd, psn) = (victim.device.alloc_pd().unwrap(), Psn::truncate(rng.u32(..)));
            let own_qp = own_pd.queue_pair(QpType::Rc, &victim.cq, &victim.cq).create().unwrap();
            let gid = stranger.local().ip().into();
            let peer = Endpoint::new(gid, Qpn::truncate(9), psn, Mtu::Mtu1024);
            own_qp.connect(peer, &ConnectOptions::default()).unwrap();

            source.write(0, &n.to_ne_bytes()).unwrap();
            qp.post_send(&SendRequest::new(
                0,
                SendOp::Write(target.remote(), None),
                &whole(&source),
            ))
            .unwrap();
            let aims = [
                (own_qp.qpn(), psn),
                (target_qp.qpn(), target_qp.query().unwrap().attributes.rq_psn),
                (Qpn::MANAGEMENT, psn),
            ];
            for _ in 0..20 {
                let datagram = stranger.hostile(&mut rng, &aims, &secret);
                stranger.send(&datagram);
            }
            sender.expect_successes(1);
            assert!(target.to_vec() == source.to_vec());
        };

        (1..1000).for_each(&mut round);
        let before = heap();
        (1000..3000).for_each(&mut round);
        assert!(heap() < before + SLACK, "the heap grew from {before} to {}", heap());
        assert_eq!(secret.to_vec(), sender.filled(4096).to_vec());
        assert_eq!(qp.counters().unwrap().retransmitted_packets, 0);
        let counters = victim.device.counters().unwrap();
        for reason in
            ["bad_icrc", "malformed", "unknown_qp", "wrong_source", "wrong_service", "wrong_state"]
        {
            assert!(counters.dropped(reason) > 100, "{reason}: {counters:?}");
        }
    });
    assert!(log.lines().count() < 200, "60,000 datagrams made {} lines", log.lines().count());
}

#[test]
fn a_flood_of_connection_requests_is_bounded_by_the_backlog() {
    alone(|| {
        // Devices with addresses of their own find each other by IP alone.
        let port = spare_port();
        let at = |addr: [u8; 4]| {
            Rig::with(|config| (config.addr, config.port) = (Some(addr.into()), port))
        };
        let (victim, client) = (at([127, 49, 0, 1]), at([127, 49, 0, 2]));
        let id = |rig: &Rig| Id::new(&rig.device, PortSpace::Tcp, QpType::Rc).unwrap();
        let listener = id(&victim);
        listener.bind((victim.device.addr(), 7471).into()).unwrap();
        listener.listen(5).unwrap();

        // The flood repeats a real request, each time from another queue pair.
        let (caller, stranger) = (id(&client), Stranger::at([127, 49, 0, 3].into(), &victim));
        caller.resolve(None, (stranger.local().ip(), 7471).into()).unwrap();
        caller.connect(&Offer::new(Qpn::truncate(2))).unwrap();
        let (header, mad) = stranger.receive_mad();
        let Message::Req(mut req) = mad.message else { panic!("{mad:?}") };
        let (from, to) = (stranger.local().ip(), victim.device.addr());
        (req.primary.local_gid, req.primary.remote_gid) = (from.into(), to.into());
        req.private_data[16..20].copy_from_slice(&[127, 49, 0, 3]);
        req.private_data[32..36].copy_from_slice(&[127, 49, 0, 1]);
        let mut flood = |numbers: std::ops::Range<u32>| {
            for n in numbers {
                (req.local_id, req.qpn) = (CommId(n), Qpn::truncate(n));
                let bytes = Mad { message: Message::Req(req), ..mad }.to_bytes();
                stranger.send(&stranger.seal(Packet::new(header, &bytes)));
                if n % 100 == 0 {
                    eventually(|| match victim.device.counters().unwrap().packets_received {
                        seen if seen + victim.overruns() >= n.into() => Ok(()),
                        seen => Err(format!("{seen} of {n} arrived")),
                    });
                }
            }
        };
        flood(1..1001);
        let before = heap();
        flood(1001..20_001);
        assert!(heap() < before + SLACK, "the heap grew from {before} to {}", heap());

        let requests: Vec<_> = (0..5).map(|_| listener.wait_event(PATIENCE)).collect();
        assert!(
            requests.iter().all(|event| matches!(event, Some(Event::Request(..)))),
            "{requests:?}"
        );
        assert!(listener.wait_event(std::time::Duration::from_millis(20)).is_none());
    });
}

/// A plain socket that knows how to make an ICRC.
struct Stranger {
    socket: UdpSocket,
    victim: SocketAddr,
}

impl Stranger {
    fn at(addr: Ipv4Addr, victim: &Rig) -> Self {
        let port = victim.device.config().port;
        let socket = UdpSocket::bind((addr, port)).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        Self { socket, victim: (victim.device.addr(), port).into() }
    }

    fn local(&self) -> SocketAddr {
        self.socket.local_addr().unwrap()
    }

    fn send(&self, datagram: &[u8]) {
        self.socket.send_to(datagram, self.victim).unwrap();
    }

    fn receive_mad(&self) -> (Header, Mad) {
        let mut bytes = [0; 512];
        let len = self.socket.recv(&mut bytes).unwrap();
        let packet = Packet::parse(&bytes[..len - icrc::LEN]).unwrap();
        (packet.header, Mad::parse(packet.payload).unwrap())
    }

    fn seal(&self, packet: Packet<'_>) -> Vec<u8> {
        let mut datagram = vec![0; packet.wire_len() + icrc::LEN];
        packet.emit(&mut datagram).unwrap();
        self.resealed(datagram)
    }

    fn resealed(&self, mut datagram: Vec<u8>) -> Vec<u8> {
        icrc::seal(&Envelope::between(self.local(), self.victim).unwrap(), &mut datagram);
        datagram
    }

    /// A packet of any opcode, near a PSN that a queue pair expects, that names the real key of a
    /// region. It may then be cut, stretched or scrambled, before or after its ICRC is made.
    fn hostile(&self, rng: &mut Rng, aims: &[(Qpn, Psn)], region: &MemoryRegion) -> Vec<u8> {
        let opcode = std::iter::repeat_with(|| rng.u8(..)).find_map(Opcode::new).unwrap();
        let (qpn, psn) = rng
            .choice(
                aims.iter()
                    .copied()
                    .chain([(Qpn::truncate(5), Psn::default())])
                    .collect::<Vec<_>>(),
            )
            .unwrap();
        let mut bytes = vec![opcode.get(), 0, 0xff, 0xff];
        for word in [qpn.get(), psn.plus(rng.u32(..3)).minus(1).get(), 0, 0, region.key().0, 8] {
            bytes.extend(word.to_be_bytes());
        }
        bytes.resize(64, 0);
        let (header, _) = Header::parse(&bytes).unwrap();
        let len = if header.operation.carries_payload() {
            rng.choice([0, 8, 256, 1024]).unwrap()
        } else {
            0
        };
        let mut datagram = self.seal(Packet::new(header, &[0xee; 1024][..len]));
        match rng.u8(..8) {
            0 => rng.fill(&mut datagram),
            1 => datagram.truncate(rng.usize(..datagram.len())),
            2 => datagram.resize(rng.usize(4200..65_000), 0xee),
            _ => return datagram,
        }
        if rng.bool() { self.resealed(datagram) } else { datagram }
    }
}
