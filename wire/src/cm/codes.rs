//! Identifiers and code points that several messages share.

use core::fmt;
use core::time::Duration;

/// One end's name for a connection, or for a SIDR exchange. Zero means "not known".
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CommId(pub u32);

impl fmt::Display for CommId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#010x}", self.0)
    }
}

/// A time of 4.096 µs × 2^code, for a code of five bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Timeout(u8);

impl Timeout {
    /// The longest time that can be said: 2.4 hours.
    pub const MAX: Self = Self(31);

    /// The timeout with this code, or [`Self::MAX`] if the code is larger.
    pub const fn new(code: u8) -> Self {
        if code > Self::MAX.0 { Self::MAX } else { Self(code) }
    }

    /// The shortest timeout that is no shorter than `duration`, or else [`Self::MAX`].
    pub fn at_least(duration: Duration) -> Self {
        (0..Self::MAX.0).map(Self).find(|t| t.duration() >= duration).unwrap_or(Self::MAX)
    }

    /// The code, from 0 to 31.
    pub const fn code(self) -> u8 {
        self.0
    }

    /// The time that the code stands for.
    pub const fn duration(self) -> Duration {
        Duration::from_nanos(4096 << self.0)
    }
}

/// Defines a code that may hold any value, with constants and words for the known ones.
macro_rules! code {
    ($(#[$doc:meta])* $name:ident($int:ty) { $($value:literal $constant:ident $text:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, PartialEq, Eq, Hash)]
        pub struct $name(pub $int);

        impl $name {
            $(
                #[doc = concat!("Code ", $value, ": ", $text, ".")]
                pub const $constant: Self = Self($value);
            )*

            /// What the code means, if it is a known one.
            pub const fn meaning(self) -> Option<&'static str> {
                match self.0 {
                    $($value => Some($text),)*
                    _ => None,
                }
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{} ({})", self.meaning().unwrap_or("unknown"), self.0)
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(self, f)
            }
        }
    };
}

code! {
    /// The service that a REQ asks for. XRC is `RD` with an extended transport type of 1.
    TransportType(u8) {
        0 RC "RC",
        1 UC "UC",
        2 RD "RD",
    }
}

code! {
    /// The message that a REJ or MRA is about.
    Subject(u8) {
        0 REQ "REQ",
        1 REP "REP",
        2 OTHER "another message, or none",
    }
}

code! {
    /// The outcome of a SIDR_REQ.
    SidrStatus(u8) {
        0 SUCCESS "success",
        1 UNSUPPORTED "nothing listens on the service ID",
        2 REJECTED "rejected by the application",
        3 NO_QP "no QP available",
        4 REDIRECT "redirected",
        5 UNSUPPORTED_VERSION "unsupported class version",
    }
}

code! {
    /// Why a connection was refused or withdrawn.
    RejectReason(u16) {
        1 NO_QP "no QP available",
        2 NO_EEC "no EE context available",
        3 NO_RESOURCES "no resources available",
        4 TIMEOUT "the peer gave up waiting",
        5 UNSUPPORTED "unsupported request",
        6 INVALID_COMM_ID "invalid communication ID",
        7 INVALID_COMM_INSTANCE "invalid communication instance",
        8 INVALID_SERVICE_ID "nothing listens on the service ID",
        9 INVALID_TRANSPORT_TYPE "invalid transport service type",
        10 STALE_CONNECTION "stale connection",
        11 NO_RDC "the RD channel does not exist",
        12 INVALID_GID "primary remote GID rejected",
        13 INVALID_LID "primary remote LID rejected",
        14 INVALID_SL "invalid primary SL",
        15 INVALID_TRAFFIC_CLASS "invalid primary traffic class",
        16 INVALID_HOP_LIMIT "invalid primary hop limit",
        17 INVALID_PACKET_RATE "invalid primary packet rate",
        18 INVALID_ALT_GID "alternate remote GID rejected",
        19 INVALID_ALT_LID "alternate remote LID rejected",
        20 INVALID_ALT_SL "invalid alternate SL",
        21 INVALID_ALT_TRAFFIC_CLASS "invalid alternate traffic class",
        22 INVALID_ALT_HOP_LIMIT "invalid alternate hop limit",
        23 INVALID_ALT_PACKET_RATE "invalid alternate packet rate",
        24 PORT_AND_CM_REDIRECT "redirected to another port and CM",
        25 PORT_REDIRECT "redirected to another port",
        26 INVALID_MTU "invalid path MTU",
        27 INSUFFICIENT_RESPONDER_RESOURCES "insufficient responder resources",
        28 CONSUMER "rejected by the application",
        29 INVALID_RNR_RETRY "RNR retry count rejected",
        30 DUPLICATE_LOCAL_COMM_ID "duplicate local communication ID",
        31 UNSUPPORTED_CLASS_VERSION "unsupported class version",
        32 INVALID_FLOW_LABEL "invalid primary flow label",
        33 INVALID_ALT_FLOW_LABEL "invalid alternate flow label",
        35 VENDOR_OPTION "vendor option not supported",
    }
}
