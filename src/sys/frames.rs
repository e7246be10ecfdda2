//! Packet sockets and TAP devices.

use std::os::fd::{AsRawFd, RawFd};
use std::{io, mem};

use socket2::Socket;

use super::messages::call;
use super::{check, interface_request, set_option_to};

/// The most frames in one call.
pub(crate) const BATCH: usize = 32;
/// Each frame comes and goes behind a `virtio_net_hdr`, which says if it is a batch of datagrams.
pub(crate) const PREFIX: usize = 10;

/// Binds a packet socket to an interface, and has that take frames for `mac` and for all groups.
///
/// A NIC drops the frames of a VLAN that its host is not in, unless it is told to take everything.
pub(crate) fn attach(
    socket: &Socket,
    interface: u32,
    mac: [u8; 6],
    in_vlan: bool,
) -> io::Result<()> {
    const PACKET_MR_UNICAST: u16 = 3;
    let [a, b, c, d, e, f] = mac;
    let others = if in_vlan { libc::PACKET_MR_PROMISC } else { libc::PACKET_MR_ALLMULTI };
    for (mr_type, mr_alen) in [(PACKET_MR_UNICAST, 6), (others as u16, 0)] {
        let (mr_ifindex, mr_address) = (interface as _, [a, b, c, d, e, f, 0, 0]);
        let membership = libc::packet_mreq { mr_ifindex, mr_type, mr_alen, mr_address };
        set_option_to(socket, libc::SOL_PACKET, libc::PACKET_ADD_MEMBERSHIP, &membership)?;
    }
    let address = libc::sockaddr_ll {
        sll_family: libc::AF_PACKET as _,
        sll_protocol: (libc::ETH_P_ALL as u16).to_be(),
        sll_ifindex: interface as _,
        sll_hatype: 0,
        sll_pkttype: 0,
        sll_halen: 0,
        sll_addr: [0; 8],
    };
    let len = size_of_val(&address) as libc::socklen_t;
    // SAFETY: the pointer and the length describe `address`, which the kernel only reads.
    check(unsafe { libc::bind(socket.as_raw_fd(), (&raw const address).cast(), len) }).map(drop)
}

/// Turns a descriptor of `/dev/net/tun` into the TAP `name`, with a `virtio_net_hdr` on each frame.
pub(crate) fn attach_tap(fd: RawFd, name: &str) -> io::Result<()> {
    let mut request = interface_request(name);
    request.ifr_ifru.ifru_flags = (libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR) as _;
    // A TAP remembers the header length and the offloads of its last user.
    let (header_len, no_offloads): (libc::c_int, libc::c_ulong) = (PREFIX as _, 0);
    // SAFETY: each request gets the argument that it takes, and the name is terminated.
    unsafe {
        check(libc::ioctl(fd, libc::TUNSETIFF as _, &raw mut request))?;
        check(libc::ioctl(fd, libc::TUNSETVNETHDRSZ as _, &raw const header_len))?;
        check(libc::ioctl(fd, libc::TUNSETOFFLOAD as _, no_offloads)).map(drop)
    }
}

/// Sends as many of the first [`BATCH`] frames as the kernel takes. An error is that of the first.
pub(crate) fn send<'a>(
    socket: &Socket,
    frames: impl Iterator<Item = &'a [u8]>,
) -> io::Result<usize> {
    let buffers = frames.map(|frame| (frame.as_ptr().cast_mut(), frame.len()));
    // SAFETY: the frames are borrowed for `'a`, and this call only reads them.
    unsafe { transfer(libc::SYS_sendmmsg, socket, buffers, &mut [0; BATCH]) }
}

/// Takes the frames that are waiting, one in each buffer, and gives their lengths.
pub(crate) fn receive<'a>(
    socket: &Socket,
    buffers: impl Iterator<Item = &'a mut [u8]>,
    lengths: &mut [usize; BATCH],
) -> io::Result<usize> {
    let buffers = buffers.map(|buffer| (buffer.as_mut_ptr(), buffer.len()));
    // SAFETY: the buffers are borrowed mutably for `'a`.
    unsafe { transfer(libc::SYS_recvmmsg, socket, buffers, lengths) }
}

/// # Safety
///
/// The system call `number` may use each of the buffers until this returns.
unsafe fn transfer(
    number: libc::c_long,
    socket: &Socket,
    buffers: impl Iterator<Item = (*mut u8, usize)>,
    lengths: &mut [usize; BATCH],
) -> io::Result<usize> {
    // SAFETY: these are C structs of integers and pointers, for which zero is a valid value.
    let (mut headers, mut vectors): ([libc::mmsghdr; BATCH], [libc::iovec; BATCH]) =
        unsafe { mem::zeroed() };
    let mut count = 0;
    for ((header, vector), (start, len)) in headers.iter_mut().zip(&mut vectors).zip(buffers) {
        *vector = libc::iovec { iov_base: start.cast(), iov_len: len };
        (header.msg_hdr.msg_iov, header.msg_hdr.msg_iovlen) = (vector, 1);
        count += 1;
    }
    // SAFETY: the first `count` headers point at their vectors, and those at the caller's buffers.
    let done = unsafe { call(number, socket, headers.as_mut_ptr(), count)? };
    *lengths = headers.map(|header| header.msg_len as usize);
    Ok(done)
}
