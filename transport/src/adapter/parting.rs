//! The last ACK of a connection, on a link that loses packets.
//!
//! Many programs destroy a queue pair as soon as its last receive completes. If the ACK for that
//! message is lost, nobody is left to answer the retry, and the peer's send fails although it
//! arrived. Saying the ACK again on the way out makes that as unlikely as any other failure.

use std::convert::Infallible;

use softib_wire::Header;

use super::Adapter;
use crate::qp::Qp;
use crate::sink::{self, Sink};
use crate::{QpTag, Route};

const REPEATS: usize = 5;

/// When a reliable queue pair repeats its last ACK as it is destroyed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Parting {
    /// Never, like a NIC.
    #[default]
    Never,
    /// If its connection has lost a packet before.
    AfterLoss,
    /// Always, because the link is known to lose packets.
    Always,
}

#[derive(Clone, Copy)]
pub(super) struct LastAck {
    sender: QpTag,
    route: Route,
    header: Header,
}

impl Adapter {
    /// Says when queue pairs repeat their last ACK.
    #[doc(hidden)]
    pub fn set_parting(&mut self, parting: Parting) {
        self.parting = parting;
    }

    /// The adapter is about to vanish, so each queue pair parts as if it were destroyed. On a
    /// link that is known to lose packets, unanswered requests to disconnect are repeated too.
    #[doc(hidden)]
    pub fn part(&mut self) {
        let acks = self.qps.values().flat_map(|qp| last_acks(qp, self.parting));
        self.last_acks.extend(acks);
        if self.parting == Parting::Always {
            (0..REPEATS).for_each(|_| self.cm().repeat_goodbyes());
        }
    }

    pub(super) fn transmit_last_acks(&mut self, sink: &mut dyn Sink) {
        while !self.last_acks.is_empty()
            && sink.has_room()
            && let Some(LastAck { sender, route, header }) = self.last_acks.pop_front()
        {
            sink.set_sender(sender);
            let Ok(()) = sink::emit(sink, &route, &header, 0, |_| Ok::<_, Infallible>(()));
            self.shared.counters.packets_sent += 1;
        }
    }
}

/// An ACK that is still owed goes out in any case.
pub(super) fn last_acks(qp: &Qp, parting: Parting) -> impl Iterator<Item = LastAck> + use<> {
    let counters = qp.counters();
    let is_due = match parting {
        Parting::Never => false,
        Parting::AfterLoss => {
            counters.timeouts + counters.dropped("duplicate") + counters.dropped("out_of_sequence")
                > 0
        }
        Parting::Always => true,
    };
    let ack = qp.last_ack().map(|(route, header)| LastAck { sender: qp.tag(), route, header });
    let times = if is_due { REPEATS } else { qp.owes_ack().into() };
    std::iter::repeat_n(ack, times).flatten()
}
