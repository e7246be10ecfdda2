//! The link: RoCEv2 on an unprivileged UDP socket.

mod bounces;
pub(crate) mod capture;
pub(crate) mod faults;
mod outbox;
mod pacer;
mod socket;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::Arc;

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use socket2::Socket;
use softib_transport::Sink;
use softib_wire::{Envelope, Mtu, icrc};

use self::bounces::Bounces;
use self::capture::Capture;
use self::outbox::Outbox;
use self::pacer::Pacer;
use crate::error::IoContext;
use crate::host::Interface;
use crate::sys::fork::Private;
use crate::sys::messages::{RECEIVE_BATCH, Receiver};
use crate::{Config, Error, Result, sys};

/// What a device's link turned out to be.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LinkInfo {
    /// The interface, with the device's address.
    pub interface: Interface,
    /// The UDP port.
    pub port: u16,
    /// The active MTU.
    pub mtu: Mtu,
    /// The kernel took the request to segment batches of packets.
    pub gso: bool,
    /// The kernel took the request to deliver batches of packets.
    pub gro: bool,
    /// The size of the socket's receive buffer.
    pub receive_buffer: usize,
}

/// The descriptors that show when a link has work, to be waited on without the device's lock.
pub(crate) struct Descriptors {
    socket: Private<Socket>,
    /// Holds the sockets of the multicast groups.
    groups: Epoll,
}

impl Descriptors {
    pub(crate) fn socket(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }

    pub(crate) fn groups(&self) -> BorrowedFd<'_> {
        self.groups.0.as_fd()
    }
}

/// How much one call of [`Link::receive`] found.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Received {
    Nothing,
    All,
    /// More may be waiting.
    Some,
}

pub(crate) struct Link {
    pub(crate) info: LinkInfo,
    pub(crate) descriptors: Arc<Descriptors>,
    groups: HashMap<RawFd, (IpAddr, Private<Socket>)>,
    receiver: Receiver,
    outbox: Outbox,
}

impl Link {
    pub(crate) fn open(config: &Config) -> Result<Self> {
        let (socket, interface) = socket::claim(config)?;
        let too_narrow =
            || Error::LinkTooNarrow { interface: interface.name.clone(), mtu: interface.mtu };
        let granted = |option, value| {
            config.gso && sys::set_option(&socket, libc::SOL_UDP, option, value).is_ok()
        };
        let info = LinkInfo {
            port: config.port,
            mtu: Mtu::fitting(interface.mtu).ok_or_else(too_narrow)?.min(config.profile.max_mtu),
            gso: granted(libc::UDP_SEGMENT, 0),
            gro: granted(libc::UDP_GRO, 1),
            receive_buffer: socket.recv_buffer_size().cannot("set up the UDP socket")?,
            interface,
        };
        let groups =
            Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).cannot("make an epoll descriptor")?;
        let local = (info.interface.addr, info.port).into();
        let pacer = Pacer::new(info.port, info.receive_buffer);
        let mut outbox = Outbox::new(local, info.interface.index, info.gso, pacer);
        outbox.capture = Capture::start(config, local)?;
        Ok(Self {
            descriptors: Arc::new(Descriptors { socket, groups }),
            groups: HashMap::new(),
            receiver: Receiver::new(),
            outbox,
            info,
        })
    }

    /// Hands each datagram of one batch to `deliver`, with the outcome of its ICRC check.
    pub(crate) fn receive(
        &mut self,
        mut deliver: impl FnMut(&Envelope, Result<&[u8], icrc::Error>),
    ) -> Received {
        let (local, port) = (self.info.interface.addr, self.info.port);
        let Descriptors { socket, groups } = &*self.descriptors;
        let Outbox { capture, bounces, .. } = &mut self.outbox;
        let mut deliver = |envelope: &Envelope, datagram: &[u8], checked: Result<&[u8], _>| {
            if let Some(capture) = capture {
                capture.received(envelope, datagram);
            }
            deliver(envelope, checked);
        };
        let mut received =
            receive_from(&mut self.receiver, socket, (local, port).into(), bounces, &mut deliver);
        if !self.groups.is_empty() {
            let mut events = [EpollEvent::empty(); RECEIVE_BATCH];
            let ready = groups.wait(&mut events, EpollTimeout::ZERO).unwrap_or(0);
            for (group, socket) in
                events[..ready].iter().filter_map(|e| self.groups.get(&(e.data() as RawFd)))
            {
                let dst = (*group, port).into();
                received = received.max(receive_from(
                    &mut self.receiver,
                    socket,
                    dst,
                    bounces,
                    &mut deliver,
                ));
            }
        }
        if let Some(capture) = &mut self.outbox.capture {
            capture.flush();
        }
        received
    }

    /// Where outgoing packets wait for [`flush`](Self::flush).
    pub(crate) fn sink(&mut self) -> &mut dyn Sink {
        &mut self.outbox
    }

    pub(crate) fn flush(&mut self) {
        self.outbox.flush(&self.descriptors.socket);
    }

    /// Whether the last flush left packets waiting for the socket to take more.
    pub(crate) fn is_blocked(&self) -> bool {
        !self.outbox.is_empty()
    }

    /// How many packets the kernel has refused to send.
    pub(crate) fn unsent(&self) -> u64 {
        self.outbox.unsent
    }

    /// Takes the errors that the socket has queued.
    pub(crate) fn collect_bounces(&mut self) {
        self.outbox.bounces.collect(&self.descriptors.socket);
    }

    /// Why packets did not reach `peer`, if the network has said so since it was last heard from.
    pub(crate) fn bounce(&self, peer: IpAddr) -> Option<io::Error> {
        self.outbox.bounces.latest(peer)
    }

    /// Starts to receive a multicast group, unless it does already.
    pub(crate) fn join(&mut self, group: IpAddr) -> Result<()> {
        if self.groups.values().any(|(joined, _)| *joined == group) {
            return Ok(());
        }
        let LinkInfo { interface, port, receive_buffer, .. } = &self.info;
        let action = "join the multicast group";
        let socket = socket::join(group, *port, interface.index, *receive_buffer).cannot(action)?;
        let readable = EpollEvent::new(EpollFlags::EPOLLIN, socket.as_raw_fd() as u64);
        self.descriptors.groups.add(&*socket, readable).cannot(action)?;
        self.groups.insert(socket.as_raw_fd(), (group, socket));
        Ok(())
    }

    pub(crate) fn leave(&mut self, group: IpAddr) {
        self.groups.retain(|_, (joined, _)| *joined != group);
    }
}

fn receive_from(
    receiver: &mut Receiver,
    socket: &Socket,
    dst: SocketAddr,
    bounces: &mut Bounces,
    deliver: &mut impl FnMut(&Envelope, &[u8], Result<&[u8], icrc::Error>),
) -> Received {
    let (messages, more) = match receiver.receive(socket) {
        Ok(messages) => messages,
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Received::Nothing,
        // An ICMP error came first, and packets may be waiting behind it.
        Err(_) if bounces.collect(socket) => return Received::Some,
        Err(_) => return Received::Nothing,
    };
    for message in messages {
        bounces.forget(message.peer.ip());
        let Some(mut envelope) = Envelope::between(message.peer, dst) else { continue };
        (envelope.traffic_class, envelope.hop_limit) = (message.traffic_class, message.hop_limit);
        if message.bytes.is_empty() {
            deliver(&envelope, message.bytes, icrc::verify(&envelope, message.bytes));
        }
        for (place, datagram) in message.bytes.chunks(message.segment_len.max(1)).enumerate() {
            // From another softib, the ID is the place in the batch. Any other is solved for.
            let mut envelope = envelope.with_id(place as u16);
            let checked = icrc::verify_recovering_id(&mut envelope, datagram);
            deliver(&envelope, datagram, checked);
        }
    }
    if more { Received::Some } else { Received::All }
}
