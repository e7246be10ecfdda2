//! How `rdma_cm` puts IP addresses and ports into CM messages.

use core::fmt;
use core::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use super::Error;

/// What a listener listens on. `rdma_cm` makes it from a port space and a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ServiceId(pub u64);

impl ServiceId {
    /// The service of `port` in `space`.
    pub const fn new(space: PortSpace, port: u16) -> Self {
        Self((space as u64) << 16 | port as u64)
    }

    /// The port space and port, if this is a service of `rdma_cm`.
    pub fn port(self) -> Option<(PortSpace, u16)> {
        Some((PortSpace::from_code(u16::try_from(self.0 >> 16).ok()?)?, self.0 as u16))
    }
}

impl fmt::Display for ServiceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.port() {
            Some((space, port)) => write!(f, "{space} port {port}"),
            None => write!(f, "service {:#018x}", self.0),
        }
    }
}

/// A set of 65,536 ports. They have nothing to do with the host's TCP and UDP ports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[repr(u16)]
#[non_exhaustive]
pub enum PortSpace {
    /// Datagrams, with the multicast groups of IP over InfiniBand.
    Ipoib = 0x0002,
    /// Connections.
    Tcp = 0x0106,
    /// Datagrams.
    Udp = 0x0111,
    /// Any service.
    Ib = 0x013f,
}

impl PortSpace {
    /// The port space with this value of `enum rdma_port_space`.
    pub fn from_code(code: u16) -> Option<Self> {
        [Self::Ipoib, Self::Tcp, Self::Udp, Self::Ib].into_iter().find(|&it| it as u16 == code)
    }
}

impl fmt::Display for PortSpace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Ipoib => "IPoIB",
            Self::Tcp => "TCP",
            Self::Udp => "UDP",
            Self::Ib => "IB",
        })
    }
}

/// The start of the private data of a REQ or SIDR_REQ. The destination port is in the service ID.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IpHeader {
    /// The client's address and port.
    pub source: SocketAddr,
    /// The address that the client asked for.
    pub destination: IpAddr,
}

impl IpHeader {
    /// The length of the header, for either IP version.
    pub const LEN: usize = 36;

    /// Splits private data into the header and the application's bytes.
    pub fn parse(private_data: &[u8]) -> Result<(Self, &[u8]), Error> {
        let (header, rest) = private_data
            .split_first_chunk::<{ Self::LEN }>()
            .ok_or(Error::IpHeaderLength(private_data.len()))?;
        if header[0] >> 4 != 0 {
            return Err(Error::IpHeaderVersion(header[0]));
        }
        let address = |at: usize| {
            let bits = u128::from_be_bytes(core::array::from_fn(|i| header[at + i]));
            match header[1] >> 4 {
                4 => Ok(IpAddr::V4(Ipv4Addr::from_bits(bits as u32))),
                6 => Ok(IpAddr::V6(Ipv6Addr::from_bits(bits))),
                version => Err(Error::IpVersion(version)),
            }
        };
        let source = SocketAddr::new(address(4)?, u16::from_be_bytes([header[2], header[3]]));
        Ok((Self { source, destination: address(20)? }, rest))
    }

    /// The header's bytes. If only one address is IPv4, it is sent as an IPv4-mapped IPv6 one.
    pub fn to_bytes(&self) -> [u8; Self::LEN] {
        let ipv4 = self.source.is_ipv4() && self.destination.is_ipv4();
        let octets = |address| match address {
            IpAddr::V4(address) if ipv4 => address.to_ipv6_compatible().octets(),
            IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
            IpAddr::V6(address) => address.octets(),
        };
        let mut bytes = [0; Self::LEN];
        bytes[1] = if ipv4 { 0x40 } else { 0x60 };
        bytes[2..4].copy_from_slice(&self.source.port().to_be_bytes());
        bytes[4..20].copy_from_slice(&octets(self.source.ip()));
        bytes[20..].copy_from_slice(&octets(self.destination));
        bytes
    }
}
