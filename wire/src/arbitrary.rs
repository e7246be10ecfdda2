//! [`Arbitrary`] values, for fuzzers. Each can be emitted, and is then parsed as itself.

use ::arbitrary::{Arbitrary, Error, Result, Unstructured};

use crate::cm::{Mad, Message};
use crate::header::BTH_LEN;
use crate::{
    Aeth, AtomicEth, Deth, Envelope, Ethernet, Gid, Header, Immediate, Ip, Ipv4, Ipv6, Key, Msn,
    Mtu, Opcode, Operation, PKey, Packet, Psn, QKey, Qpn, Reth, Srqn, Syndrome, Vlan,
};

macro_rules! arbitrary {
    ($($name:ty: |$u:ident| $value:expr;)+) => {$(
        impl<'a> Arbitrary<'a> for $name {
            fn arbitrary($u: &mut Unstructured<'a>) -> Result<Self> {
                Ok($value)
            }
        }
    )+};
}

arbitrary! {
    Psn: |u| Self::truncate(u.arbitrary()?);
    Msn: |u| Self::truncate(u.arbitrary()?);
    Qpn: |u| Self::truncate(u.arbitrary()?);
    Srqn: |u| Self::truncate(u.arbitrary()?);
    Key: |u| Self(u.arbitrary()?);
    PKey: |u| Self(u.arbitrary()?);
    QKey: |u| Self(u.arbitrary()?);
    Gid: |u| Self(u.arbitrary()?);
    Immediate: |u| Self(u.arbitrary()?);
    Mtu: |u| *u.choose(&Self::ALL)?;
    Opcode: |u| one_of(u, Self::new)?;
    Syndrome: |u| match u.arbitrary()? {
        // There are few NAKs, and they matter as much as the rest.
        code @ 0..0x40 => Self::from_byte(code),
        code => Self::from_byte(0x60 + code % 5),
    }.ok_or(Error::IncorrectFormat)?;
    Aeth: |u| Self { syndrome: u.arbitrary()?, msn: u.arbitrary()? };
    Deth: |u| Self { qkey: u.arbitrary()?, src_qp: u.arbitrary()? };
    Reth: |u| Self { addr: u.arbitrary()?, rkey: u.arbitrary()?, len: u.arbitrary()? };
    AtomicEth: |u| {
        let (addr, rkey, swap_add, compare) = u.arbitrary()?;
        Self { addr, rkey, swap_add, compare }
    };
    Header: |u| header(u)?;
    Operation: |u| header(u)?.operation;
    Packet<'a>: |u| {
        let header = header(u)?;
        let most = if header.operation.carries_payload() { Mtu::Mtu4096.bytes() } else { 0 };
        let len = u.int_in_range(0..=most as usize)?.min(u.len());
        Self::new(header, u.bytes(len)?)
    };

    Vlan: |u| Self {
        priority: u.int_in_range(0..=7)?,
        drop_eligible: u.arbitrary()?,
        id: u.int_in_range(0..=0xfff)?,
    };
    Ethernet: |u| Self { src: u.arbitrary()?, dst: u.arbitrary()?, vlan: u.arbitrary()? };
    Ipv4: |u| {
        let (src, dst, id, dont_fragment) = u.arbitrary()?;
        Self { src, dst, id, dont_fragment }
    };
    Ipv6: |u| Self {
        src: u.arbitrary()?,
        dst: u.arbitrary()?,
        flow_label: u.int_in_range(0..=0xf_ffff)?,
    };
    Ip: |u| if u.arbitrary()? { Self::V6(u.arbitrary()?) } else { Self::V4(u.arbitrary()?) };
    Envelope: |u| {
        let (ip, traffic_class, hop_limit, src_port, dst_port) = u.arbitrary()?;
        Self { ip, traffic_class, hop_limit, src_port, dst_port }
    };

    Mad: |u| mad(u)?;
    Message: |u| mad(u)?.message;
}

/// Headers and MADs are parsed from bytes with their few constrained fields put right, so that no
/// second description of their layouts has to be kept true.
fn header(u: &mut Unstructured<'_>) -> Result<Header> {
    const LONGEST: usize = BTH_LEN + 32;

    let opcode: Opcode = u.arbitrary()?;
    let mut bytes = [0; LONGEST];
    u.fill_buffer(&mut bytes)?;
    bytes[0] = opcode.get();
    bytes[1] &= 0xc0;
    if opcode.is_response() {
        bytes[BTH_LEN] = Syndrome::arbitrary(u)?.to_byte();
    }
    Header::parse(&bytes).map(|(header, _)| header).map_err(|_| Error::IncorrectFormat)
}

fn mad(u: &mut Unstructured<'_>) -> Result<Mad> {
    let attribute = u.int_in_range(0x10..=0x18)?;
    let mut bytes = [0; Mad::LEN];
    u.fill_buffer(&mut bytes[8..])?;
    bytes[..4].copy_from_slice(&[1, 7, 2, 3]);
    bytes[16..18].copy_from_slice(&[0, attribute]);
    match attribute {
        // The path MTU of a REQ, and the lengths of what a REJ and a SIDR_REP add.
        0x10 => bytes[74] = ((bytes[74] >> 4) % 5 + 1) << 4 | bytes[74] & 0xf,
        0x12 => bytes[33] %= 2 * 73,
        0x18 => bytes[29] %= 73,
        _ => {}
    }
    Mad::parse(&bytes).map_err(|_| Error::IncorrectFormat)
}

/// One of the values that `new` makes of a byte, each as likely as the others.
fn one_of<T>(u: &mut Unstructured<'_>, new: fn(u8) -> Option<T>) -> Result<T> {
    let all = || (0..=u8::MAX).filter_map(new);
    all().nth(u.choose_index(all().count())?).ok_or(Error::IncorrectFormat)
}
