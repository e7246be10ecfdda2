//! Where outgoing packets go.

use std::net::IpAddr;

use softib_wire::Header;

use crate::QpTag;

/// What the network layer needs to know about an outgoing packet.
/// [`AddressVector::route`](crate::AddressVector::route) makes one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Route {
    /// The peer, or a multicast group.
    pub dst: IpAddr,
    /// The DSCP in the upper six bits, and ECN in the lower two.
    pub traffic_class: u8,
    /// The hop limit, never 0.
    pub hop_limit: u8,
    /// Tells flows apart, for links that can spread them over paths.
    pub flow_label: u32,
}

/// A link's buffer for outgoing packets. The adapter builds each packet in place, and the link
/// adds the ICRC, because only it knows the IP header.
pub trait Sink {
    /// Whether another packet, of any length, fits.
    fn has_room(&self) -> bool;

    /// Space for the next packet. Nothing is sent until [`commit`](Self::commit).
    fn reserve(&mut self, len: usize) -> &mut [u8];

    /// Sends the `len` bytes that were last reserved.
    fn commit(&mut self, route: &Route, len: usize);

    /// Whether an unacknowledged packet of this [cost](crate::buffer_cost) may go to `dst` now.
    /// Nothing else slows UC and UD down, so a link that can see its peer's buffer says no while
    /// that is full, and is asked again shortly.
    fn admit(&mut self, dst: IpAddr, cost: u64) -> bool {
        let _ = (dst, cost);
        true
    }

    /// The packets that follow are from this queue pair, which most headers do not say.
    #[doc(hidden)]
    fn set_sender(&mut self, qp: QpTag) {
        let _ = qp;
    }
}

/// Sends a packet whose `len` bytes of payload come from `fill`, unless that fails.
pub(crate) fn emit<E>(
    sink: &mut dyn Sink,
    route: &Route,
    header: &Header,
    len: usize,
    fill: impl FnOnce(&mut [u8]) -> Result<(), E>,
) -> Result<(), E> {
    let packet_len = header.packet_len(len);
    let payload = header.emit(len, sink.reserve(packet_len));
    fill(payload.expect("the transport builds only packets that exist"))?;
    sink.commit(route, packet_len);
    tracing::trace!(target: "softib::packets", "to {}: {header}, {len} bytes", route.dst);
    Ok(())
}
