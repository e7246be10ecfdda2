//! The ways in which bytes are not a packet, and a packet does not become bytes.

use core::fmt;

use crate::Opcode;

/// Why bytes are not a transport packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ParseError {
    /// The bytes end too soon.
    #[error("the packet ends inside its {0}")]
    Truncated(Part),
    /// The BTH names a transport version other than 0.
    #[error("unknown transport version {0}")]
    UnknownVersion(u8),
    /// The opcode is reserved, or belongs to a service that RoCEv2 does not carry.
    #[error("unknown opcode {0:#04x}")]
    UnknownOpcode(u8),
    /// The AETH's syndrome is reserved.
    #[error("reserved AETH syndrome {0:#04x}")]
    ReservedSyndrome(u8),
    /// The payload and its padding are not a whole number of 32-bit words.
    #[error("{0} bytes of payload and padding are not a multiple of four")]
    Misaligned(usize),
    /// The BTH counts pad bytes in a packet that ends with its headers.
    #[error("a pad count of {0} without a payload")]
    PaddingWithoutPayload(u8),
    /// An operation that carries no data is followed by some.
    #[error("{len} bytes of payload on {opcode}, which carries none")]
    UnexpectedPayload {
        /// The packet's opcode.
        opcode: Opcode,
        /// The payload's length.
        len: usize,
    },
    /// The payload is above every MTU.
    #[error("{0} bytes of payload are above the largest MTU")]
    Oversized(usize),
}

/// Why bytes are not a RoCEv2 frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum FrameError {
    /// The bytes end too soon.
    #[error("the frame ends inside its {0}")]
    Truncated(Part),
    /// The Ethernet frame carries something other than IP.
    #[error("EtherType {0:#06x} is not IP")]
    NotIp(u16),
    /// The IP version is neither 4 nor 6, or contradicts the EtherType.
    #[error("unexpected IP version {0}")]
    IpVersion(u8),
    /// The IPv4 header is not the 20 bytes that RoCEv2 allows.
    #[error("an IPv4 header of {0} bytes")]
    IpHeaderLength(u8),
    /// The IP packet is a fragment.
    #[error("an IP fragment")]
    Fragment,
    /// The IP packet carries something other than UDP.
    #[error("IP protocol {0} is not UDP")]
    NotUdp(u8),
    /// The IP length leaves no room for a UDP header.
    #[error("an IP length of {0} leaves no room for UDP")]
    IpLength(u16),
    /// The UDP length contradicts the IP length.
    #[error("UDP gives its length as {udp}, and IP as {ip}")]
    UdpLength {
        /// The length in the UDP header.
        udp: u16,
        /// The length of the IP payload.
        ip: u16,
    },
}

/// Why a value cannot be emitted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum EmitError {
    /// The buffer is too short.
    #[error("the buffer is shorter than the {0} bytes needed")]
    BufferTooShort(usize),
    /// The service has no opcode for the operation, as UD has none for a READ.
    #[error("the service has no such operation")]
    NoSuchOpcode,
    /// The operation cannot carry a payload of this length.
    #[error("the operation cannot carry {0} bytes of payload")]
    Payload(usize),
}

/// A header or other piece of a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Part {
    /// The Ethernet header.
    Ethernet,
    /// The 802.1Q tag.
    Vlan,
    /// The IPv4 or IPv6 header.
    Ip,
    /// The UDP header.
    Udp,
    /// All that follows the UDP header.
    UdpPayload,
    /// The base transport header.
    Bth,
    /// The datagram extended transport header.
    Deth,
    /// The XRC extended transport header.
    Xrceth,
    /// The flush extended transport header.
    Feth,
    /// The RDMA extended transport header.
    Reth,
    /// The atomic extended transport header.
    AtomicEth,
    /// The ACK extended transport header.
    Aeth,
    /// The old value that answers an atomic.
    AtomicAckEth,
    /// The immediate data.
    Immediate,
    /// The key to invalidate.
    Ieth,
    /// The 16 reserved bytes of a CNP.
    CnpReserved,
}

impl fmt::Display for Part {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Ethernet => "Ethernet header",
            Self::Vlan => "VLAN tag",
            Self::Ip => "IP header",
            Self::Udp => "UDP header",
            Self::UdpPayload => "UDP payload",
            Self::Bth => "BTH",
            Self::Deth => "DETH",
            Self::Xrceth => "XRCETH",
            Self::Feth => "FETH",
            Self::Reth => "RETH",
            Self::AtomicEth => "AtomicETH",
            Self::Aeth => "AETH",
            Self::AtomicAckEth => "AtomicAckETH",
            Self::Immediate => "immediate data",
            Self::Ieth => "IETH",
            Self::CnpReserved => "reserved bytes",
        })
    }
}
