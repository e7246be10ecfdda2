//! What the network says about packets that it could not deliver.
//!
//! With `IP_RECVERR`, an ICMP error goes into the socket's error queue, and also fails the next
//! send or receive, whichever peer that is for. The queue raises `POLLERR` until it is empty.

use std::collections::VecDeque;
use std::io;
use std::net::IpAddr;
use std::os::fd::AsRawFd;

use nix::sys::socket::ControlMessageOwned::{Ipv4RecvErr, Ipv6RecvErr};
use nix::sys::socket::{MsgFlags, SockaddrStorage, recvmsg};
use socket2::Socket;

const PEERS_KEPT: usize = 64;
/// How much of the queue one call takes, so that a flood of errors holds nothing else up.
const BATCH: usize = 256;

/// The latest `errno` for each of the peers that had one last.
#[derive(Default)]
pub(super) struct Bounces(VecDeque<(IpAddr, i32)>);

impl Bounces {
    /// Empties the socket's error queue, and says whether it held an ICMP error.
    pub(super) fn collect(&mut self, socket: &Socket) -> bool {
        let mut control = nix::cmsg_space!([u64; 32]);
        let flags = MsgFlags::MSG_ERRQUEUE | MsgFlags::MSG_DONTWAIT;
        let mut found = false;
        for _ in 0..BATCH {
            let fd = socket.as_raw_fd();
            let Ok(entry) = recvmsg::<SockaddrStorage>(fd, &mut [], Some(&mut control), flags)
            else {
                break;
            };
            let peer = entry.address.and_then(|address| {
                let v4 = address.as_sockaddr_in().map(|v4| IpAddr::from(v4.ip()));
                v4.or_else(|| Some(address.as_sockaddr_in6()?.ip().into()))
            });
            for message in entry.cmsgs().into_iter().flatten() {
                if let (Ipv4RecvErr(error, _) | Ipv6RecvErr(error, _), Some(peer)) = (message, peer)
                {
                    found |= error.ee_origin != libc::SO_EE_ORIGIN_LOCAL;
                    self.note(peer, error.ee_errno as i32);
                }
            }
        }
        found
    }

    pub(super) fn note(&mut self, peer: IpAddr, errno: i32) {
        self.forget(peer);
        if self.0.len() == PEERS_KEPT {
            self.0.pop_front();
        }
        self.0.push_back((peer, errno));
    }

    /// The peer has been heard from, so it is there after all.
    #[inline]
    pub(super) fn forget(&mut self, peer: IpAddr) {
        if !self.0.is_empty() {
            self.0.retain(|(known, _)| *known != peer);
        }
    }

    pub(super) fn latest(&self, peer: IpAddr) -> Option<io::Error> {
        let found = self.0.iter().find(|(known, _)| *known == peer);
        found.map(|(_, errno)| io::Error::from_raw_os_error(*errno))
    }
}
