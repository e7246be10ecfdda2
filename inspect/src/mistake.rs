//! What a sender probably did wrong, when its ICRC is bad.

use std::fmt;

use softib_wire::{Datagram, Envelope, Ip, icrc};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mistake {
    Zero,
    ByteOrder,
    NotInverted,
    PadLeftOut,
    NoLeadingOnes,
    NotMasked,
    HeadersLeftOut,
    DontFragment,
    IpId {
        used: u16,
        sent: u16,
    },
    /// No mistake explains it, so none of the packet can be trusted.
    Corruption,
}

impl Mistake {
    /// Tries the usual mistakes on a UDP payload whose ICRC is `found` instead of `expected`.
    pub fn diagnose(datagram: &Datagram<'_>, found: u32, expected: u32) -> Self {
        if found == 0 {
            Self::Zero
        } else if found == expected.swap_bytes() {
            Self::ByteOrder
        } else if found == !expected {
            Self::NotInverted
        } else {
            Self::in_coverage(datagram, found)
                .or_else(|| Self::in_ipv4_header(datagram))
                .unwrap_or(Self::Corruption)
        }
    }

    /// Mistakes in which bytes go into the CRC.
    fn in_coverage(datagram: &Datagram<'_>, found: u32) -> Option<Self> {
        const ONES: &[u8] = &[0xff; 8];
        let envelope = &datagram.envelope;
        let packet = &datagram.payload[..datagram.payload.len() - icrc::LEN];
        let (bth, rest) = packet.split_first_chunk::<12>()?;
        let mut masked_bth = *bth;
        masked_bth[4] = 0xff;
        let (plain, masked) = headers(datagram);
        let (plain, masked) =
            (&plain[48 - envelope.wire_len()..], &masked[48 - envelope.wire_len()..]);
        let gives = |parts: &[&[u8]]| {
            let mut crc = crc32fast::Hasher::new();
            parts.iter().for_each(|part| crc.update(part));
            crc.finalize() == found
        };

        let pad = usize::from(bth[1] >> 4 & 3).min(rest.len());
        if pad != 0
            && (gives(&[ONES, masked, &masked_bth, &rest[..rest.len() - pad]])
                || icrc::compute(envelope, &packet[..packet.len() - pad]) == found)
        {
            Some(Self::PadLeftOut)
        } else if gives(&[masked, &masked_bth, rest]) {
            Some(Self::NoLeadingOnes)
        } else if gives(&[ONES, plain, packet]) || gives(&[ONES, masked, packet]) {
            Some(Self::NotMasked)
        } else if gives(&[packet]) || gives(&[ONES, &masked_bth, rest]) {
            Some(Self::HeadersLeftOut)
        } else {
            None
        }
    }

    fn in_ipv4_header(datagram: &Datagram<'_>) -> Option<Self> {
        let Ip::V4(sent) = datagram.envelope.ip else { return None };
        let flipped = softib_wire::Ipv4 { dont_fragment: !sent.dont_fragment, ..sent };
        let mut envelope = datagram.envelope;
        if icrc::verify(&Envelope { ip: Ip::V4(flipped), ..envelope }, datagram.payload).is_ok() {
            return Some(Self::DontFragment);
        }
        icrc::verify_recovering_id(&mut envelope, datagram.payload).ok()?;
        let Ip::V4(used) = envelope.ip else { return None };
        Some(Self::IpId { used: used.id, sent: sent.id })
    }

    /// A few words that are the same for all mistakes of a kind.
    pub fn name(self) -> &'static str {
        match self {
            Self::Zero => "zero",
            Self::ByteOrder => "byte order",
            Self::NotInverted => "not inverted",
            Self::PadLeftOut => "pad left out",
            Self::NoLeadingOnes => "leading ones left out",
            Self::NotMasked => "fields not masked",
            Self::HeadersLeftOut => "headers left out",
            Self::DontFragment => "wrong DF flag",
            Self::IpId { .. } => "wrong IP ID",
            Self::Corruption => "corrupt",
        }
    }
}

/// The IP and UDP headers, at the end of 48 bytes: as sent, and as the ICRC should count them.
fn headers(datagram: &Datagram<'_>) -> ([u8; 48], [u8; 48]) {
    let Datagram { envelope, udp_checksum, payload } = datagram;
    let udp = [envelope.src_port, envelope.dst_port, 8 + payload.len() as u16, *udp_checksum];
    let mut plain = [0; 48];
    plain[..40].copy_from_slice(&envelope.grh(payload.len()));
    plain[40..].copy_from_slice(udp.map(u16::to_be_bytes).as_flattened());
    let mut masked = plain;
    let variant: &[usize] = match envelope.ip {
        Ip::V4(_) => &[21, 28, 30, 31, 46, 47],
        Ip::V6(_) => {
            masked[0] |= 0x0f;
            &[1, 2, 3, 7, 46, 47]
        }
    };
    variant.iter().for_each(|&at| masked[at] = 0xff);
    (plain, masked)
}

impl fmt::Display for Mistake {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Zero => "It was never filled in, or the capture was taken before a NIC did so.",
            Self::ByteOrder => {
                "The byte order is wrong: the ICRC goes least significant byte first."
            }
            Self::NotInverted => "The CRC's final inversion was left out.",
            Self::PadLeftOut => "The pad was left out: the ICRC covers the pad bytes too.",
            Self::NoLeadingOnes => "The eight 0xff bytes before the IP header were left out.",
            Self::NotMasked => {
                "Fields were not masked: the TOS or traffic class, flow label, TTL, checksums and \
                 BTH byte 4 count as all ones."
            }
            Self::HeadersLeftOut => "The IP and UDP headers were left out.",
            Self::DontFragment => {
                "It was computed with the other value of the IP header's DF flag."
            }
            Self::IpId { used, sent } => {
                return write!(
                    f,
                    "It was computed with the wrong IP ID, {used:#06x} for {sent:#06x}: a kernel, \
                     segmentation offload or a middlebox set the ID afterwards."
                );
            }
            Self::Corruption => {
                "No common mistake explains it: the packet was corrupted, or NAT rewrote it."
            }
        })
    }
}
