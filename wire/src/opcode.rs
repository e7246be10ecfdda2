//! The first byte of a packet: three bits of service, five of operation.

use core::fmt;

pub(crate) const RC: u8 = 0x00;
pub(crate) const UC: u8 = 0x20;
pub(crate) const UD: u8 = 0x60;
pub(crate) const XRC: u8 = 0xa0;
pub(crate) const CNP: u8 = 0x81;

macro_rules! operations {
    ($($name:ident = $code:literal,)+) => {
        $(pub(crate) const $name: u8 = $code;)+

        fn operation_name(code: u8) -> Option<&'static str> {
            match code {
                $($code => Some(stringify!($name)),)+
                _ => None,
            }
        }
    };
}

operations! {
    SEND_FIRST = 0x00,
    SEND_MIDDLE = 0x01,
    SEND_LAST = 0x02,
    SEND_LAST_WITH_IMMEDIATE = 0x03,
    SEND_ONLY = 0x04,
    SEND_ONLY_WITH_IMMEDIATE = 0x05,
    WRITE_FIRST = 0x06,
    WRITE_MIDDLE = 0x07,
    WRITE_LAST = 0x08,
    WRITE_LAST_WITH_IMMEDIATE = 0x09,
    WRITE_ONLY = 0x0a,
    WRITE_ONLY_WITH_IMMEDIATE = 0x0b,
    READ_REQUEST = 0x0c,
    READ_RESPONSE_FIRST = 0x0d,
    READ_RESPONSE_MIDDLE = 0x0e,
    READ_RESPONSE_LAST = 0x0f,
    READ_RESPONSE_ONLY = 0x10,
    ACKNOWLEDGE = 0x11,
    ATOMIC_ACKNOWLEDGE = 0x12,
    COMPARE_SWAP = 0x13,
    FETCH_ADD = 0x14,
    SEND_LAST_WITH_INVALIDATE = 0x16,
    SEND_ONLY_WITH_INVALIDATE = 0x17,
    FLUSH = 0x1c,
    ATOMIC_WRITE = 0x1d,
}

/// An opcode that RoCEv2 defines. It displays by name, such as `RC_SEND_ONLY`.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Opcode(u8);

impl Opcode {
    /// The opcode, unless `byte` is reserved or belongs to the RD service.
    #[inline]
    pub fn new(byte: u8) -> Option<Self> {
        let candidate = Self(byte);
        let operation = candidate.operation();
        let defined = match candidate.service() {
            RC | XRC => operation_name(operation).is_some(),
            UC => operation <= WRITE_ONLY_WITH_IMMEDIATE,
            UD => matches!(operation, SEND_ONLY | SEND_ONLY_WITH_IMMEDIATE),
            _ => byte == CNP,
        };
        defined.then_some(candidate)
    }

    /// The byte on the wire.
    pub const fn get(self) -> u8 {
        self.0
    }

    /// Whether it travels from a responder to a requester.
    pub const fn is_response(self) -> bool {
        matches!(self.operation(), READ_RESPONSE_FIRST..=ATOMIC_ACKNOWLEDGE)
    }

    pub(crate) const fn service(self) -> u8 {
        self.0 & 0xe0
    }

    pub(crate) const fn operation(self) -> u8 {
        self.0 & 0x1f
    }
}

impl fmt::Display for Opcode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let service = match self.service() {
            RC => "RC",
            UC => "UC",
            UD => "UD",
            XRC => "XRC",
            _ => return f.write_str("CNP"),
        };
        write!(f, "{service}_{}", operation_name(self.operation()).unwrap_or_default())
    }
}

impl fmt::Debug for Opcode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
