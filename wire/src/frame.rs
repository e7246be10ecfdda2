//! Ethernet, VLAN, IP and UDP around a transport packet.

use core::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use smoltcp::wire::{
    ETHERNET_HEADER_LEN, EthernetAddress, EthernetFrame, EthernetProtocol, IPV4_HEADER_LEN,
    IPV6_HEADER_LEN, IpProtocol, Ipv4Packet, Ipv6Packet, UDP_HEADER_LEN, UdpPacket,
};

use crate::{EmitError, FrameError, Part, icrc};

const ETHERTYPE_VLAN: u16 = 0x8100;
const VLAN_LEN: usize = 4;

/// An Ethernet frame that carries RoCEv2.
///
/// ```
/// use softib_wire::{Datagram, Envelope, Ethernet, Frame, Packet, icrc};
/// use softib_wire::{Aeth, Header, Msn, Operation, Psn, Qpn, Service};
///
/// let ack = Operation::Acknowledge(Aeth::ack(Msn::truncate(1)));
/// let packet = Packet::new(Header::new(Service::Rc, ack, Qpn::truncate(17), Psn::default()), &[]);
/// let envelope = Envelope::between("192.0.2.1:49152".parse()?, "192.0.2.2:4791".parse()?).unwrap();
///
/// let mut payload = vec![0; packet.wire_len() + icrc::LEN];
/// packet.emit(&mut payload)?;
/// icrc::seal(&envelope, &mut payload);
/// let ethernet = Ethernet { src: [2, 0, 0, 0, 0, 1], dst: [2, 0, 0, 0, 0, 2], vlan: None };
/// let frame = Frame { ethernet, datagram: Datagram::new(envelope, &payload) };
/// let mut bytes = vec![0; frame.wire_len()];
/// frame.emit(&mut bytes)?;
///
/// assert_eq!(Packet::parse(Frame::parse(&bytes)?.datagram.verify()?)?, packet);
/// # Ok::<(), Box<dyn core::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Frame<'a> {
    /// The link-layer header.
    pub ethernet: Ethernet,
    /// The IP packet.
    pub datagram: Datagram<'a>,
}

/// An Ethernet header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ethernet {
    /// The sender's MAC address.
    pub src: [u8; 6],
    /// The receiver's MAC address.
    pub dst: [u8; 6],
    /// The 802.1Q tag, if there is one.
    pub vlan: Option<Vlan>,
}

/// An 802.1Q tag.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Vlan {
    /// The priority code point, from 0 to 7.
    pub priority: u8,
    /// The frame may be dropped first under congestion.
    pub drop_eligible: bool,
    /// The 12-bit identifier.
    pub id: u16,
}

/// An IP packet that carries RoCEv2. Neither its port nor any checksum is checked by parsing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Datagram<'a> {
    /// The IP and UDP headers.
    pub envelope: Envelope,
    /// The UDP checksum, which RoCEv2 senders usually leave zero.
    pub udp_checksum: u16,
    /// The UDP payload: a [`Packet`](crate::Packet), then its ICRC.
    pub payload: &'a [u8],
}

/// The IP and UDP headers of a packet, less their lengths and checksums.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Envelope {
    /// What differs between IPv4 and IPv6.
    pub ip: Ip,
    /// The DSCP in the upper six bits, and ECN in the lower two.
    pub traffic_class: u8,
    /// The hop limit, or TTL.
    pub hop_limit: u8,
    /// The UDP source port.
    pub src_port: u16,
    /// The UDP destination port.
    pub dst_port: u16,
}

/// The fields that are particular to an IP version.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ip {
    /// IPv4.
    V4(Ipv4),
    /// IPv6.
    V6(Ipv6),
}

/// The fields that are particular to IPv4.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ipv4 {
    /// The sender's address.
    pub src: Ipv4Addr,
    /// The receiver's address.
    pub dst: Ipv4Addr,
    /// The identification field, which the ICRC covers.
    pub id: u16,
    /// The DF flag, which RoCEv2 requires.
    pub dont_fragment: bool,
}

/// The fields that are particular to IPv6.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ipv6 {
    /// The sender's address.
    pub src: Ipv6Addr,
    /// The receiver's address.
    pub dst: Ipv6Addr,
    /// The 20-bit flow label.
    pub flow_label: u32,
}

impl<'a> Frame<'a> {
    /// Reads a frame. Whatever follows the IP packet, such as padding or an FCS, is ignored.
    pub fn parse(bytes: &'a [u8]) -> Result<Self, FrameError> {
        let frame = EthernetFrame::new_checked(bytes);
        let frame = frame.map_err(|_| FrameError::Truncated(Part::Ethernet))?;
        let mut ethernet =
            Ethernet { src: frame.src_addr().0, dst: frame.dst_addr().0, vlan: None };
        let (mut ethertype, mut rest) = (frame.ethertype(), frame.payload());
        if u16::from(ethertype) == ETHERTYPE_VLAN {
            let (&[t0, t1, e0, e1], inner) =
                rest.split_first_chunk().ok_or(FrameError::Truncated(Part::Vlan))?;
            ethernet.vlan = Some(Vlan::from_bits(u16::from_be_bytes([t0, t1])));
            (ethertype, rest) = (u16::from_be_bytes([e0, e1]).into(), inner);
        }
        if !matches!(ethertype, EthernetProtocol::Ipv4 | EthernetProtocol::Ipv6) {
            return Err(FrameError::NotIp(ethertype.into()));
        }
        let datagram = Datagram::parse(rest)?;
        if datagram.envelope.ethertype() != ethertype {
            return Err(FrameError::IpVersion(rest[0] >> 4));
        }
        Ok(Self { ethernet, datagram })
    }

    /// The length that [`emit`](Self::emit) writes.
    pub fn wire_len(&self) -> usize {
        self.ethernet.wire_len() + self.datagram.wire_len()
    }

    /// Writes the frame at the start of `buffer`, and returns its length.
    pub fn emit(&self, buffer: &mut [u8]) -> Result<usize, EmitError> {
        let len = self.wire_len();
        let buffer = buffer.get_mut(..len).ok_or(EmitError::BufferTooShort(len))?;
        let (link, rest) = buffer.split_at_mut(self.ethernet.wire_len());
        self.datagram.emit(rest)?;

        let ethertype = self.datagram.envelope.ethertype();
        let mut frame = EthernetFrame::new_unchecked(link);
        frame.set_src_addr(EthernetAddress(self.ethernet.src));
        frame.set_dst_addr(EthernetAddress(self.ethernet.dst));
        frame.set_ethertype(ethertype);
        if let Some(vlan) = self.ethernet.vlan {
            frame.set_ethertype(ETHERTYPE_VLAN.into());
            let (tag, inner) = frame.payload_mut().split_at_mut(2);
            tag.copy_from_slice(&vlan.to_bits().to_be_bytes());
            inner.copy_from_slice(&u16::from(ethertype).to_be_bytes());
        }
        Ok(len)
    }
}

impl Ethernet {
    fn wire_len(&self) -> usize {
        ETHERNET_HEADER_LEN + self.vlan.map_or(0, |_| VLAN_LEN)
    }
}

impl Vlan {
    fn from_bits(bits: u16) -> Self {
        Self { priority: (bits >> 13) as u8, drop_eligible: bits & 0x1000 != 0, id: bits & 0xfff }
    }

    fn to_bits(self) -> u16 {
        (u16::from(self.priority) << 13) + (u16::from(self.drop_eligible) << 12) + (self.id & 0xfff)
    }
}

impl<'a> Datagram<'a> {
    /// A datagram without a UDP checksum.
    pub const fn new(envelope: Envelope, payload: &'a [u8]) -> Self {
        Self { envelope, udp_checksum: 0, payload }
    }

    /// Reads an IP packet. Whatever follows it is ignored.
    pub fn parse(bytes: &'a [u8]) -> Result<Self, FrameError> {
        match Self::parse_partial(bytes)? {
            (datagram, 0) => Ok(datagram),
            _ => Err(FrameError::Truncated(Part::UdpPayload)),
        }
    }

    /// Reads an IP packet that a capture may have cut short, and says how many bytes are missing.
    pub fn parse_partial(bytes: &'a [u8]) -> Result<(Self, usize), FrameError> {
        let (mut envelope, ip_payload_len) = Envelope::parse_ip(bytes)?;
        let (udp, rest) = bytes[envelope.ip_header_len()..]
            .split_at_checked(UDP_HEADER_LEN)
            .ok_or(FrameError::Truncated(Part::Udp))?;
        let udp = UdpPacket::new_unchecked(udp);
        if udp.len() != ip_payload_len {
            return Err(FrameError::UdpLength { udp: udp.len(), ip: ip_payload_len });
        }
        (envelope.src_port, envelope.dst_port) = (udp.src_port(), udp.dst_port());
        let len = usize::from(ip_payload_len) - UDP_HEADER_LEN;
        let payload = rest.get(..len).unwrap_or(rest);
        Ok((Self { envelope, udp_checksum: udp.checksum(), payload }, len - payload.len()))
    }

    /// Checks all 32 bits of the ICRC, and returns the transport packet's bytes.
    pub fn verify(&self) -> Result<&'a [u8], icrc::Error> {
        icrc::verify(&self.envelope, self.payload)
    }

    /// The length that [`emit`](Self::emit) writes.
    pub fn wire_len(&self) -> usize {
        self.envelope.wire_len() + self.payload.len()
    }

    /// Writes the IP packet at the start of `buffer`, and returns its length.
    pub fn emit(&self, buffer: &mut [u8]) -> Result<usize, EmitError> {
        let len = self.wire_len();
        if len > u16::MAX.into() {
            return Err(EmitError::Payload(self.payload.len()));
        }
        let buffer = buffer.get_mut(..len).ok_or(EmitError::BufferTooShort(len))?;
        let (headers, payload) = buffer.split_at_mut(self.envelope.wire_len());
        self.envelope.emit(self.payload.len(), self.udp_checksum, headers);
        self.envelope.fill_ip_checksum(headers);
        payload.copy_from_slice(self.payload);
        Ok(len)
    }
}

impl Envelope {
    pub(crate) const MAX_LEN: usize = IPV6_HEADER_LEN + UDP_HEADER_LEN;

    /// The headers that Linux gives an unconnected socket's datagram when it may not fragment it:
    /// DF, ID 0 and a hop limit of 64. `None` if the addresses are of different families.
    #[inline]
    pub fn between(src: SocketAddr, dst: SocketAddr) -> Option<Self> {
        let ip = match (src.ip(), dst.ip()) {
            (IpAddr::V4(src), IpAddr::V4(dst)) => {
                Ip::V4(Ipv4 { src, dst, id: 0, dont_fragment: true })
            }
            (IpAddr::V6(src), IpAddr::V6(dst)) => Ip::V6(Ipv6 { src, dst, flow_label: 0 }),
            _ => return None,
        };
        let (src_port, dst_port) = (src.port(), dst.port());
        Some(Self { ip, traffic_class: 0, hop_limit: 64, src_port, dst_port })
    }

    /// The same headers with another IPv4 ID. IPv6 has none, and is unchanged.
    #[inline]
    #[must_use]
    pub fn with_id(mut self, id: u16) -> Self {
        if let Ip::V4(ip) = &mut self.ip {
            ip.id = id;
        }
        self
    }

    /// The sender's address.
    #[inline]
    pub fn src(&self) -> IpAddr {
        match self.ip {
            Ip::V4(ip) => ip.src.into(),
            Ip::V6(ip) => ip.src.into(),
        }
    }

    /// The receiver's address.
    #[inline]
    pub fn dst(&self) -> IpAddr {
        match self.ip {
            Ip::V4(ip) => ip.dst.into(),
            Ip::V6(ip) => ip.dst.into(),
        }
    }

    /// The length of the IP and UDP headers.
    #[inline]
    pub fn wire_len(&self) -> usize {
        self.ip_header_len() + UDP_HEADER_LEN
    }

    /// The 40 bytes before the data in a UD receive: the IPv6 header, or 20 zeros and the IPv4
    /// header, of a datagram with `udp_payload_len` bytes.
    pub fn grh(&self, udp_payload_len: usize) -> [u8; 40] {
        let mut bytes = [0; Self::MAX_LEN];
        let headers = &mut bytes[Self::MAX_LEN - self.wire_len()..];
        self.emit(udp_payload_len, 0, headers);
        self.fill_ip_checksum(headers);
        core::array::from_fn(|i| bytes[i])
    }

    /// Reads an IP header: an envelope without its ports, and the length of the IP payload.
    fn parse_ip(bytes: &[u8]) -> Result<(Self, u16), FrameError> {
        let header = |len| bytes.get(..len).ok_or(FrameError::Truncated(Part::Ip));
        let (ip, traffic_class, hop_limit, protocol, stated_len, header_len);
        match header(1)?[0] >> 4 {
            4 => {
                let v4 = Ipv4Packet::new_unchecked(header(IPV4_HEADER_LEN)?);
                if usize::from(v4.header_len()) != IPV4_HEADER_LEN {
                    return Err(FrameError::IpHeaderLength(v4.header_len()));
                }
                if v4.more_frags() || v4.frag_offset() != 0 {
                    return Err(FrameError::Fragment);
                }
                let (src, dst) = (v4.src_addr(), v4.dst_addr());
                ip = Ip::V4(Ipv4 { src, dst, id: v4.ident(), dont_fragment: v4.dont_frag() });
                (traffic_class, hop_limit) = ((v4.dscp() << 2) + v4.ecn(), v4.hop_limit());
                protocol = v4.next_header();
                (stated_len, header_len) = (v4.total_len(), v4.header_len().into());
            }
            6 => {
                let v6 = Ipv6Packet::new_unchecked(header(IPV6_HEADER_LEN)?);
                let (src, dst) = (v6.src_addr(), v6.dst_addr());
                ip = Ip::V6(Ipv6 { src, dst, flow_label: v6.flow_label() });
                (traffic_class, hop_limit) = (v6.traffic_class(), v6.hop_limit());
                protocol = v6.next_header();
                (stated_len, header_len) = (v6.payload_len(), 0);
            }
            version => return Err(FrameError::IpVersion(version)),
        }
        if protocol != IpProtocol::Udp {
            return Err(FrameError::NotUdp(protocol.into()));
        }
        let payload_len = stated_len.saturating_sub(header_len);
        if usize::from(payload_len) < UDP_HEADER_LEN {
            return Err(FrameError::IpLength(stated_len));
        }
        Ok((Self { ip, traffic_class, hop_limit, src_port: 0, dst_port: 0 }, payload_len))
    }

    /// Fills `headers`, of exactly [`wire_len`](Self::wire_len) bytes. The IPv4 checksum is left
    /// all ones, as the ICRC counts it.
    #[inline]
    pub(crate) fn emit(&self, udp_payload_len: usize, udp_checksum: u16, headers: &mut [u8]) {
        let udp_len = UDP_HEADER_LEN + udp_payload_len;
        headers.fill(0);
        let (ip_header, udp_header) = headers.split_at_mut(self.ip_header_len());
        match self.ip {
            Ip::V4(ip) => {
                let mut v4 = Ipv4Packet::new_unchecked(ip_header);
                v4.set_version(4);
                v4.set_header_len(IPV4_HEADER_LEN as u8);
                v4.set_dscp(self.traffic_class >> 2);
                v4.set_ecn(self.traffic_class);
                v4.set_total_len((IPV4_HEADER_LEN + udp_len) as u16);
                v4.set_ident(ip.id);
                v4.set_dont_frag(ip.dont_fragment);
                v4.set_hop_limit(self.hop_limit);
                v4.set_next_header(IpProtocol::Udp);
                v4.set_checksum(u16::MAX);
                v4.set_src_addr(ip.src);
                v4.set_dst_addr(ip.dst);
            }
            Ip::V6(ip) => {
                let mut v6 = Ipv6Packet::new_unchecked(ip_header);
                v6.set_version(6);
                v6.set_traffic_class(self.traffic_class);
                v6.set_flow_label(ip.flow_label);
                v6.set_payload_len(udp_len as u16);
                v6.set_next_header(IpProtocol::Udp);
                v6.set_hop_limit(self.hop_limit);
                v6.set_src_addr(ip.src);
                v6.set_dst_addr(ip.dst);
            }
        }
        let mut udp = UdpPacket::new_unchecked(udp_header);
        udp.set_src_port(self.src_port);
        udp.set_dst_port(self.dst_port);
        udp.set_len(udp_len as u16);
        udp.set_checksum(udp_checksum);
    }

    fn fill_ip_checksum(&self, headers: &mut [u8]) {
        if let Ip::V4(_) = self.ip {
            Ipv4Packet::new_unchecked(headers).fill_checksum();
        }
    }

    #[inline]
    fn ip_header_len(&self) -> usize {
        match self.ip {
            Ip::V4(_) => IPV4_HEADER_LEN,
            Ip::V6(_) => IPV6_HEADER_LEN,
        }
    }

    fn ethertype(&self) -> EthernetProtocol {
        match self.ip {
            Ip::V4(_) => EthernetProtocol::Ipv4,
            Ip::V6(_) => EthernetProtocol::Ipv6,
        }
    }
}
