//! The instructions of classic BPF that socket filters here need. Jumps skip that many.

use libc::{
    BPF_A, BPF_ABS, BPF_ALU, BPF_AND, BPF_B, BPF_H, BPF_JEQ, BPF_JMP, BPF_JSET, BPF_LD, BPF_MOD,
    BPF_RET, BPF_W, sock_filter,
};

/// Offsets that load what the kernel knows about a frame.
pub(crate) const HAS_VLAN_TAG: u32 = (libc::SKF_AD_OFF + libc::SKF_AD_VLAN_TAG_PRESENT) as u32;
pub(crate) const VLAN_TAG: u32 = (libc::SKF_AD_OFF + libc::SKF_AD_VLAN_TAG) as u32;
pub(crate) const RANDOM: u32 = (libc::SKF_AD_OFF + libc::SKF_AD_RANDOM) as u32;

pub(crate) const ACCEPT: sock_filter = plain(BPF_RET, u32::MAX);
pub(crate) const REJECT: sock_filter = plain(BPF_RET, 0);
pub(crate) const RETURN_LOADED: sock_filter = plain(BPF_RET | BPF_A, 0);

pub(crate) const fn load_byte(offset: u32) -> sock_filter {
    plain(BPF_LD | BPF_B | BPF_ABS, offset)
}

pub(crate) const fn load_half(offset: u32) -> sock_filter {
    plain(BPF_LD | BPF_H | BPF_ABS, offset)
}

pub(crate) const fn load_word(offset: u32) -> sock_filter {
    plain(BPF_LD | BPF_W | BPF_ABS, offset)
}

pub(crate) const fn and(mask: u32) -> sock_filter {
    plain(BPF_ALU | BPF_AND, mask)
}

pub(crate) const fn modulo(divisor: u32) -> sock_filter {
    plain(BPF_ALU | BPF_MOD, divisor)
}

pub(crate) const fn if_equal(value: u32, then: u8, otherwise: u8) -> sock_filter {
    sock_filter { jt: then, jf: otherwise, ..plain(BPF_JMP | BPF_JEQ, value) }
}

pub(crate) const fn if_any(bits: u32, then: u8, otherwise: u8) -> sock_filter {
    sock_filter { jt: then, jf: otherwise, ..plain(BPF_JMP | BPF_JSET, bits) }
}

const fn plain(code: u32, k: u32) -> sock_filter {
    sock_filter { code: code as u16, jt: 0, jf: 0, k }
}
