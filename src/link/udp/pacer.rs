//! Flow control for UC and UD between processes of one machine.
//!
//! They have no acknowledgements, and count on a lossless link. Here the sender looks at how full
//! the receiver's socket is, and pauses as it would for a switch's PFC.

use std::collections::HashMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use softib_transport::buffer_cost;

use crate::host;

/// A receiver whose socket stays full for this long is taken to have stopped, and loses packets
/// instead of holding up the sender's other traffic.
const PATIENCE: Duration = Duration::from_secs(1);
const DESTINATIONS_KEPT: usize = 4096;
const FULL_PACKET: u64 = buffer_cost(4096);

pub(super) struct Pacer {
    port: u16,
    /// The size of a receiver's buffer, which is taken to be that of this device's.
    buffer: u64,
    destinations: HashMap<IpAddr, Destination>,
}

struct Destination {
    /// What may be sent before looking again.
    credit: u64,
    full_since: Option<Instant>,
}

impl Pacer {
    pub(super) fn new(port: u16, buffer: usize) -> Self {
        Self { port, buffer: buffer as u64, destinations: HashMap::new() }
    }

    /// Whether a packet of this cost may go to `dst`. With `unflushed`, there are packets that no
    /// socket shows yet, so a look would mislead.
    pub(super) fn admit(&mut self, dst: IpAddr, cost: u64, unflushed: bool) -> bool {
        if self.destinations.len() > DESTINATIONS_KEPT {
            self.destinations.clear();
        }
        let first_contact = Destination { credit: 2 * FULL_PACKET, full_since: None };
        let destination = self.destinations.entry(dst).or_insert(first_contact);
        if destination.credit < cost && !unflushed {
            destination.renew(self.buffer, queued(dst, self.port));
        }
        destination.credit.checked_sub(cost).map(|left| destination.credit = left).is_some()
    }
}

impl Destination {
    fn renew(&mut self, buffer: u64, queued: u64) {
        if queued < buffer / 4 {
            // An eighth at a time leaves room for several senders that look at once.
            self.full_since = None;
        } else if self.full_since.get_or_insert_with(Instant::now).elapsed() < PATIENCE {
            return;
        }
        self.credit = (buffer / 8).max(FULL_PACKET);
    }
}

/// The fill of the fullest socket that receives for `dst`: 0 if it is on another machine.
fn queued(dst: IpAddr, port: u16) -> u64 {
    let sockets = host::udp_sockets_of_family(dst.is_ipv6(), port);
    sockets
        .iter()
        .filter(|socket| socket.addr == dst)
        .map(|socket| socket.queued)
        .max()
        .unwrap_or(0)
}
