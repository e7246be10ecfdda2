//! Where a queue pair meets [congestion control](crate::congestion).

use std::convert::Infallible;

use softib_wire::{Header, Operation, Psn, Service};

use super::Qp;
use super::context::{Common, Context};
use crate::congestion::{ECN_CAPABLE, Half};
use crate::resources::Resources;
use crate::{Config, Dcqcn, Discard, Instant, QpType, Rate, Route, Sink};

/// Ethernet's preamble, header, FCS and gap, the UDP header and the ICRC.
const FRAMING: usize = 38 + 8 + 4;

/// UD takes no part: one rate would hold for all its destinations, and anyone could cut it.
fn settings(qp_type: QpType, config: &Config) -> Option<&Dcqcn> {
    config.dcqcn.as_ref().filter(|_| qp_type != QpType::Ud)
}

/// The ECN bits that such a queue pair sends.
pub(super) fn ecn_bits(qp_type: QpType, config: &Config) -> u8 {
    settings(qp_type, config).map_or(0, |_| ECN_CAPABLE)
}

impl Qp {
    /// Sends the CNP that it owes, in the form that ConnectX gives it.
    pub(crate) fn send_cnp(&mut self, now: Instant, shared: &mut Resources, sink: &mut dyn Sink) {
        let Some(Dcqcn { cnp_dscp, .. }) = shared.config.dcqcn else { return };
        if !self.common.congestion.as_mut().is_some_and(|congestion| congestion.take_cnp()) {
            return;
        }
        let attributes = &self.common.attributes;
        let cnp = Operation::Cnp([0; 16]);
        let header = Header::new(Service::Cnp, cnp, attributes.dest_qp, Psn::default());
        let header = Header { becn: true, migrated: false, ..header };
        let route = Route { traffic_class: cnp_dscp << 2 | self.common.ecn, ..self.common.route };
        sink.set_sender(self.tag());
        self.run(now, shared, |qp| {
            let Ok(()) = qp.cx.emit(sink, Some(&route), &header, 0, |_, _| Ok::<_, Infallible>(()));
            qp.cx.count(|counters| counters.cnps_sent += 1);
        });
    }

    pub(crate) fn rate_limit(&self, now: Instant, config: &Config) -> Option<Rate> {
        self.common.congestion.as_ref()?.rate_limit(now, config.dcqcn.as_ref()?)
    }
}

impl Common {
    /// Whether this half has to wait before it sends more data.
    #[inline]
    pub(super) fn is_paced(&self, half: Half) -> bool {
        self.congestion.as_ref().is_some_and(|congestion| congestion.holds(half))
    }
}

impl Context<'_> {
    /// A packet has come with Congestion Experienced.
    #[cold]
    pub(super) fn handle_mark(&mut self, header: &Header) {
        self.count(|counters| counters.ecn_marked_packets += 1);
        // Their sender could not send fewer of these.
        if matches!(header.operation, Operation::Acknowledge(_) | Operation::Cnp(_)) {
            return;
        }
        if let Some(settings) = settings(self.qp.spec.qp_type, &self.shared.config)
            && self.qp.congestion.get_or_insert_default().handle_mark(self.now, settings)
        {
            self.shared.cnps_due.push_back(self.qp.number);
        }
    }

    #[cold]
    pub(super) fn handle_cnp(&mut self) {
        let Some(settings) = &self.shared.config.dcqcn else { return self.discard(Discard::Cnp) };
        self.qp.congestion.get_or_insert_default().handle_cnp(self.now, settings);
        self.count(|counters| counters.cnps_received += 1);
    }

    /// Charges `half` for a packet with `len` bytes of payload, and says whether it must then wait.
    #[inline]
    pub(super) fn pace(&mut self, half: Half, header: &Header, len: u32) -> bool {
        let Some(congestion) = &mut self.qp.congestion else { return false };
        let config = &self.shared.config;
        let Some(settings) = &config.dcqcn else { return false };
        let ip = if config.addr.is_ipv4() { 20 } else { 40 };
        let bytes = FRAMING + ip + header.packet_len(len as usize);
        congestion.pace(self.now, settings, config.pacing_slack, half, bytes as u64)
    }
}
