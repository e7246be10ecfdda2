//! A hostile peer, who sees the traffic and knows the keys.

use softib_transport::QpType;
use softib_wire::{
    Aeth, AtomicEth, Deth, Feth, Header, Immediate, Msn, Operation, PKey, Packet, Position, Psn,
    QKey, Qpn, Reth, Service, Syndrome,
};

use super::World;
use super::link::Datagram;
use crate::dice::Dice;

impl World {
    /// Loses, repeats, reorders or alters a packet that is under way.
    pub(super) fn meddle(&mut self, dice: &mut Dice<'_>) -> Option<()> {
        let index = dice.index(self.wire.len())?;
        let mut datagram = self.wire[index].clone();
        let (delivered, kept) = dice.pick([(true, false), (false, false), (true, true)]);
        if !kept {
            self.wire.remove(index);
        }
        match dice.byte() % 8 {
            5 => datagram.bytes[dice.index(40)? % 12] ^= 1 << (dice.byte() % 8),
            6 => *datagram.bytes.get_mut(12 + dice.index(28)?)? ^= dice.byte(),
            7 => datagram.bytes.truncate(datagram.bytes.len() - dice.pick([4, 1, 8])),
            _ => {}
        }
        // QP1 has a target of its own.
        let for_manager = datagram.bytes.get(5..8) == Some(&[0, 0, 1]);
        (delivered && !for_manager).then(|| self.receive(&datagram))
    }

    /// Sends one packet again and again, with the same PSN or rising ones, while nothing is
    /// taken from the adapter. Once its bounded queues have filled, it must allocate no more.
    pub(super) fn flood(&mut self, dice: &mut Dice<'_>) -> Option<()> {
        /// Room for a queue that fills late. Four bytes kept for each packet would exceed it.
        const SLACK: i64 = 1500;
        const PACKETS: u32 = 400;

        let mut datagram = self.forge(dice).filter(|_| !self.flooded)?;
        self.flooded = true;
        let mut header = Header::parse(&datagram.bytes).ok()?.0;
        let stride = dice.pick([0, 1, 0xff_ffff, 2]);
        let [_, grown] = [(); 2].map(|()| {
            let mut grown = 0;
            for _ in 0..PACKETS {
                self.receive_measured(&datagram, |handle| {
                    grown += allocation_counter::measure(handle).bytes_current;
                });
                header.psn = header.psn.plus(stride);
                datagram.bytes[9..12].copy_from_slice(&header.psn.get().to_be_bytes()[1..]);
            }
            grown
        });
        assert!(grown <= SLACK, "{PACKETS} more of {header} took {grown} more bytes");
        Some(())
    }

    /// A well-formed packet that is right, or nearly, for one of the queue pairs.
    pub(super) fn forge(&self, dice: &mut Dice<'_>) -> Option<Datagram> {
        let qp = dice.among(&self.qps)?;
        let attributes = self.adapter.query_qp(qp.number).unwrap().attributes;
        let mtu = attributes.path_mtu.bytes();
        let deth = Deth { qkey: attributes.qkey, src_qp: Qpn::truncate(7) };
        let (service, kinds) = match qp.spec.qp_type {
            QpType::Rc => (Service::Rc, 16),
            QpType::Uc => (Service::Uc, 4),
            _ => (Service::Ud(deth), 1),
        };
        let operation = self.operation(dice.byte() % kinds, dice, mtu)?;

        let base = match operation.is_response() {
            true => dice.pick([qp.awaited, attributes.sq_psn.minus(1)]),
            false => attributes.rq_psn,
        };
        let mut header = Header::new(service, operation, qp.number, near(base, dice));
        (header.ack_request, header.solicited) =
            dice.pick([(true, false), (false, false), (true, true)]);

        let remaining = operation.reth().or(qp.rest_of_write).map(|reth| reth.len);
        let len = match operation.position() {
            _ if !operation.carries_payload() => 0,
            Position::First | Position::Middle => dice.mostly(mtu, [0, mtu - 1, mtu + 1]),
            _ => {
                dice.pick([remaining.unwrap_or(8), remaining.unwrap_or(1), 8, 0, mtu, 100, mtu + 1])
            }
        };

        let peer = Some(attributes.address.dgid.ip()).filter(|ip| !ip.is_unspecified());
        let (mut src, mut dst) = (peer.unwrap_or(self.addresses.peers[0]), self.addresses.own);
        match dice.byte() {
            0..232 => {}
            232..236 => (dst, header.dest_qp) = (self.addresses.group, Qpn::MULTICAST),
            236..238 => dst = self.addresses.group,
            238..242 => src = self.addresses.peers[1],
            242..246 => header.pkey = PKey(dice.pick([0x7fff, 0xfffe, 0x8000, 0])),
            246..248 => header.dest_qp = Qpn::MULTICAST,
            248..250 => {
                (header.service, header.operation) = (Service::Cnp, Operation::Cnp([0; 16]))
            }
            _ => {
                let stranger = Service::Ud(Deth { qkey: QKey(deth.qkey.0 ^ 1), ..deth });
                header.service =
                    dice.pick([Service::Rc, Service::Uc, stranger, Service::Xrc(None)]);
            }
        }

        let payload = &[0x66; 4096][..len.min(4096) as usize];
        let packet = Packet::new(header, payload);
        let mut bytes = vec![0; packet.wire_len()];
        packet.emit(&mut bytes).ok()?;
        Some(Datagram { src, dst, bytes })
    }

    /// UD has only the first `kind`, and UC the first four.
    fn operation(&self, kind: u8, dice: &mut Dice<'_>, mtu: u32) -> Option<Operation> {
        let position =
            dice.pick([Position::Only, Position::First, Position::Middle, Position::Last]);
        let reth = |dice: &mut Dice<'_>, len: Option<u32>| {
            let len = len.unwrap_or_else(|| super::requests::length(dice, mtu));
            let remote = self.remote(dice, len);
            Reth { addr: remote.addr, rkey: remote.rkey, len }
        };
        let word = |dice: &mut Dice<'_>| {
            let Reth { addr, rkey, .. } = reth(dice, Some(8));
            AtomicEth { addr, rkey, swap_add: u64::MAX, compare: dice.pick([0, u64::MAX]) }
        };
        let aeth =
            |byte| Syndrome::from_byte(byte).map(|syndrome| Aeth { syndrome, msn: Msn::default() });
        Some(match kind {
            0 | 1 => Operation::send(position, self.trailer(dice)),
            2..=4 => {
                Operation::write(position, reth(dice, None), dice.flag().then_some(Immediate(1)))
            }
            5 | 6 => Operation::ReadRequest(reth(dice, None)),
            7 => Operation::FetchAdd(word(dice)),
            8 => Operation::CompareSwap(word(dice)),
            9 if dice.rarely() => Operation::Flush(Feth(0), reth(dice, None)),
            9 => {
                Operation::AtomicWrite(Reth { len: dice.mostly(8, [0, 16]), ..reth(dice, Some(8)) })
            }
            10 | 11 => {
                Operation::read_response(position, aeth(dice.mostly(0, [0x21, 0x60, 0x62]))?)
            }
            12 => Operation::AtomicAcknowledge(aeth(dice.mostly(0, [0x21, 0x60, 0x62]))?, 7),
            _ => {
                let syndromes = [0x1f, 0, 0x60, 0x60, 0x21, 0x20, 0x61, 0x62, 0x63, 0x64];
                Operation::Acknowledge(aeth(dice.pick(syndromes))?)
            }
        })
    }
}

/// Mostly `psn` itself or a neighbour, and sometimes the far edge of its window.
fn near(psn: Psn, dice: &mut Dice<'_>) -> Psn {
    match dice.byte() {
        0..144 => psn,
        steps @ 144..208 => psn.minus(1 + u32::from(steps % 8)),
        steps @ 208..232 => psn.plus(1 + u32::from(steps % 4)),
        232..244 => psn.minus(dice.byte().into()),
        steps @ 244..252 => psn.plus(Psn::WINDOW - 4 + u32::from(steps - 244)),
        _ => Psn::truncate(dice.word()),
    }
}
