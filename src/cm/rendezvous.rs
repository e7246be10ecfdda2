//! How the devices of one host find and watch each other, through abstract Unix sockets.
//!
//! A device holds a [`Name`] by listening on it. The kernel keeps names unique within a network
//! namespace, and frees them however their process ends. Whoever connects is told the holder's
//! address, and the connection then stays open until one side is gone.

use std::collections::HashMap;
use std::io::{self, ErrorKind, Read};
use std::net::IpAddr;
use std::os::fd::AsFd;
use std::sync::Arc;

use socket2::{Domain, SockAddr, Socket, Type};
use softib_wire::Gid;
use softib_wire::cm::PortSpace;

use super::host;
use super::poller::{Interest, Poller, Token};
use crate::link::Seat;
use crate::sys::fork::Private;

/// Something that at most one device of the host holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Name {
    /// Held for as long as that device exists.
    Device(Occupant),
    /// A block of ephemeral ports, by its first.
    Ports(u16),
    /// A port on some of the host's addresses.
    Port(PortSpace, u16, Scope),
}

/// A device of this host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Occupant {
    pub address: IpAddr,
    pub seat: Option<Seat>,
}

impl Occupant {
    fn to_bytes(self) -> Vec<u8> {
        Gid::from(self.address).0.into_iter().chain(self.seat.map(|Seat(seat)| seat)).collect()
    }

    fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let (&gid, seat) = bytes.split_first_chunk()?;
        Some(Self { address: Gid(gid).ip(), seat: seat.first().copied().map(Seat) })
    }
}

/// The addresses that a port is bound on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Scope {
    Address(IpAddr),
    Any(Family),
    /// `localhost`, where no other scope covers it. It is in nobody's way.
    Spare(Family),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Family {
    V4,
    V6,
}

impl Family {
    pub fn of(ip: IpAddr) -> Self {
        if ip.to_canonical().is_ipv4() { Self::V4 } else { Self::V6 }
    }
}

/// What a socket's readiness meant.
pub(super) enum News {
    /// The holder that was [asked](Rendezvous::ask); none if it left first.
    Answer(Option<Occupant>),
    /// The [watched](Rendezvous::watch) device is gone.
    Departure,
}

pub(super) struct Rendezvous {
    /// Devices on different UDP ports cannot talk, so each port has its own names.
    udp_port: u16,
    own: Occupant,
    poller: Arc<Poller>,
    sockets: HashMap<Token, (Private<Socket>, Role)>,
}

#[derive(Clone, Copy)]
enum Role {
    Holder,
    /// The holder's end of another's question or watch.
    Visitor,
    Question,
    Watch,
}

impl Rendezvous {
    pub fn new(own: Occupant, udp_port: u16, poller: Arc<Poller>) -> Self {
        Self { udp_port, own, poller, sockets: HashMap::new() }
    }

    /// Holds `name` until the token is released. Fails with `AddrInUse` if another holds it.
    pub fn hold(&mut self, name: Name) -> io::Result<Token> {
        let socket = new_socket()?;
        socket.bind(&self.socket_address(name)?)?;
        socket.listen(libc::SOMAXCONN)?;
        self.insert(socket, Role::Holder)
    }

    /// Asks the holder of `name`, if there is one, for its address.
    pub fn ask(&mut self, name: Name) -> io::Result<Option<Token>> {
        self.visit(name)?.map(|socket| self.insert(socket, Role::Question)).transpose()
    }

    /// Watches for the end of `device`, if there is such a softib device.
    pub fn watch(&mut self, device: Occupant) -> io::Result<Option<Token>> {
        let socket = self.visit(Name::Device(device))?;
        socket.map(|socket| self.insert(socket, Role::Watch)).transpose()
    }

    pub fn release(&mut self, token: Token) {
        if let Some((socket, _)) = self.sockets.remove(&token) {
            self.poller.remove(socket.as_fd());
        }
    }

    pub fn is_held(&self, name: Name) -> io::Result<bool> {
        Ok(self.visit(name)?.is_some())
    }

    /// Whether a port is held on any single address of `family`.
    pub fn is_held_on_an_address(&self, space: PortSpace, port: u16, family: Family) -> bool {
        host::has_unix_listener(&self.address_prefix(space, port, family))
    }

    /// Serves a socket that may be ready. A socket that yields news is released.
    pub fn serve(&mut self, token: Token) -> Option<News> {
        let (socket, role) = self.sockets.get(&token)?;
        let mut answer = [0; 32];
        let news = match role {
            Role::Holder => {
                self.greet_visitors(token);
                return None;
            }
            Role::Question => match (&**socket).read(&mut answer) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return None,
                read => Some(News::Answer(Occupant::from_bytes(&answer[..read.unwrap_or(0)]))),
            },
            Role::Watch | Role::Visitor if !Poller::has_hung_up(socket.as_fd()) => return None,
            Role::Watch => Some(News::Departure),
            Role::Visitor => None,
        };
        self.release(token);
        news
    }

    fn greet_visitors(&mut self, holder: Token) {
        while let Some((listener, _)) = self.sockets.get(&holder)
            && let Ok(visitor) = Private::open(|| Ok(listener.accept()?.0))
        {
            // A failure means that the visitor has left, or will see us leave.
            let flags = libc::MSG_NOSIGNAL | libc::MSG_DONTWAIT;
            if visitor.send_with_flags(&self.own.to_bytes(), flags).is_ok() {
                let _ = self.insert(visitor, Role::Visitor);
            }
        }
    }

    fn visit(&self, name: Name) -> io::Result<Option<Private<Socket>>> {
        let socket = new_socket()?;
        match socket.connect(&self.socket_address(name)?) {
            Ok(()) => Ok(Some(socket)),
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => Ok(None),
            Err(error) => Err(error),
        }
    }

    fn insert(&mut self, socket: Private<Socket>, role: Role) -> io::Result<Token> {
        let interest = match role {
            Role::Holder | Role::Question => Interest::Input,
            Role::Visitor | Role::Watch => Interest::HangUp,
        };
        let token = self.poller.add(socket.as_fd(), interest)?;
        self.sockets.insert(token, (socket, role));
        Ok(token)
    }

    fn socket_address(&self, name: Name) -> io::Result<SockAddr> {
        let root = self.root();
        let text = match name {
            Name::Device(Occupant { address, seat: None }) => format!("{root}/device/{address}"),
            Name::Device(Occupant { address, seat: Some(Seat(seat)) }) => {
                format!("{root}/device/{address}/seat-{seat}")
            }
            Name::Ports(first) => format!("{root}/ports/{first}"),
            Name::Port(space, port, Scope::Any(family)) => {
                format!("{root}/{space}/{port}/{family:?}/any")
            }
            Name::Port(space, port, Scope::Spare(family)) => {
                format!("{root}/{space}/{port}/{family:?}/spare")
            }
            Name::Port(space, port, Scope::Address(ip)) => {
                format!("{}{}", self.address_prefix(space, port, Family::of(ip)), ip.to_canonical())
            }
        };
        SockAddr::unix(format!("\0{text}"))
    }

    fn address_prefix(&self, space: PortSpace, port: u16, family: Family) -> String {
        format!("{}/{space}/{port}/{family:?}/at/", self.root())
    }

    fn root(&self) -> String {
        format!("softib/{}", self.udp_port)
    }
}

fn new_socket() -> io::Result<Private<Socket>> {
    Private::open(|| Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None))
}
