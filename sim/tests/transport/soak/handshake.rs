//! Two programs that connect and disconnect through the connection manager.

use std::time::Duration;

use softib_transport::cm::{EventKind, Offer, Target};
use softib_transport::{AckTimeout, Instant, QpChange, QpType};
use softib_wire::cm::{CommId, RejectReason, ServiceId, TransportType};

use super::situation::Situation;
use super::stage::{Dice, MOST_READS, Stage};
use crate::model::Path;
use crate::pair::End;

const CLIENT: usize = 0;
const SERVER: usize = 1;
/// Sixteen attempts take this long, and the last two of them that long.
const ALL_ATTEMPTS: Duration = Duration::from_secs(55);
const LAST_ATTEMPTS: Duration = Duration::from_secs(9);

pub struct Handshake {
    ends: [End; 2],
    qp_type: QpType,
    ids: [Option<CommId>; 2],
    phases: [Phase; 2],
    refuses: bool,
    /// A side has left without knowing that the other has heard of it.
    unconfirmed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Phase {
    Listening,
    Connecting(Instant),
    Connected,
    Leaving(Instant),
    TimeWait,
    Over,
}

/// What a side's program does next with its queue pair.
pub enum News {
    Connected,
    Ended,
}

impl Handshake {
    pub fn start(stage: &mut Stage, ends: [End; 2], qp_type: QpType, service: ServiceId) -> Self {
        let (now, [client, server]) = (stage.net.now(), ends);
        stage.net[server.host].cm().listen(service, 4);
        let mut target = Target::new(server.gid(&stage.net), service);
        target.transport =
            if qp_type == QpType::Rc { TransportType::RC } else { TransportType::UC };
        target.ack_timeout = AckTimeout::truncate(stage.rng.pick([8, 10, 17]));
        let depth = stage.rng.pick([1, 2, MOST_READS]);
        let offer = offer(stage, client, [depth; 2]);
        let id = stage.net[client.host].cm().connect(now, &target, &offer).unwrap();
        let (phases, refuses) = ([Phase::Connecting(now), Phase::Listening], stage.rng.percent(8));
        Self { ends, qp_type, ids: [Some(id), None], phases, refuses, unconfirmed: false }
    }

    /// The side that an event at `host` is for.
    pub fn side_of(&self, host: End, id: CommId) -> Option<usize> {
        (0..2).find(|&side| self.ends[side].host == host.host && self.ids[side] == Some(id))
    }

    pub fn handle_request(&mut self, stage: &mut Stage, id: CommId, theirs: &Offer) {
        let (now, server) = (stage.net.now(), self.ends[SERVER]);
        self.check_offer(CLIENT, theirs);
        let phase = self.phases[SERVER];
        assert!(matches!(phase, Phase::Listening | Phase::Over), "requested again in {phase:?}");
        // The client's withdrawal may have come right behind its request.
        let was_withdrawn = self.phases[CLIENT] == Phase::Over;
        if self.refuses || phase == Phase::Over {
            let cm = stage.net[server.host].cm();
            assert!(cm.reject(now, id, RejectReason::CONSUMER, &[]).is_ok() || was_withdrawn);
            cm.close(now, id);
            self.phases[SERVER] = Phase::Over;
            return;
        }
        (self.ids[SERVER], self.phases[SERVER]) = (Some(id), Phase::Connecting(now));
        self.configure(stage, SERVER, id);
        let offer = offer(stage, server, [theirs.initiator_depth, theirs.responder_resources]);
        assert!(stage.net[server.host].cm().accept(now, id, &offer).is_ok() || was_withdrawn);
    }

    pub fn handle(&mut self, stage: &mut Stage, side: usize, event: &EventKind) -> Option<News> {
        let (now, host, id) = (stage.net.now(), self.ends[side].host, self.ids[side].unwrap());
        let peer = self.phases[1 - side];
        let (phase, news) = match (self.phases[side], event) {
            (Phase::Connecting(_), EventKind::Accepted(theirs)) if side == CLIENT => {
                self.check_offer(SERVER, theirs);
                self.configure(stage, CLIENT, id);
                assert!(stage.net[host].cm().establish(id).is_ok() || peer == Phase::Over);
                (Phase::Connected, Some(News::Connected))
            }
            (Phase::Connecting(_), EventKind::Established) if side == SERVER => {
                assert!(!matches!(peer, Phase::Connecting(_)), "established on one side only");
                stage.seen.note(Situation::Connected);
                (Phase::Connected, Some(News::Connected))
            }
            (_, EventKind::Rejected { .. }) if peer == Phase::Over => {
                stage.seen.note(Situation::Rejected);
                (Phase::Over, Some(News::Ended))
            }
            // A late copy of the REQ has found the server in time-wait. Linux does the same.
            (Phase::Leaving(_), &EventKind::Rejected { reason, .. }) if peer == Phase::TimeWait => {
                assert!(side == CLIENT && reason == RejectReason::STALE_CONNECTION);
                (Phase::TimeWait, None)
            }
            (Phase::Connecting(since), EventKind::Unreachable) => {
                self.justify_silence(stage, since, Situation::Unreachable);
                (Phase::Over, Some(News::Ended))
            }
            (Phase::Connected, EventKind::Disconnected { timed_out: false, .. }) => {
                assert!(matches!(peer, Phase::Leaving(_) | Phase::TimeWait | Phase::Over));
                stage.net[host].cm().disconnect(now, id).unwrap();
                stage.seen.note(Situation::Disconnected);
                (Phase::TimeWait, Some(News::Ended))
            }
            (Phase::Leaving(since), &EventKind::Disconnected { timed_out, .. }) => {
                if timed_out {
                    self.justify_silence(stage, since, Situation::DisconnectTimedOut);
                }
                (Phase::TimeWait, None)
            }
            (Phase::TimeWait, EventKind::TimeWaitOver) => (Phase::Over, None),
            (phase, _) => panic!("{event:?} in {phase:?}, with the peer in {peer:?}"),
        };
        if phase == Phase::Over {
            stage.net[host].cm().close(now, id);
        }
        self.phases[side] = phase;
        news
    }

    /// A side wants no more of the connection, however far that has come.
    pub fn leave(&mut self, stage: &mut Stage, side: usize) {
        let (now, cm) = (stage.net.now(), stage.net[self.ends[side].host].cm());
        self.phases[side] = match (self.phases[side], self.ids[side]) {
            (Phase::Connected, Some(id)) => {
                cm.disconnect(now, id).unwrap();
                Phase::Leaving(now)
            }
            (Phase::Connecting(since), Some(id)) => {
                cm.close(now, id);
                stage.seen.note(Situation::Abandoned);
                self.unconfirmed |= stage.link.path(since) != Path::Perfect;
                Phase::Over
            }
            (Phase::Listening, _) => Phase::Over,
            (phase, _) => phase,
        };
    }

    /// Checks that nobody is still waiting, and that both agree unless the link kept them from it.
    pub fn finish(&self) {
        match self.phases {
            [Phase::Connected, Phase::Connected] | [Phase::Over, Phase::Over] => {}
            [Phase::Over, Phase::Listening | Phase::Connected]
            | [Phase::Connected, Phase::Over]
                if self.unconfirmed => {}
            phases => panic!("the connection ends in {phases:?}"),
        }
    }

    fn configure(&self, stage: &mut Stage, side: usize, id: CommId) {
        let end = self.ends[side];
        let attributes = stage.net[end.host].cm().parameters(id).unwrap().qp_attributes();
        for step in &QpChange::steps_to_rts(self.qp_type, &attributes)[1..] {
            end.modify(&mut stage.net, step);
        }
    }

    fn check_offer(&self, side: usize, offer: &Offer) {
        let qpn = self.ends[side].qpn;
        assert!(offer.qpn == qpn && offer.private_data.starts_with(&qpn.get().to_be_bytes()));
    }

    fn justify_silence(&mut self, stage: &mut Stage, since: Instant, situation: Situation) {
        let waited = stage.net.now() - since;
        assert!(waited >= ALL_ATTEMPTS, "gave up after {waited:?}");
        assert!(stage.link.may_fail(since + (waited - LAST_ATTEMPTS)), "gave up on a good link");
        stage.seen.note(situation);
        self.unconfirmed = true;
    }
}

fn offer(stage: &mut Stage, end: End, [responder_resources, initiator_depth]: [u8; 2]) -> Offer {
    let mut offer = Offer::new(end.qpn);
    (offer.responder_resources, offer.initiator_depth) = (responder_resources, initiator_depth);
    offer.retry_count = stage.rng.pick([1, 7, 7]);
    offer.rnr_retry = stage.rng.pick([0, 7, 7]);
    offer.private_data = end.qpn.get().to_be_bytes().to_vec();
    offer
}
