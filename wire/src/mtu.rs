//! Path MTUs.

use core::fmt;

/// The most payload that one packet carries. The discriminants are InfiniBand's codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Mtu {
    /// 256 bytes.
    Mtu256 = 1,
    /// 512 bytes.
    Mtu512,
    /// 1024 bytes.
    Mtu1024,
    /// 2048 bytes.
    Mtu2048,
    /// 4096 bytes.
    Mtu4096,
}

impl Mtu {
    /// Every MTU, smallest first.
    pub const ALL: [Self; 5] =
        [Self::Mtu256, Self::Mtu512, Self::Mtu1024, Self::Mtu2048, Self::Mtu4096];

    /// What Linux sets aside for the IP, UDP and transport headers and the ICRC. Using the same
    /// figure makes both ends of a link arrive at the same MTU.
    const OVERHEAD: u32 = 96;

    /// The MTU of exactly this many bytes.
    pub fn from_bytes(bytes: u32) -> Option<Self> {
        Self::ALL.into_iter().find(|mtu| mtu.bytes() == bytes)
    }

    /// The MTU with this code, as in `enum ibv_mtu` and in CM messages.
    pub fn from_code(code: u8) -> Option<Self> {
        Self::ALL.into_iter().find(|mtu| mtu.code() == code)
    }

    /// The largest MTU whose packets fit an interface with this IP MTU.
    pub fn fitting(interface_mtu: u32) -> Option<Self> {
        Self::ALL.into_iter().rfind(|mtu| mtu.bytes() + Self::OVERHEAD <= interface_mtu)
    }

    /// The code, from 1 for 256 bytes to 5 for 4096.
    pub const fn code(self) -> u8 {
        self as u8
    }

    /// The size in bytes.
    pub const fn bytes(self) -> u32 {
        128 << self.code()
    }

    /// How many packets carry a message of `len` bytes. An empty message takes one.
    pub const fn packets(self, len: u32) -> u32 {
        if len == 0 { 1 } else { len.div_ceil(self.bytes()) }
    }
}

impl fmt::Display for Mtu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.bytes().fmt(f)
    }
}
