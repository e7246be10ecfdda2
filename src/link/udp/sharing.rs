//! Several devices on one address.
//!
//! Each binds the address with `SO_REUSEPORT`, which Linux allows among one user's sockets, and
//! takes a seat, which is the top byte of its QP numbers and CM IDs. Whichever device gets a packet
//! that is another's passes it on over a Unix socket. None is in charge, so any may die.

use std::collections::HashMap;
use std::io::{self, ErrorKind, Read};
use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;

use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use socket2::{Domain, SockAddr, Socket, Type};
use softib_wire::cm::{CommId, Mad, Message, ServiceId};
use softib_wire::{Datagram, Envelope, Packet, Qpn};

use super::Watched;
use crate::sys::fork::Private;
use crate::sys::{self, filter};

/// Where the top byte of the destination QP is in a packet.
const SEAT_AT: usize = 5;
/// Holds any packet with its IP and UDP headers.
const LONGEST: usize = Packet::MAX_LEN + 64;
/// How much one call takes from one socket.
const BATCH: usize = 64;

/// A device's place among those on its address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Seat(pub(crate) u8);

impl Seat {
    /// How many queue pairs any seat has numbers for.
    pub(crate) const QPS: u32 = (1 << 16) - 2;

    pub(crate) fn of(qpn: Qpn) -> Self {
        Self((qpn.get() >> 16) as u8)
    }

    pub(crate) fn qp_numbers(self) -> RangeInclusive<Qpn> {
        let first = u32::from(self.0) << 16;
        Qpn::truncate(first)..=Qpn::truncate(first | 0xffff)
    }
}

/// A name under which a device takes packets from the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Door {
    Seat(Seat),
    Service(ServiceId),
}

pub(super) struct Sharing {
    address: SocketAddr,
    pub(super) seat: Seat,
    send_buffer: usize,
    watched: Arc<Watched>,
    doors: HashMap<RawFd, (Door, Private<Socket>)>,
    /// Connections from the others.
    visitors: HashMap<RawFd, Private<Socket>>,
    /// Connections to the others.
    visits: HashMap<Seat, Private<Socket>>,
    /// Packets that their device had no room for.
    pub(super) dropped: u64,
}

impl Sharing {
    /// Takes the first free seat. Fails with `AddrInUse` if there is none.
    pub(super) fn join(
        address: SocketAddr,
        send_buffer: usize,
        watched: Arc<Watched>,
    ) -> io::Result<Self> {
        let (doors, visitors, visits) = Default::default();
        let seat = Seat(0);
        let mut this =
            Self { address, seat, send_buffer, watched, doors, visitors, visits, dropped: 0 };
        loop {
            match this.open(Door::Seat(this.seat)) {
                Err(error) if error.kind() == ErrorKind::AddrInUse && this.seat.0 < u8::MAX => {
                    this.seat.0 += 1;
                }
                outcome => return outcome.map(|()| this),
            }
        }
    }

    /// Has the kernel give each packet to the socket whose place in the order of binding is the
    /// packet's seat. That is its own device, until one leaves out of turn and the order changes.
    pub(super) fn steer(&self, socket: &Socket) {
        let program = [filter::load_byte(SEAT_AT as u32), filter::RETURN_LOADED];
        if self.seat != Seat(0)
            && let Err(error) = sys::set_filter(socket, libc::SO_ATTACH_REUSEPORT_CBPF, &program)
        {
            tracing::info!("the kernel does not steer packets ({error}); they will be passed on");
        }
    }

    pub(super) fn set_listening(&mut self, service: ServiceId, listening: bool) -> io::Result<()> {
        let door = Door::Service(service);
        if !listening {
            self.doors.retain(|_, (open, _)| *open != door);
        } else if !self.is_ours(door) {
            self.open(door)?;
        }
        Ok(())
    }

    /// Sends a datagram with a good ICRC on, and says yes, if it is for another device that exists.
    #[inline]
    pub(super) fn pass_on(&mut self, envelope: &Envelope, packet: &[u8], datagram: &[u8]) -> bool {
        let door = match packet[SEAT_AT..][..3] {
            [0, 0, 1] => addressee(packet).filter(|&door| !self.is_ours(door)),
            _ => Some(Seat(packet[SEAT_AT])).filter(|&seat| seat != self.seat).map(Door::Seat),
        };
        door.is_some_and(|door| self.send(door, &Datagram::new(*envelope, datagram)))
    }

    pub(super) fn has_visitors(&self) -> bool {
        !self.visitors.is_empty()
    }

    /// Serves one of its sockets, which is ready. Says whether there were datagrams to `deliver`.
    pub(super) fn serve(&mut self, fd: RawFd, mut deliver: impl FnMut(Datagram<'_>)) -> bool {
        if let Some((_, door)) = self.doors.get(&fd) {
            let callers = std::iter::from_fn(|| Private::open(|| Ok(door.accept()?.0)).ok());
            for visitor in callers.take(BATCH).filter(|caller| is_this_user(caller)) {
                if visitor.set_nonblocking(true).and_then(|()| self.watched.add(&visitor)).is_ok() {
                    self.visitors.insert(visitor.as_raw_fd(), visitor);
                }
            }
        }
        let (mut bytes, mut any) = ([0; LONGEST], false);
        for _ in 0..BATCH {
            let Some(visitor) = self.visitors.get(&fd) else { break };
            match (&**visitor).read(&mut bytes) {
                Ok(len @ 1..) => {
                    Datagram::parse(&bytes[..len]).into_iter().for_each(&mut deliver);
                    any = true;
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                _ => drop(self.visitors.remove(&fd)),
            }
        }
        any
    }

    fn send(&mut self, door: Door, datagram: &Datagram<'_>) -> bool {
        let mut bytes = [0; LONGEST];
        let Ok(len) = datagram.emit(&mut bytes) else { return false };
        let send = |socket: &Socket| socket.send_with_flags(&bytes[..len], libc::MSG_NOSIGNAL);
        let is_full = |error: &io::Error| error.kind() == ErrorKind::WouldBlock;

        let known = if let Door::Seat(seat) = door { self.visits.remove(&seat) } else { None };
        let mut visit = known.map(|socket| (send(&socket), socket));
        // Its device may have gone, and another may have taken the seat.
        if visit.as_ref().is_none_or(|(sent, _)| sent.as_ref().is_err_and(|e| !is_full(e))) {
            visit = match self.visit(door) {
                Ok(socket) => Some((send(&socket), socket)),
                Err(error) if is_full(&error) => None,
                Err(_) => return false,
            };
        }
        self.dropped += u64::from(!matches!(visit, Some((Ok(_), _))));
        if let (Door::Seat(seat), Some((_, socket))) = (door, visit) {
            self.visits.insert(seat, socket);
        }
        true
    }

    fn visit(&self, door: Door) -> io::Result<Private<Socket>> {
        let socket = new_socket()?;
        socket.connect(&self.name(door)?)?;
        socket.set_send_buffer_size(self.send_buffer)?;
        if is_this_user(&socket) { Ok(socket) } else { Err(ErrorKind::PermissionDenied.into()) }
    }

    fn open(&mut self, door: Door) -> io::Result<()> {
        let socket = new_socket()?;
        socket.bind(&self.name(door)?)?;
        socket.listen(libc::SOMAXCONN)?;
        self.watched.add(&socket)?;
        self.doors.insert(socket.as_raw_fd(), (door, socket));
        Ok(())
    }

    fn is_ours(&self, door: Door) -> bool {
        self.doors.values().any(|(open, _)| *open == door)
    }

    fn name(&self, door: Door) -> io::Result<SockAddr> {
        let root = format!("\0softib/{}/shared/{}", self.address.port(), self.address.ip());
        SockAddr::unix(match door {
            Door::Seat(Seat(seat)) => format!("{root}/seat-{seat}"),
            Door::Service(ServiceId(service)) => format!("{root}/service-{service:x}"),
        })
    }
}

/// Whom a packet to QP 1 is for: a request goes to its listener, and all else names an ID.
fn addressee(packet: &[u8]) -> Option<Door> {
    let CommId(id) = match Mad::parse(Packet::parse(packet).ok()?.payload).ok()?.message {
        Message::Req(req) => return Some(Door::Service(req.service)),
        Message::SidrReq(req) => return Some(Door::Service(req.service)),
        Message::SidrRep(rep) => rep.request_id,
        Message::Mra(mra) => mra.remote_id,
        Message::Rej(rej) => rej.remote_id,
        Message::Rep(rep) => rep.remote_id,
        Message::Rtu(rtu) => rtu.remote_id,
        Message::Dreq(dreq) => dreq.remote_id,
        Message::Drep(drep) => drep.remote_id,
    };
    Some(Door::Seat(Seat(id.to_be_bytes()[0])))
}

/// Anyone can bind or call an abstract name.
fn is_this_user(socket: &Socket) -> bool {
    let user = nix::unistd::geteuid().as_raw();
    getsockopt(socket, PeerCredentials).is_ok_and(|peer| peer.uid() == user)
}

fn new_socket() -> io::Result<Private<Socket>> {
    Private::open(|| Socket::new(Domain::UNIX, Type::SEQPACKET.nonblocking(), None))
}
