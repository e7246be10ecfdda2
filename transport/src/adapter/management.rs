//! QP1, where management datagrams (MADs) arrive and leave.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::net::IpAddr;

use softib_wire::{Deth, Envelope, Header, Operation, Packet, Psn, QKey, Qpn, Service, Trailer};

use super::Adapter;
use crate::sink::{self, Sink};
use crate::{Discard, QpType, Route};

const MAD_LEN: usize = 256;
const MADS_KEPT: usize = 256;

#[derive(Default)]
pub(super) struct Management {
    inbox: VecDeque<(IpAddr, [u8; MAD_LEN])>,
    outbox: VecDeque<(Route, [u8; MAD_LEN])>,
    psn: Psn,
}

impl Management {
    pub(super) fn wants_to_transmit(&self) -> bool {
        !self.outbox.is_empty()
    }
}

impl Adapter {
    /// Sends a MAD to a peer's QP1.
    pub fn post_mad(&mut self, route: Route, mad: [u8; MAD_LEN]) {
        self.management.outbox.push_back((route, mad));
    }

    /// The next MAD that came to QP1, with its sender.
    pub fn poll_mad(&mut self) -> Option<(IpAddr, [u8; MAD_LEN])> {
        self.management.inbox.pop_front()
    }

    pub(super) fn deliver_management(
        &mut self,
        envelope: &Envelope,
        packet: &Packet<'_>,
    ) -> Result<(), Discard> {
        let Service::Ud(deth) = packet.header.service else {
            return Err(Discard::WrongService(QpType::Ud));
        };
        if deth.qkey != QKey::MANAGEMENT {
            return Err(Discard::WrongQKey { expected: QKey::MANAGEMENT, received: deth.qkey });
        }
        let wrong_length = Discard::Invalid(crate::Violation::WrongLength(MAD_LEN as u32));
        let mad = packet.payload.try_into().map_err(|_| wrong_length)?;
        if self.management.inbox.len() == MADS_KEPT {
            return Err(Discard::NoReceive);
        }
        self.management.inbox.push_back((envelope.src(), mad));
        Ok(())
    }

    pub(super) fn transmit_management(&mut self, sink: &mut dyn Sink) {
        let management = &mut self.management;
        while sink.has_room()
            && let Some((route, mad)) = management.outbox.pop_front()
        {
            let service = Service::Ud(Deth { qkey: QKey::MANAGEMENT, src_qp: Qpn::MANAGEMENT });
            let send = Operation::SendOnly(Trailer::None);
            let header = Header::new(service, send, Qpn::MANAGEMENT, management.psn);
            let Ok(()) = sink::emit(sink, &route, &header, MAD_LEN, |payload| {
                payload.copy_from_slice(&mad);
                Ok::<_, Infallible>(())
            });
            management.psn = management.psn.plus(1);
            self.shared.counters.packets_sent += 1;
            self.shared.counters.bytes_sent += MAD_LEN as u64;
        }
    }
}
