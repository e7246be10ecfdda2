//! The base transport header, and the headers that a service adds to it.

use core::fmt;

use crate::bytes::{Reader, Writer};
use crate::opcode::{self as code, Opcode};
use crate::{EmitError, Mtu, Operation, PKey, ParseError, Part, Psn, QKey, Qpn, Srqn};
use crate::{Syndrome, Trailer};

/// Every transport header of one packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    /// The kind of queue pair that the packet is for.
    pub service: Service,
    /// What it asks for or answers.
    pub operation: Operation,
    /// The queue pair that it is for.
    pub dest_qp: Qpn,
    /// Its sequence number.
    pub psn: Psn,
    /// Its partition.
    pub pkey: PKey,
    /// The requester wants an acknowledgement of this packet.
    pub ack_request: bool,
    /// The receive's completion should raise a solicited event.
    pub solicited: bool,
    /// The MigReq bit, which hardware sets when it has no alternate path.
    pub migrated: bool,
    /// Forward explicit congestion notification.
    pub fecn: bool,
    /// Backward explicit congestion notification, which is set on a CNP.
    pub becn: bool,
    /// The reserved bits of BTH bytes 4 (six) and 8 (seven). Some hardware sets one.
    pub reserved: [u8; 2],
}

/// A transport service, with the extension header that it puts first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Service {
    /// Reliable connection.
    Rc,
    /// Unreliable connection.
    Uc,
    /// Unreliable datagram.
    Ud(Deth),
    /// Extended reliable connection. Requests name a receive queue (the XRCETH); responses do not.
    Xrc(Option<Srqn>),
    /// None: the service of [`Operation::Cnp`], which any kind of queue pair may get.
    Cnp,
}

/// The datagram extended transport header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Deth {
    /// The key that the destination must hold.
    pub qkey: QKey,
    /// The queue pair that sent the datagram.
    pub src_qp: Qpn,
}

pub(crate) const BTH_LEN: usize = 12;

impl Header {
    /// The longest headers that come with a payload: BTH, XRCETH, RETH and immediate data.
    pub(crate) const MAX_LEN_WITH_PAYLOAD: usize = 36;

    /// Headers in the default partition, with MigReq set and no other flag.
    pub const fn new(service: Service, operation: Operation, dest_qp: Qpn, psn: Psn) -> Self {
        Self {
            service,
            operation,
            dest_qp,
            psn,
            pkey: PKey::DEFAULT,
            ack_request: false,
            solicited: false,
            migrated: true,
            fecn: false,
            becn: false,
            reserved: [0; 2],
        }
    }

    /// Reads the headers at the start of `bytes`, which may be cut off anywhere after them.
    /// Also returns the pad count.
    #[inline(always)]
    pub fn parse(bytes: &[u8]) -> Result<(Self, u8), ParseError> {
        let r = &mut Reader(bytes);
        let [opcode, flags, k0, k1, congestion, q0, q1, q2, ack, p0, p1, p2] =
            r.array(Part::Bth)?;
        if flags & 0x0f != 0 {
            return Err(ParseError::UnknownVersion(flags & 0x0f));
        }
        let opcode = Opcode::new(opcode).ok_or(ParseError::UnknownOpcode(opcode))?;
        let header = Self {
            service: Service::parse(opcode, r)?,
            operation: Operation::parse(opcode, r)?,
            dest_qp: Qpn::truncate(u32::from_be_bytes([0, q0, q1, q2])),
            psn: Psn::truncate(u32::from_be_bytes([0, p0, p1, p2])),
            pkey: PKey(u16::from_be_bytes([k0, k1])),
            ack_request: ack & 0x80 != 0,
            solicited: flags & 0x80 != 0,
            migrated: flags & 0x40 != 0,
            fecn: congestion & 0x80 != 0,
            becn: congestion & 0x40 != 0,
            reserved: [congestion & 0x3f, ack & 0x7f],
        };
        Ok((header, flags >> 4 & 3))
    }

    /// The opcode, if the service has one for the operation.
    #[inline(always)]
    pub fn opcode(&self) -> Option<Opcode> {
        let service = match (self.service, self.operation) {
            (Service::Cnp, Operation::Cnp(_)) => return Opcode::new(code::CNP),
            (Service::Cnp, _) | (_, Operation::Cnp(_)) => return None,
            (Service::Xrc(srq), operation) if srq.is_some() == operation.is_response() => {
                return None;
            }
            (Service::Rc, _) => code::RC,
            (Service::Uc, _) => code::UC,
            (Service::Ud(_), _) => code::UD,
            (Service::Xrc(_), _) => code::XRC,
        };
        Opcode::new(service + self.operation.code())
    }

    /// The length of the headers on the wire.
    #[inline]
    pub fn wire_len(&self) -> usize {
        BTH_LEN + self.service.wire_len() + self.operation.wire_len()
    }

    /// The length of a packet with these headers and `payload_len` bytes: padded, without ICRC.
    #[inline]
    pub fn packet_len(&self, payload_len: usize) -> usize {
        self.wire_len() + payload_len.next_multiple_of(4)
    }

    /// Lays out a packet at the start of `buffer`, and returns the place for its payload.
    #[inline]
    pub fn emit<'b>(
        &self,
        payload_len: usize,
        buffer: &'b mut [u8],
    ) -> Result<&'b mut [u8], EmitError> {
        let opcode = self.opcode().ok_or(EmitError::NoSuchOpcode)?;
        let most = if self.operation.carries_payload() { Mtu::Mtu4096.bytes() } else { 0 };
        if payload_len > most as usize {
            return Err(EmitError::Payload(payload_len));
        }
        let len = self.packet_len(payload_len);
        let mut w = Writer(buffer.get_mut(..len).ok_or(EmitError::BufferTooShort(len))?);

        let bit = |set: bool, mask: u8| if set { mask } else { 0 };
        let word = |top: u8, rest: u32| u32::from(top) << 24 | rest;
        let pad = (payload_len.wrapping_neg() % 4) as u8;
        let congestion = bit(self.fecn, 0x80) + bit(self.becn, 0x40) + (self.reserved[0] & 0x3f);
        w.array([opcode.get(), bit(self.solicited, 0x80) + bit(self.migrated, 0x40) + (pad << 4)]);
        w.array(self.pkey.0.to_be_bytes());
        w.u32(word(congestion, self.dest_qp.get()));
        w.u32(word(bit(self.ack_request, 0x80) + (self.reserved[1] & 0x7f), self.psn.get()));
        self.service.emit(&mut w);
        self.operation.emit(&mut w);

        let (payload, padding) = w.0.split_at_mut(payload_len);
        if pad > 0 {
            padding.fill(0);
        }
        Ok(payload)
    }
}

/// One line for logs, such as `RC_WRITE_ONLY qp 0x000011 psn 0x000007 addr 0x1000 …`.
impl fmt::Display for Header {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.opcode() {
            Some(opcode) => write!(f, "{opcode}")?,
            None => f.write_str("INVALID")?,
        }
        write!(f, " qp {} psn {}", self.dest_qp, self.psn)?;
        if let Service::Ud(deth) = self.service {
            write!(f, " from qp {} qkey {}", deth.src_qp, deth.qkey)?;
        }
        if let Some(reth) = self.operation.reth() {
            write!(f, " addr {:#x} rkey {} len {}", reth.addr, reth.rkey, reth.len)?;
        }
        if let Some(atomic) = self.operation.atomic_eth() {
            write!(f, " addr {:#x} rkey {}", atomic.addr, atomic.rkey)?;
        }
        match self.operation.aeth().map(|aeth| aeth.syndrome) {
            Some(Syndrome::RnrNak(timer)) => write!(f, " RNR NAK ({:?})", timer.duration())?,
            Some(Syndrome::Nak(code)) => write!(f, " NAK ({code})")?,
            Some(Syndrome::Ack(_)) | None => {}
        }
        match self.operation.trailer() {
            Trailer::Immediate(immediate) => write!(f, " immediate {:#010x}", immediate.0)?,
            Trailer::Invalidate(rkey) => write!(f, " invalidate {rkey}")?,
            Trailer::None => {}
        }
        if self.solicited {
            f.write_str(" solicited")?;
        }
        if self.ack_request {
            f.write_str(" ackreq")?;
        }
        Ok(())
    }
}

impl Service {
    #[inline]
    fn parse(opcode: Opcode, r: &mut Reader<'_>) -> Result<Self, ParseError> {
        Ok(match opcode.service() {
            code::RC => Self::Rc,
            code::UC => Self::Uc,
            code::UD => Self::Ud(Deth {
                qkey: QKey(r.u32(Part::Deth)?),
                src_qp: Qpn::truncate(r.u32(Part::Deth)?),
            }),
            code::XRC if opcode.is_response() => Self::Xrc(None),
            code::XRC => Self::Xrc(Some(Srqn::truncate(r.u32(Part::Xrceth)?))),
            _ => Self::Cnp,
        })
    }

    #[inline]
    fn wire_len(self) -> usize {
        match self {
            Self::Ud(_) => 8,
            Self::Xrc(Some(_)) => 4,
            Self::Rc | Self::Uc | Self::Xrc(None) | Self::Cnp => 0,
        }
    }

    #[inline]
    fn emit(self, w: &mut Writer<'_>) {
        match self {
            Self::Ud(deth) => {
                w.u32(deth.qkey.0);
                w.u32(deth.src_qp.get());
            }
            Self::Xrc(Some(srq)) => w.u32(srq.get()),
            Self::Rc | Self::Uc | Self::Xrc(None) | Self::Cnp => {}
        }
    }
}
