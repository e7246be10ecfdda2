//! What one packet costs without a socket. Run it with `cargo bench --bench micro`.

use std::hint::black_box;
use std::net::{IpAddr, Ipv4Addr};

use divan::Bencher;
use divan::counter::BytesCount;
use softib_transport::*;
use softib_wire::{Envelope, Header, Key, Operation, Packet, Psn, Qpn, Reth, Service, icrc};

const PAYLOADS: [usize; 3] = [8, 1024, 4096];
const ADDRESSES: [IpAddr; 2] =
    [IpAddr::V4(Ipv4Addr::new(10, 0, 0, 1)), IpAddr::V4(Ipv4Addr::new(10, 0, 0, 2))];

fn main() {
    divan::main();
}

#[divan::bench]
fn parse(bencher: Bencher) {
    let datagram = datagram(4096);
    bencher.bench(|| Packet::parse(black_box(&datagram[..datagram.len() - icrc::LEN])).unwrap());
}

#[divan::bench]
fn emit(bencher: Bencher) {
    let (header, mut bytes) = (header(4096), vec![0; Packet::MAX_LEN]);
    bencher.bench_local(|| black_box(&header).emit(4096, &mut bytes).unwrap().len());
}

#[divan::bench(args = PAYLOADS)]
fn icrc_with_known_id(bencher: Bencher, payload: usize) {
    let (datagram, envelope) = (datagram(payload), envelope(0));
    bencher
        .counter(BytesCount::new(payload))
        .bench(|| icrc::verify(black_box(&envelope), black_box(&datagram)).unwrap());
}

#[divan::bench(args = PAYLOADS)]
fn icrc_recovering_id(bencher: Bencher, payload: usize) {
    let (datagram, guess) = (datagram(payload), envelope(0).with_id(0x4791));
    bencher
        .counter(BytesCount::new(payload))
        .bench(|| icrc::verify_recovering_id(&mut black_box(guess), black_box(&datagram)).unwrap());
}

/// One WRITE from its post to its completion, through both adapters and with both ICRCs.
#[divan::bench(args = [8, 4096, 65536])]
fn transport_write(bencher: Bencher, len: u32) {
    let [mut near, mut far] = [0, 1].map(End::new);
    near.connect(&far);
    far.connect(&near);
    let op = SendOp::Write(Remote { addr: 0, rkey: far.key }, None);
    let sges = [Sge { addr: 0, len, lkey: near.key }];
    let mut bytes = vec![0; Packet::MAX_LEN + icrc::LEN];
    bencher.counter(BytesCount::new(len)).bench_local(|| {
        near.adapter.post_send(Instant::ZERO, near.qpn, &SendRequest::new(0, op, &sges)).unwrap();
        near.send_to(&mut far, &mut bytes);
        far.send_to(&mut near, &mut bytes);
        assert_eq!(near.adapter.poll_cq(near.cq).unwrap().status, Status::Success);
    });
}

struct End {
    index: usize,
    adapter: Adapter,
    cq: CqId,
    qpn: Qpn,
    key: Key,
}

impl End {
    fn new(index: usize) -> Self {
        let mut adapter = Adapter::new(Config::new(ADDRESSES[index], 1));
        let (pd, cq) = (adapter.alloc_pd().unwrap(), adapter.create_cq(16).unwrap());
        let terms = Registration::new(pd, 0, 1 << 16, Access::all());
        let key = adapter.register(terms, Box::new(Buffer::from(vec![7; 1 << 16]))).unwrap();
        let mut spec = QpSpec::new(QpType::Rc, pd, cq, cq);
        spec.signal_all = true;
        Self { index, qpn: adapter.create_qp(spec).unwrap(), adapter, cq, key }
    }

    fn connect(&mut self, peer: &Self) {
        let mut attributes = QpAttributes::new(self.adapter.config().mtu);
        attributes.address = AddressVector::new(ADDRESSES[peer.index].into());
        (attributes.dest_qp, attributes.access) = (peer.qpn, Access::REMOTE);
        for step in QpChange::steps_to_rts(QpType::Rc, &attributes) {
            self.adapter.modify_qp(Instant::ZERO, self.qpn, &step).unwrap();
        }
    }

    fn send_to(&mut self, peer: &mut Self, bytes: &mut [u8]) {
        let mut cable = Cable { envelope: envelope(self.index), bytes, to: &mut peer.adapter };
        self.adapter.poll_transmit(Instant::ZERO, &mut cable);
    }
}

struct Cable<'a> {
    envelope: Envelope,
    bytes: &'a mut [u8],
    to: &'a mut Adapter,
}

impl Sink for Cable<'_> {
    fn has_room(&self) -> bool {
        true
    }

    fn reserve(&mut self, len: usize) -> &mut [u8] {
        &mut self.bytes[..len]
    }

    fn commit(&mut self, _: &Route, len: usize) {
        let datagram = &mut self.bytes[..len + icrc::LEN];
        icrc::seal(&self.envelope, datagram);
        let checked = icrc::verify(&self.envelope, datagram);
        self.to.handle_datagram(Instant::ZERO, &self.envelope, checked);
    }
}

fn envelope(from: usize) -> Envelope {
    Envelope::between((ADDRESSES[from], 4791).into(), (ADDRESSES[1 - from], 4791).into()).unwrap()
}

fn header(payload: usize) -> Header {
    let write = Operation::WriteOnly(Reth { addr: 0, rkey: Key(1), len: payload as u32 }, None);
    Header::new(Service::Rc, write, Qpn::truncate(2), Psn::truncate(3))
}

fn datagram(payload: usize) -> Vec<u8> {
    let header = header(payload);
    let mut bytes = vec![0; header.packet_len(payload) + icrc::LEN];
    header.emit(payload, &mut bytes).unwrap();
    icrc::seal(&envelope(0), &mut bytes);
    bytes
}
