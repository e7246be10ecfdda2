//! Peers on this host: finding the device that has a port, and noticing when its process dies.

use std::collections::{HashMap, VecDeque};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::{Duration, Instant};

use softib_wire::Qpn;
use softib_wire::cm::PortSpace;

use super::binding::is_localhost;
use super::connect::Recipient;
use super::poller::Token;
use super::rendezvous::{Family, Name, News, Occupant, Scope};
use super::table::{Key, Phase, Table};
use super::{Error, host};
use crate::link::Seat;

/// How long a stopped process may take to say where it is: as long as it may take over a REQ.
const SEARCH_TIME: Duration = Duration::from_secs(60);

/// A process's last packets may still be in our socket when we learn of its end.
const LAST_WORDS: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(super) struct Neighbours {
    searches: HashMap<Token, Search>,
    watches: HashMap<Occupant, Token>,
    /// Watches that have ended, oldest first, and when to tell their connections.
    departures: VecDeque<(Instant, Token)>,
}

/// A question to the holder of a port, and the IDs that wait for its answer.
struct Search {
    destination: (PortSpace, SocketAddr),
    /// The address that the holder has the port on.
    address: IpAddr,
    deadline: Instant,
    waiting: Vec<Key>,
}

impl Table {
    /// Has an ID's request sent once the port's holder has said where it is; false if none has it.
    pub fn search(&mut self, key: Key, space: PortSpace, to: SocketAddr) -> Result<bool, Error> {
        let mut searches = self.neighbours.searches.values_mut();
        if let Some(under_way) = searches.find(|search| search.destination == (space, to)) {
            under_way.waiting.push(key);
            return Ok(true);
        }
        for (address, scope) in places(to.ip()) {
            if let Some(question) = self.rendezvous.ask(Name::Port(space, to.port(), scope))? {
                let deadline = Instant::now() + SEARCH_TIME * self.local.timeout_scale;
                let search =
                    Search { destination: (space, to), address, deadline, waiting: vec![key] };
                self.neighbours.searches.insert(question, search);
                self.local.poller.wake();
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Where a request goes when no softib device has its port: to a RoCE stack at that very
    /// address, or else to ourselves. Either answers, on the wire, that nothing listens.
    pub fn last_resort(&self, address: IpAddr) -> Recipient {
        let (ip, own) = (address.to_canonical(), self.local.address);
        let there = can_talk(own, ip) && host::has_udp_socket(ip, self.local.udp_port);
        Recipient { device: if there { ip } else { own }, address, watch: None }
    }

    /// Watches the device that has the queue pair, if it is another softib device of this host.
    pub fn watch_owner(&mut self, address: IpAddr, qpn: Qpn) -> Option<Token> {
        [None, Some(Seat::of(qpn))]
            .into_iter()
            .find_map(|seat| self.watch(Occupant { address, seat }))
    }

    fn watch(&mut self, device: Occupant) -> Option<Token> {
        if let Some(&watch) = self.neighbours.watches.get(&device) {
            // The address may have passed to a new process before we noticed the old one's end.
            self.serve(watch);
        }
        if !self.is_own(device) && !self.neighbours.watches.contains_key(&device) {
            match self.rendezvous.watch(device) {
                Ok(watch) => self.neighbours.watches.extend(watch.map(|watch| (device, watch))),
                Err(error) => tracing::warn!(?device, %error, "a peer's death will go unnoticed"),
            }
        }
        self.neighbours.watches.get(&device).copied()
    }

    fn is_own(&self, Occupant { address, seat }: Occupant) -> bool {
        (address, seat) == (self.local.address, self.local.seat)
    }

    /// Attends to a socket of the rendezvous.
    pub fn serve(&mut self, token: Token) {
        match self.rendezvous.serve(token) {
            None => {}
            Some(News::Answer(holder)) => {
                let Some(search) = self.neighbours.searches.remove(&token) else { return };
                for key in search.waiting {
                    self.proceed(key, |table| {
                        let recipient = table.recipient(holder, search.address)?;
                        table.send_request(key, recipient)
                    });
                }
            }
            Some(News::Departure) => {
                self.neighbours.watches.retain(|_, &mut watch| watch != token);
                self.neighbours.departures.push_back((Instant::now() + LAST_WORDS, token));
            }
        }
    }

    fn recipient(&mut self, holder: Option<Occupant>, address: IpAddr) -> Result<Recipient, Error> {
        let (own, Some(holder @ Occupant { address: device, .. })) = (self.local.address, holder)
        else {
            return Ok(self.last_resort(address));
        };
        // Any local program can answer, and must not be able to send us off the host.
        if !can_talk(own, device) || !self.local.owns(device)? {
            return Err(Error::OutOfReach { device: own, peer: device });
        }
        let watch = self.watch(holder);
        let alive = watch.is_some() || self.is_own(holder);
        Ok(if alive { Recipient { device, address, watch } } else { self.last_resort(address) })
    }

    /// Does what is due by `now`, and says when there will be more.
    pub fn expire(&mut self, now: Instant) -> Option<Instant> {
        let overdue = self.neighbours.searches.extract_if(|_, search| search.deadline <= now);
        for (question, search) in overdue.collect::<Vec<_>>() {
            self.rendezvous.release(question);
            search.waiting.into_iter().for_each(|key| self.proceed(key, |_| Err(Error::TimedOut)));
        }
        while let Some(&(due, watch)) = self.neighbours.departures.front()
            && due <= now
        {
            self.neighbours.departures.pop_front();
            self.local.catch_up();
            for entry in self.entries.values().filter(|entry| entry.watch == Some(watch)) {
                if let Phase::Exchanging { id, .. } = entry.phase {
                    self.local.cm(|cm, now| cm.handle_peer_exit(now, id));
                }
            }
        }
        let next_attempt = self.resume(now);
        let Neighbours { searches, departures, .. } = &self.neighbours;
        let deadlines = searches.values().map(|search| search.deadline);
        deadlines.chain(departures.front().map(|&(due, _)| due)).chain(next_attempt).min()
    }
}

/// Where a listener for `address` may have its port, best first, and what to ask it for.
///
/// Programs take the resolver's first answer for `localhost`, whichever version their server
/// chose. So each of its two addresses falls back on the other.
fn places(address: IpAddr) -> Vec<(IpAddr, Scope)> {
    let ip = address.to_canonical();
    let of = |address: IpAddr| {
        let (ip, family) = (address.to_canonical(), Family::of(address));
        [Scope::Address(ip), Scope::Any(family), Scope::Spare(family)].map(|it| (address, it))
    };
    let twin = if ip.is_ipv4() { Ipv6Addr::LOCALHOST.into() } else { Ipv4Addr::LOCALHOST.into() };
    if is_localhost(ip) { [of(address), of(twin)].concat() } else { of(address)[..2].to_vec() }
}

/// A device on loopback sends nowhere else, and no device has two IP versions.
fn can_talk(a: IpAddr, b: IpAddr) -> bool {
    (a.is_ipv4(), a.is_loopback()) == (b.is_ipv4(), b.is_loopback())
}
