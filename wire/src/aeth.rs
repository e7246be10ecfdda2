//! The acknowledgement header and its syndromes.

use core::fmt;
use core::time::Duration;

use crate::bytes::{Reader, Writer};
use crate::{Msn, ParseError, Part};

/// The ACK extended transport header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Aeth {
    /// What the responder has to say.
    pub syndrome: Syndrome,
    /// How many messages it has completed.
    pub msn: Msn,
}

impl Aeth {
    pub(crate) const LEN: usize = 4;

    /// A positive acknowledgement that gives no credit count.
    pub const fn ack(msn: Msn) -> Self {
        Self { syndrome: Syndrome::Ack(Credits::UNCOUNTED), msn }
    }

    #[inline]
    pub(crate) fn parse(reader: &mut Reader<'_>) -> Result<Self, ParseError> {
        let word = reader.u32(Part::Aeth)?;
        let byte = (word >> 24) as u8;
        let syndrome = Syndrome::from_byte(byte).ok_or(ParseError::ReservedSyndrome(byte))?;
        Ok(Self { syndrome, msn: Msn::truncate(word) })
    }

    #[inline]
    pub(crate) fn emit(self, writer: &mut Writer<'_>) {
        writer.u32(u32::from(self.syndrome.to_byte()) << 24 | self.msn.get());
    }
}

/// A responder's verdict on the PSN in its packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Syndrome {
    /// Everything up to and including the PSN has been executed.
    Ack(Credits),
    /// The PSN needs a receive and none is posted: try again after the given time.
    RnrNak(RnrTimer),
    /// The PSN was not executed.
    Nak(NakCode),
}

impl Syndrome {
    /// The syndrome, unless `byte` is reserved.
    #[inline]
    pub const fn from_byte(byte: u8) -> Option<Self> {
        Some(match byte {
            0x00..=0x1f => Self::Ack(Credits(byte)),
            0x20..=0x3f => Self::RnrNak(RnrTimer(byte & 0x1f)),
            0x60 => Self::Nak(NakCode::Sequence),
            0x61 => Self::Nak(NakCode::InvalidRequest),
            0x62 => Self::Nak(NakCode::RemoteAccess),
            0x63 => Self::Nak(NakCode::RemoteOperation),
            0x64 => Self::Nak(NakCode::InvalidRdRequest),
            _ => return None,
        })
    }

    /// The byte on the wire.
    pub const fn to_byte(self) -> u8 {
        match self {
            Self::Ack(credits) => credits.0,
            Self::RnrNak(timer) => 0x20 + timer.0,
            Self::Nak(code) => 0x60 + code as u8,
        }
    }
}

/// Why a request was not executed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum NakCode {
    /// A later PSN arrived where this one was expected.
    Sequence,
    /// The request is not allowed on this queue pair, or is badly formed.
    InvalidRequest,
    /// The rkey, the range or the rights are wrong.
    RemoteAccess,
    /// The responder has a fault of its own.
    RemoteOperation,
    /// Defined for the RD service only.
    InvalidRdRequest,
}

impl fmt::Display for NakCode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Sequence => "PSN sequence error",
            Self::InvalidRequest => "invalid request",
            Self::RemoteAccess => "remote access error",
            Self::RemoteOperation => "remote operational error",
            Self::InvalidRdRequest => "invalid RD request",
        })
    }
}

/// The five-bit code for how many receives a responder has posted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Credits(u8);

impl Credits {
    /// The responder does not count credits.
    pub const UNCOUNTED: Self = Self(0x1f);

    /// The credits with this code, if it fits in five bits.
    pub const fn new(code: u8) -> Option<Self> {
        if code < 32 { Some(Self(code)) } else { None }
    }

    /// The code.
    pub const fn code(self) -> u8 {
        self.0
    }
}

/// The five-bit code for how long a requester waits after an RNR NAK.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RnrTimer(u8);

impl RnrTimer {
    /// The timer with this code, if it fits in five bits.
    pub const fn new(code: u8) -> Option<Self> {
        if code < 32 { Some(Self(code)) } else { None }
    }

    /// The timer with the low five bits of `code`.
    pub const fn truncate(code: u8) -> Self {
        Self(code & 0x1f)
    }

    /// The code.
    pub const fn code(self) -> u8 {
        self.0
    }

    /// The wait: 10 µs for code 1, doubling every two codes, and the longest, 655.36 ms, for 0.
    pub const fn duration(self) -> Duration {
        let tens_of_micros: u64 = match self.0 {
            0 => 1 << 16,
            1 => 1,
            code => (2 + code as u64 % 2) << (code / 2 - 1),
        };
        Duration::from_micros(10 * tens_of_micros)
    }
}
