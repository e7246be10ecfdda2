//! Peers on this host: finding the device that has a port, and noticing when its process dies.

use std::collections::{HashMap, VecDeque};
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use softib_transport::QpType;
use softib_transport::cm::{Offer, Target};
use softib_wire::cm::{IpHeader, PortSpace, Req, ServiceId, SidrReq, TransportType};

use super::binding::is_localhost;
use super::poller::Token;
use super::rendezvous::{Family, Name, News, Scope};
use super::table::{Key, Phase, Queued, Table};
use super::{Error, Event, host};

/// How long a stopped process may take to say where it is: as long as it may take over a REQ.
const SEARCH_TIME: Duration = Duration::from_secs(60);

/// A process's last packets may still be in our socket when we learn of its end.
const LAST_WORDS: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(super) struct Neighbours {
    searches: HashMap<Token, Search>,
    watches: HashMap<IpAddr, Token>,
    /// Watches that have ended, oldest first, and when to tell their connections.
    departures: VecDeque<(Instant, Token)>,
}

/// A question to the holder of a port, and the requests that wait for its answer.
struct Search {
    space: PortSpace,
    destination: SocketAddr,
    deadline: Instant,
    waiting: Vec<(Key, Offer)>,
}

impl Table {
    /// Sends a REQ or SIDR_REQ, now or as soon as it is known which device it must go to.
    pub fn connect(&mut self, key: Key, offer: &Offer) -> Result<(), Error> {
        let entry = self.entry(key);
        let (Phase::Resolved { on_this_host }, Some(source), Some(destination)) =
            (entry.phase, entry.address(), entry.peer)
        else {
            return Err(entry.phase.refuses("connect"));
        };
        if destination.ip().to_canonical().is_multicast() {
            return Err(Error::WrongState { call: "connect", state: "names a multicast group" });
        }
        let room =
            if entry.qp_type == QpType::Ud { SidrReq::PRIVATE_LEN } else { Req::PRIVATE_LEN };
        let (len, max) = (offer.private_data.len(), room - IpHeader::LEN);
        if len > max {
            return Err(softib_transport::cm::Error::PrivateData { len, max }.into());
        }
        let space = entry.space;
        self.local.cm(|cm, _| cm.check_depths(offer))?;

        let header = IpHeader { source, destination: destination.ip() }.to_bytes();
        let offer = Offer { private_data: [&header, &offer.private_data[..]].concat(), ..*offer };
        if !on_this_host {
            return self.send_request(key, destination.ip(), None, &offer);
        }
        match self.search(space, destination)? {
            Some(search) => {
                search.waiting.push((key, offer));
                self.entry(key).phase = Phase::Locating;
                Ok(())
            }
            None => self.send_request(key, self.last_resort(destination), None, &offer),
        }
    }

    /// Asks whoever has the port, unless that question is under way; `None` if nobody has it.
    fn search(
        &mut self,
        space: PortSpace,
        destination: SocketAddr,
    ) -> Result<Option<&mut Search>, Error> {
        let mut searches = self.neighbours.searches.iter();
        let under_way = searches.find(|(_, it)| (it.space, it.destination) == (space, destination));
        if let Some((&question, _)) = under_way {
            return Ok(self.neighbours.searches.get_mut(&question));
        }
        let ip = destination.ip().to_canonical();
        let spare = is_localhost(ip).then_some(Scope::Spare(Family::of(ip)));
        for scope in [Scope::Address(ip), Scope::Any(Family::of(ip))].into_iter().chain(spare) {
            if let Some(question) =
                self.rendezvous.ask(Name::Port(space, destination.port(), scope))?
            {
                let deadline = Instant::now() + SEARCH_TIME * self.local.timeout_scale;
                let search = Search { space, destination, deadline, waiting: Vec::new() };
                self.local.poller.wake();
                return Ok(Some(self.neighbours.searches.entry(question).or_insert(search)));
            }
        }
        Ok(None)
    }

    /// Where a request goes when no softib device has its port: to a RoCE stack at that very
    /// address, or else to ourselves. Either answers, on the wire, that nothing listens.
    fn last_resort(&self, destination: SocketAddr) -> IpAddr {
        let (ip, device) = (destination.ip().to_canonical(), self.local.address);
        if can_talk(device, ip) && host::has_udp_socket(ip, self.local.udp_port) {
            ip
        } else {
            device
        }
    }

    fn send_request(
        &mut self,
        key: Key,
        device: IpAddr,
        watch: Option<Token>,
        offer: &Offer,
    ) -> Result<(), Error> {
        let entry = self.entry(key);
        let port = entry.peer.map_or(0, |peer| peer.port());
        let mut target = Target::new(device.into(), ServiceId::new(entry.space, port));
        target.traffic_class = entry.options.traffic_class;
        target.ack_timeout = entry.options.ack_timeout.unwrap_or(target.ack_timeout);
        entry.watch = watch;
        let qp_type = entry.qp_type;
        let id = self.local.cm(|cm, now| match qp_type {
            QpType::Uc => {
                cm.connect(now, &Target { transport: TransportType::UC, ..target }, offer)
            }
            QpType::Ud => cm.look_up(now, &target, &offer.private_data),
            _ => cm.connect(now, &target, offer),
        })?;
        self.begin_exchange(key, id, false);
        Ok(())
    }

    /// Watches the device at `address`, if it is another softib device of this host.
    pub fn watch(&mut self, address: IpAddr) -> Option<Token> {
        if let Some(&watch) = self.neighbours.watches.get(&address) {
            // The address may have passed to a new process before we noticed the old one's end.
            self.serve(watch);
        }
        if address != self.local.address && !self.neighbours.watches.contains_key(&address) {
            match self.rendezvous.watch(address) {
                Ok(watch) => self.neighbours.watches.extend(watch.map(|watch| (address, watch))),
                Err(error) => tracing::warn!(%address, %error, "a peer's death will go unnoticed"),
            }
        }
        self.neighbours.watches.get(&address).copied()
    }

    /// Attends to a socket of the rendezvous.
    pub fn serve(&mut self, token: Token) {
        match self.rendezvous.serve(token) {
            None => {}
            Some(News::Answer(device)) => {
                if let Some(search) = self.neighbours.searches.remove(&token) {
                    self.finish_search(search, |table, key, destination, offer| {
                        table.send_to_holder(key, destination, device, offer)
                    });
                }
            }
            Some(News::Departure) => {
                self.neighbours.watches.retain(|_, &mut watch| watch != token);
                self.neighbours.departures.push_back((Instant::now() + LAST_WORDS, token));
            }
        }
    }

    fn send_to_holder(
        &mut self,
        key: Key,
        destination: SocketAddr,
        holder: Option<IpAddr>,
        offer: &Offer,
    ) -> Result<(), Error> {
        let device = self.local.address;
        match holder {
            // Any local program can answer, and must not be able to send us off the host.
            Some(peer) if !can_talk(device, peer) || !host::owns(peer)? => {
                Err(Error::OutOfReach { device, peer })
            }
            Some(peer) if peer == device => self.send_request(key, peer, None, offer),
            holder => match holder.and_then(|peer| Some((peer, self.watch(peer)?))) {
                Some((peer, watch)) => self.send_request(key, peer, Some(watch), offer),
                None => self.send_request(key, self.last_resort(destination), None, offer),
            },
        }
    }

    fn finish_search(
        &mut self,
        search: Search,
        proceed: impl Fn(&mut Self, Key, SocketAddr, &Offer) -> Result<(), Error>,
    ) {
        for (key, offer) in search.waiting {
            if self.entries.contains_key(&key)
                && let Err(error) = proceed(self, key, search.destination, &offer)
            {
                let entry = self.entry(key);
                entry.phase = Phase::Failed;
                entry.push(Queued::Other(Event::Unreachable(error)));
            }
        }
    }

    /// Does what is due by `now`, and says when there will be more.
    pub fn expire(&mut self, now: Instant) -> Option<Instant> {
        let overdue = self.neighbours.searches.extract_if(|_, search| search.deadline <= now);
        for (question, search) in overdue.collect::<Vec<_>>() {
            self.rendezvous.release(question);
            self.finish_search(search, |_, _, _, _| Err(Error::TimedOut));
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
        let Neighbours { searches, departures, .. } = &self.neighbours;
        let deadlines = searches.values().map(|search| search.deadline);
        deadlines.chain(departures.front().map(|&(due, _)| due)).min()
    }
}

/// A device on loopback sends nowhere else, and no device has two IP versions.
fn can_talk(a: IpAddr, b: IpAddr) -> bool {
    (a.is_ipv4(), a.is_loopback()) == (b.is_ipv4(), b.is_loopback())
}
