//! The connection manager's messages: management datagrams (MADs) between two QP 1s.
//!
//! A [`Mad`] is the payload of a UD SEND to QP 1. Its [`Message`] is one of the nine that Linux's
//! `rdma_cm` uses. Reserved bits are ignored when parsing and sent as zero.

mod codes;
mod datagram;
mod fields;
mod ip;
mod setup;
mod teardown;

pub use codes::{CommId, RejectReason, SidrStatus, Subject, Timeout, TransportType};
pub use datagram::{SidrRep, SidrReq};
pub use ip::{IpHeader, PortSpace, ServiceId};
pub use setup::{Mra, Path, Rep, Req, Rtu};
pub use teardown::{Drep, Dreq, Rej};

use fields::{Reader, Writer};

const BASE_VERSION: u8 = 1;
const CLASS_CM: u8 = 7;
const CLASS_VERSION: u8 = 2;
const METHOD_SEND: u8 = 3;

const REQ: u16 = 0x10;
const MRA: u16 = 0x11;
const REJ: u16 = 0x12;
const REP: u16 = 0x13;
const RTU: u16 = 0x14;
const DREQ: u16 = 0x15;
const DREP: u16 = 0x16;
const SIDR_REQ: u16 = 0x17;
const SIDR_REP: u16 = 0x18;

/// A management datagram of the connection manager's class.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mad {
    /// Chosen by the sender of a request, and repeated in the answers to it.
    pub transaction: u64,
    /// The attribute modifier. In a REQ, REP or SIDR_REP it holds vendor options (ECE).
    pub modifier: u32,
    /// What the datagram says.
    pub message: Message,
}

impl Mad {
    /// The length of every MAD.
    pub const LEN: usize = 256;

    /// Reads the payload of a datagram to QP 1.
    pub fn parse(payload: &[u8]) -> Result<Self, Error> {
        let bytes = payload.try_into().map_err(|_| Error::Length(payload.len()))?;
        let r = &mut Reader::new(bytes);
        match r.bytes() {
            [BASE_VERSION, CLASS_CM, CLASS_VERSION, METHOD_SEND] => {}
            [BASE_VERSION, CLASS_CM, CLASS_VERSION, method] => return Err(Error::Method(method)),
            [BASE_VERSION, CLASS_CM, version, _] => return Err(Error::ClassVersion(version)),
            [BASE_VERSION, class, ..] => return Err(Error::Class(class)),
            [version, ..] => return Err(Error::BaseVersion(version)),
        }
        // The status and class-specific words mean nothing in a Send.
        let transaction = r.after(32).u64();
        let attribute = r.u16(16);
        let modifier = r.after(16).u32(32);
        let message = match attribute {
            REQ => Message::Req(Req::read(r)?),
            MRA => Message::Mra(Mra::read(r)),
            REJ => Message::Rej(Rej::read(r)?),
            REP => Message::Rep(Rep::read(r)),
            RTU => Message::Rtu(Rtu::read(r)),
            DREQ => Message::Dreq(Dreq::read(r)),
            DREP => Message::Drep(Drep::read(r)),
            SIDR_REQ => Message::SidrReq(SidrReq::read(r)),
            SIDR_REP => Message::SidrRep(SidrRep::read(r)?),
            other => return Err(Error::Attribute(other)),
        };
        Ok(Self { transaction, modifier, message })
    }

    /// The payload that carries this MAD. A value too wide for its field loses its high bits.
    pub fn to_bytes(&self) -> [u8; Self::LEN] {
        let mut bytes = [0; Self::LEN];
        let w = &mut Writer::new(&mut bytes);
        w.bytes(&[BASE_VERSION, CLASS_CM, CLASS_VERSION, METHOD_SEND]).skip(32);
        w.put(64, self.transaction).put(16, self.message.attribute()).skip(16);
        w.put(32, self.modifier);
        match &self.message {
            Message::Req(req) => req.write(w),
            Message::Mra(mra) => mra.write(w),
            Message::Rej(rej) => rej.write(w),
            Message::Rep(rep) => rep.write(w),
            Message::Rtu(rtu) => rtu.write(w),
            Message::Dreq(dreq) => dreq.write(w),
            Message::Drep(drep) => drep.write(w),
            Message::SidrReq(req) => req.write(w),
            Message::SidrRep(rep) => rep.write(w),
        }
        bytes
    }
}

/// A message of the connection manager. "Local" and "remote" are as its sender sees them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Message {
    /// Asks for a connection.
    Req(Req),
    /// Asks for more time to answer.
    Mra(Mra),
    /// Refuses or withdraws.
    Rej(Rej),
    /// Accepts a REQ.
    Rep(Rep),
    /// Confirms a REP.
    Rtu(Rtu),
    /// Asks to disconnect.
    Dreq(Dreq),
    /// Confirms a DREQ.
    Drep(Drep),
    /// Asks for the UD QP behind a service.
    SidrReq(SidrReq),
    /// Answers a SIDR_REQ.
    SidrRep(SidrRep),
}

impl Message {
    /// The name that the specification and Wireshark use, such as `REQ`.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Req(_) => "REQ",
            Self::Mra(_) => "MRA",
            Self::Rej(_) => "REJ",
            Self::Rep(_) => "REP",
            Self::Rtu(_) => "RTU",
            Self::Dreq(_) => "DREQ",
            Self::Drep(_) => "DREP",
            Self::SidrReq(_) => "SIDR_REQ",
            Self::SidrRep(_) => "SIDR_REP",
        }
    }

    /// The attribute ID in the MAD header.
    pub fn attribute(&self) -> u16 {
        match self {
            Self::Req(_) => REQ,
            Self::Mra(_) => MRA,
            Self::Rej(_) => REJ,
            Self::Rep(_) => REP,
            Self::Rtu(_) => RTU,
            Self::Dreq(_) => DREQ,
            Self::Drep(_) => DREP,
            Self::SidrReq(_) => SIDR_REQ,
            Self::SidrRep(_) => SIDR_REP,
        }
    }
}

/// Why bytes are not a message of the connection manager.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The payload is not [`Mad::LEN`] bytes long.
    #[error("a MAD has 256 bytes, not {0}")]
    Length(usize),
    /// The MAD format is not version 1.
    #[error("unknown MAD base version {0}")]
    BaseVersion(u8),
    /// The MAD is for another manager.
    #[error("management class {0:#04x} is not the connection manager's")]
    Class(u8),
    /// The CM protocol is not version 2.
    #[error("unknown CM class version {0}")]
    ClassVersion(u8),
    /// The method is not Send.
    #[error("MAD method {0:#04x} is not Send")]
    Method(u8),
    /// The message is unknown, or is about alternate paths (LAP, APR).
    #[error("unsupported CM attribute {0:#06x}")]
    Attribute(u16),
    /// A REQ's path MTU is none of the five.
    #[error("path MTU code {0} is not 1 to 5")]
    Mtu(u8),
    /// A REJ or SIDR_REP claims more additional information than it has room for.
    #[error("{0} bytes of additional information do not fit in 72")]
    InfoLength(u8),
    /// Private data is too short for an [`IpHeader`].
    #[error("an IP addressing header has 36 bytes, not {0}")]
    IpHeaderLength(usize),
    /// An [`IpHeader`] is not of major version 0.
    #[error("unknown version {0:#04x} of the IP addressing header")]
    IpHeaderVersion(u8),
    /// An [`IpHeader`] is for neither IPv4 nor IPv6.
    #[error("unknown IP version {0} in the IP addressing header")]
    IpVersion(u8),
}
