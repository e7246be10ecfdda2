//! The numbers that name things on the wire.

use core::fmt;
use core::net::{IpAddr, Ipv6Addr};

const MASK_24: u32 = 0xff_ffff;

macro_rules! number_24 {
    ($($(#[$doc:meta])* $name:ident $(: $($derive:ident),+)?;)+) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Default, PartialEq, Eq, Hash $($(, $derive)+)?)]
        pub struct $name(u32);

        impl $name {
            /// The number, if it fits in 24 bits.
            pub const fn new(value: u32) -> Option<Self> {
                if value <= MASK_24 { Some(Self(value)) } else { None }
            }

            /// The low 24 bits of `value`.
            pub const fn truncate(value: u32) -> Self {
                Self(value & MASK_24)
            }

            /// The number as an integer.
            pub const fn get(self) -> u32 {
                self.0
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{:#08x}", self.0)
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(self, f)
            }
        }
    )+};
}

number_24! {
    /// A packet sequence number. It wraps at 24 bits, so it has distances but no order.
    Psn;
    /// A message sequence number: how many requests a responder has completed, modulo 2²⁴.
    Msn;
    /// A queue pair's number.
    Qpn: PartialOrd, Ord;
    /// The number of the shared receive queue that an XRC request is for.
    Srqn;
}

impl Psn {
    /// Half of the sequence space: this many PSNs before the expected one are duplicates.
    pub const WINDOW: u32 = 1 << 23;

    /// The PSN `packets` later.
    pub const fn plus(self, packets: u32) -> Self {
        Self::truncate(self.0.wrapping_add(packets))
    }

    /// The PSN `packets` earlier.
    pub const fn minus(self, packets: u32) -> Self {
        Self::truncate(self.0.wrapping_sub(packets))
    }

    /// How many steps forward lead from `earlier` to this PSN.
    pub const fn since(self, earlier: Self) -> u32 {
        self.0.wrapping_sub(earlier.0) & MASK_24
    }

    /// Whether this PSN lies in the half of the sequence space before `other`.
    pub const fn precedes(self, other: Self) -> bool {
        self.since(other) >= Self::WINDOW
    }
}

impl Msn {
    /// The following MSN.
    pub const fn next(self) -> Self {
        Self::truncate(self.0 + 1)
    }
}

impl Qpn {
    /// QP1, which carries connection management.
    pub const MANAGEMENT: Self = Self(1);
    /// The destination of every multicast datagram.
    pub const MULTICAST: Self = Self(MASK_24);
}

/// A memory key, local (lkey) or remote (rkey): a 24-bit index and an 8-bit tag.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct Key(pub u32);

impl Key {
    /// The key with the low 24 bits of `index`, and `tag`.
    pub const fn from_parts(index: u32, tag: u8) -> Self {
        Self(index << 8 | tag as u32)
    }

    /// The part that the device chooses.
    pub const fn index(self) -> u32 {
        self.0 >> 8
    }

    /// The part that the program chooses when it binds a memory window.
    pub const fn tag(self) -> u8 {
        self.0 as u8
    }

    /// The same index with the next tag, as `ibv_inc_rkey` gives it.
    pub const fn next_tag(self) -> Self {
        Self::from_parts(self.index(), self.tag().wrapping_add(1))
    }
}

/// A partition key: 15 bits of partition, and a top bit for full membership.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct PKey(pub u16);

impl PKey {
    /// Full membership of the default partition.
    pub const DEFAULT: Self = Self(0xffff);

    /// Whether two ends may talk: they share a valid partition, and one is a full member.
    pub const fn admits(self, other: Self) -> bool {
        let partition = self.0 & 0x7fff;
        partition != 0 && partition == other.0 & 0x7fff && (self.0 | other.0) & 0x8000 != 0
    }
}

/// The key that a datagram must carry to be accepted by a UD queue pair.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct QKey(pub u32);

impl QKey {
    /// The Q_Key of QP1.
    pub const MANAGEMENT: Self = Self(0x8001_0000);

    /// Whether the top bit is set. In a work request that means "use the queue pair's own".
    pub const fn is_controlled(self) -> bool {
        self.0 >> 31 != 0
    }
}

macro_rules! shown_in_hex {
    ($($name:ident: $format:literal),+) => {$(
        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, $format, self.0)
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(self, f)
            }
        }
    )+};
}

shown_in_hex!(Key: "{:#010x}", PKey: "{:#06x}", QKey: "{:#010x}");

/// A port's global identifier. In RoCEv2 it is the IP address, with IPv4 as `::ffff:a.b.c.d`.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Gid(pub [u8; 16]);

impl Gid {
    /// The address that packets for this GID are sent to.
    pub fn ip(self) -> IpAddr {
        Ipv6Addr::from(self.0).to_canonical()
    }
}

impl From<IpAddr> for Gid {
    fn from(ip: IpAddr) -> Self {
        Self(match ip {
            IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
            IpAddr::V6(ip) => ip.octets(),
        })
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&Ipv6Addr::from(self.0), f)
    }
}

impl fmt::Debug for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
