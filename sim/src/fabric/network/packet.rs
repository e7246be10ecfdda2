//! A packet under way.

use softib_transport::QpTag;
use softib_wire::{Envelope, Mtu, icrc};

use crate::Damage;
use crate::fabric::topology::{NicId, NodeId, PortId};

/// Ethernet's preamble, header, FCS and gap, and the IPv4 and UDP headers.
pub(in crate::fabric) const FRAMING: usize = 38 + 28;
/// The BTH, the RETH and immediate data.
const LONGEST_HEADERS: usize = 32;

const ECN_BITS: u8 = 0b11;

/// The most that one packet takes of a link or a buffer.
pub(in crate::fabric) fn largest_packet(mtu: Mtu) -> u64 {
    (FRAMING + LONGEST_HEADERS + icrc::LEN) as u64 + u64::from(mtu.bytes())
}

#[derive(Clone)]
pub(in crate::fabric) struct Packet {
    pub envelope: Envelope,
    /// From the BTH to the ICRC.
    pub datagram: Vec<u8>,
    pub sender: QpTag,
    pub destination: NodeId,
    pub receiver: NicId,
    /// A hash of its addresses and ports.
    pub flow: u64,
    /// Its priority, among those in use.
    pub lane: u8,
    /// The port that sent it to the switch that holds it.
    pub came_by: Option<PortId>,
    /// The ICRC is there. Most packets can do without, as nothing sees or damages them.
    pub is_sealed: bool,
    /// It was on a link that was down.
    pub is_lost: bool,
}

impl Packet {
    pub(in crate::fabric) fn size(&self) -> u64 {
        (FRAMING + self.datagram.len()) as u64
    }

    pub(in crate::fabric) fn without_icrc(&self) -> &[u8] {
        &self.datagram[..self.datagram.len() - icrc::LEN]
    }

    pub(in crate::fabric) fn checked(&self) -> Result<&[u8], icrc::Error> {
        match self.is_sealed {
            true => icrc::verify(&self.envelope, &self.datagram),
            false => Ok(self.without_icrc()),
        }
    }

    pub(super) fn seal(&mut self) {
        if !std::mem::replace(&mut self.is_sealed, true) {
            icrc::seal(&self.envelope, &mut self.datagram);
        }
    }

    pub(super) fn suffer(&mut self, damage: Damage) {
        self.envelope.traffic_class = damage.mark(self.envelope.traffic_class);
        if damage.corrupts() {
            self.seal();
            damage.corrupt(&mut self.datagram);
        }
    }

    /// It is ECN-capable, and no switch has marked it yet.
    pub(super) fn can_be_marked(&self) -> bool {
        !matches!(self.envelope.traffic_class & ECN_BITS, 0 | ECN_BITS)
    }

    pub(super) fn mark(&mut self) {
        self.envelope.traffic_class |= ECN_BITS;
    }
}
