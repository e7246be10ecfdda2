//! The requests of one queue pair and the answers to them, as a bystander sees them.

use std::collections::VecDeque;
use std::time::Duration;

use softib_wire::{Mtu, NakCode, Operation, Psn, Reth, Syndrome};

use super::episode::{Ending, Episode, Lost};
use super::findings::{Log, Topic};
use super::request::{self, Request, Verb};
use crate::packet::{Body, Moment};
use crate::units::{Count, Size, Span};
use crate::{Kind, Severity};

/// A PSN that does not wrap.
pub type Seq = i64;

/// A jump of more PSNs than this is a new connection, and neither loss nor a retransmission.
const FOREIGN: Seq = 1 << 16;
/// More packets than a requester has in flight. Trouble this far back is over.
const HORIZON: Seq = 1 << 12;
const STALL: Duration = Duration::from_millis(250);
/// A repeat this soon is not the work of a retransmission timer.
const ECHO: Duration = Duration::from_micros(100);
/// The most packets in a GSO batch.
const MAX_BATCH: Seq = 128;
const MAX_REQUESTS: usize = 16;

/// Whether a packet brought something that the capture had not shown.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Novelty {
    New,
    /// A retransmission of a packet that is in the capture.
    Repeated,
    /// A retransmission of one that is not.
    Replaced,
    Ignored,
}

/// The end of a flow's packets.
#[derive(Clone, Copy)]
pub struct End {
    pub time: Duration,
    /// What the flow did next is unknown.
    pub cut_off: bool,
}

pub struct Flow {
    first: Seq,
    /// The PSN after all that has been requested.
    next: Seq,
    /// The latest request packet.
    latest: Seq,
    latest_at: Moment,
    /// Its length, if it is a READ.
    latest_read: Option<u32>,
    /// The latest packet in either direction.
    active_at: Moment,
    /// The furthest PSN that the responder has confirmed, once it has said anything.
    confirmed: Option<Seq>,
    /// The furthest PSN that the responder owes an answer.
    owed: Option<Seq>,
    /// The last request, if it is a READ whose PSNs depend on an MTU that is not known yet.
    open_read: Option<(Seq, Reth)>,
    /// The message that has begun and not ended.
    partial: Option<Request>,
    /// The oldest unconfirmed messages, each with its first and last PSN.
    requests: VecDeque<(Seq, Seq, Request)>,
    episode: Option<Box<Episode>>,
    /// A NAK or the connection manager has ended the connection.
    abandoned: bool,
    /// The packets after the latest are hidden, so a gap means nothing.
    pub blind: bool,
    /// The answers may be another flow's, so their absence means nothing.
    pub doubtful: bool,
}

impl Flow {
    pub fn new(psn: Psn, at: Moment) -> Self {
        let first = psn.get().into();
        Self {
            first,
            next: first,
            latest: first,
            latest_at: at,
            latest_read: None,
            active_at: at,
            confirmed: None,
            owed: None,
            open_read: None,
            partial: None,
            requests: VecDeque::new(),
            episode: None,
            abandoned: false,
            blind: false,
            doubtful: false,
        }
    }

    pub fn handle_request(
        &mut self,
        at: Moment,
        body: &Body<'_>,
        mtu: Option<Mtu>,
        log: &mut Log<'_>,
    ) -> Novelty {
        let seq = self.unwrap(body.header.psn);
        self.settle_read(mtu);
        let novelty = if seq >= self.next && !self.resumes_open_read(seq, body) {
            self.check_stall(at, log);
            self.handle_new(seq, at, body, mtu, log);
            Novelty::New
        } else {
            self.handle_old(seq, at, body, mtu, log)
        };
        (self.latest, self.latest_at, self.active_at) = (seq, at, at);
        self.latest_read = read_len(body);
        novelty
    }

    fn handle_new(
        &mut self,
        seq: Seq,
        at: Moment,
        body: &Body<'_>,
        mtu: Option<Mtu>,
        log: &mut Log<'_>,
    ) {
        if let Some((start, reth)) = self.open_read.take() {
            // Any MTU that explains this PSN will do.
            let ends = Mtu::ALL.map(|mtu| start + Seq::from(mtu.packets(reth.len)));
            self.next = ends.into_iter().find(|&end| end <= seq).unwrap_or(self.next);
        }
        let confirmed = self.confirmed;
        if let Some(episode) = &mut self.episode {
            episode.handle_progress();
            if episode.is_over(confirmed) || seq - episode.horizon > HORIZON {
                self.close_episode(Ending::MovedOn, log);
            }
        }
        if seq > self.next && !self.blind {
            let missing = self.next..seq;
            self.episode(seq).handle_gap(missing, Lost::Request, at, log);
        }

        let operation = &body.header.operation;
        self.next = seq + span(read_len(body), mtu);
        if let (Operation::ReadRequest(reth), None) = (operation, mtu) {
            self.open_read = Some((seq, *reth));
        }
        if body.header.ack_request || !matches!(Verb::of(operation), Some(Verb::Send | Verb::Write))
        {
            self.owed = Some(self.next - 1);
        }
        self.remember(seq, at, body);
        self.abandoned &= at.time.saturating_sub(self.active_at.time) < STALL;
    }

    fn handle_old(
        &mut self,
        seq: Seq,
        at: Moment,
        body: &Body<'_>,
        mtu: Option<Mtu>,
        log: &mut Log<'_>,
    ) -> Novelty {
        let prompted = self.episode.as_ref().is_some_and(|episode| episode.is_prompted());
        let since_latest = at.time.saturating_sub(self.latest_at.time);
        // A hex dump has no times to tell a duplicate by.
        if seq == self.latest && !prompted && since_latest < ECHO && !at.time.is_zero() {
            log.report_at(
                Topic::new(Kind::Duplicate, Severity::Note),
                &[self.latest_at, at],
                || {
                    format!(
                        "PSN {} appears twice within {}: the network or the capture duplicated it.",
                        body.header.psn,
                        Span(ECHO)
                    )
                },
            );
            return Novelty::Ignored;
        }
        let went_back =
            seq < self.latest + span(self.latest_read, mtu) || self.resumes_open_read(seq, body);
        let confirmed = self.confirmed;
        let silence = at.time.saturating_sub(self.active_at.time);
        let episode = self.episode(self.next - 1);
        let missed = episode.fill(seq..seq + span(read_len(body), mtu), Lost::Request);
        if missed && !episode.is_retransmitting() {
            episode.handle_latecomer(at, log);
            return Novelty::New;
        }
        if went_back {
            episode.handle_retry(seq, confirmed.is_some_and(|it| it >= seq), silence, at, log);
        }
        episode.retransmitted += 1;
        if missed { Novelty::Replaced } else { Novelty::Repeated }
    }

    pub fn handle_response(
        &mut self,
        at: Moment,
        body: &Body<'_>,
        mtu: Option<Mtu>,
        log: &mut Log<'_>,
    ) -> Novelty {
        let (psn, operation) = (body.header.psn, &body.header.operation);
        let seq = self.unwrap(psn);
        self.settle_read(mtu);
        self.check_stall(at, log);
        self.active_at = at;
        let (confirms, novelty) = match operation.aeth().map(|aeth| aeth.syndrome) {
            Some(Syndrome::Nak(NakCode::Sequence)) if self.is_mismatch(seq) => {
                self.report_mismatch(psn, at, log);
                return Novelty::New;
            }
            Some(Syndrome::Nak(NakCode::Sequence)) => {
                self.episode(seq).handle_sequence_nak(seq, at, log);
                (seq - 1, Novelty::New)
            }
            Some(Syndrome::RnrNak(timer)) => {
                self.episode(seq).handle_rnr_nak(seq, timer, at, log);
                (seq - 1, Novelty::New)
            }
            Some(Syndrome::Nak(code)) => {
                let request = self.requests.iter().find(|it| (it.0..=it.1).contains(&seq));
                request::report_nak(code, psn, request.map(|it| it.2), at, log);
                self.abandon();
                (seq - 1, Novelty::New)
            }
            _ if matches!(operation, Operation::Acknowledge(_)) => (seq, Novelty::New),
            _ => (seq, self.handle_data(seq, at, operation, log)),
        };
        self.confirmed = self.confirmed.max(Some(confirms));
        while self.requests.front().is_some_and(|it| it.1 <= confirms && it.1 < self.next - 1) {
            self.requests.pop_front();
        }
        novelty
    }

    /// Takes a READ response or an atomic's result.
    fn handle_data(
        &mut self,
        seq: Seq,
        at: Moment,
        operation: &Operation,
        log: &mut Log<'_>,
    ) -> Novelty {
        match self.confirmed {
            Some(confirmed) if seq <= confirmed => {
                let Some(episode) = &mut self.episode else { return Novelty::Repeated };
                if !episode.fill(seq..seq + 1, Lost::Response) {
                    Novelty::Repeated
                } else if episode.is_retransmitting() {
                    Novelty::Replaced
                } else {
                    episode.handle_latecomer(at, log);
                    Novelty::New
                }
            }
            confirmed => {
                // Requests before the READ may simply not have been acknowledged.
                let read = self.requests.iter().rfind(|it| it.0 <= seq).filter(|it| seq <= it.1);
                let expected = confirmed.map(|it| it + 1).max(read.map(|it| it.0));
                if let Some(expected) = expected.filter(|&it| it < seq && seq - it < FOREIGN)
                    && !operation.position().starts()
                    && !self.blind
                {
                    self.episode(seq).handle_gap(expected..seq, Lost::Response, at, log);
                }
                Novelty::New
            }
        }
    }

    /// Takes a UC packet, which nothing answers or repeats.
    pub fn handle_unreliable(&mut self, at: Moment, body: &Body<'_>, log: &mut Log<'_>) -> Novelty {
        let seq = self.unwrap(body.header.psn);
        let before = std::mem::replace(&mut self.latest_at, at);
        let latest = std::mem::replace(&mut self.latest, seq);
        if seq < self.next {
            let (kind, severity, what, novelty) = if seq == latest {
                (Kind::Duplicate, Severity::Note, "appears twice", Novelty::Ignored)
            } else {
                (Kind::Reordering, Severity::Warning, "arrived too late for UC", Novelty::New)
            };
            let words = || format!("PSN {} {what}.", body.header.psn);
            log.report_at(Topic::new(kind, severity).cause("UC"), &[at], words);
            return novelty;
        }
        if seq > self.next && !self.blind {
            let (missing, from) = (Count((seq - self.next) as u64, "packet"), psn(self.next));
            log.report_at(Topic::new(Kind::Loss, Severity::Error).cause("UC"), &[before, at], || {
                format!(
                    "{missing} went missing at PSN {from}. UC does not retransmit: unless only the \
                     capture missed it, a whole message is lost."
                )
            });
        }
        self.next = seq + 1;
        Novelty::New
    }

    pub fn finish(mut self, end: End, log: &mut Log<'_>) {
        let quiet = end.time.saturating_sub(self.active_at.time);
        if let Some(episode) = &self.episode {
            let ending =
                if episode.is_over(self.confirmed) { Ending::MovedOn } else { Ending::Open };
            self.close_episode(ending, log);
            if ending == Ending::Open {
                return;
            }
        }
        if end.cut_off || self.abandoned || self.blind {
            return;
        }
        if let Some(what) = self.outstanding().filter(|_| quiet >= STALL) {
            log.report_at(Topic::new(Kind::Stall, Severity::Error), &[self.active_at], || {
                format!(
                    "Nothing moved for the last {} of the capture, {}.",
                    Span(quiet),
                    self.words(what)
                )
            });
        } else if let Some(request) = self.partial
            && self.active_at.frame != self.latest_at.frame
        {
            let moments = [request.at, self.latest_at, self.active_at];
            log.report_at(Topic::new(Kind::Unfinished, Severity::Note), &moments, || {
                format!(
                    "The capture ends {} into {request}, and nothing follows the last ACK. Either \
                     the capture stopped there, or the ACK was lost and the requester stalled \
                     with a full window.",
                    Size(request.bytes.into())
                )
            });
        }
    }

    pub fn abandon(&mut self) {
        self.abandoned = true;
    }

    /// Whether a request with this PSN belongs to another connection.
    pub fn is_foreign(&self, psn: Psn) -> bool {
        let oldest = self.requests.front().filter(|_| self.confirmed.is_some());
        let floor = oldest.map_or(self.latest, |it| it.0.min(self.latest));
        !(floor - FOREIGN..self.reach() + FOREIGN).contains(&self.unwrap(psn))
    }

    pub fn could_be_answered_by(&self, psn: Psn) -> bool {
        let end = self.reach() + if self.blind { MAX_BATCH } else { 0 };
        (self.first.max(self.latest - FOREIGN)..end).contains(&self.unwrap(psn))
    }

    /// Whether it has asked for an answer to this PSN or a later one, and has not had it.
    pub fn awaits(&self, psn: Psn) -> bool {
        let seq = Some(self.unwrap(psn));
        self.confirmed < seq && seq <= self.owed
    }

    pub fn latest(&self) -> Psn {
        psn(self.latest)
    }

    /// Whether a sequence NAK asks for a PSN that loss does not explain.
    fn is_mismatch(&self, seq: Seq) -> bool {
        self.confirmed.is_none() && !(self.first - HORIZON..self.reach() + HORIZON).contains(&seq)
    }

    fn report_mismatch(&self, expected: Psn, at: Moment, log: &mut Log<'_>) {
        let topic = Topic::new(Kind::PsnMismatch, Severity::Error);
        log.report_at(topic, &[self.latest_at, at], || {
            format!(
                "The responder's sequence NAK asks for PSN {expected}, and the requester began at \
                 {}. The responder's rq_psn must equal the requester's sq_psn.",
                psn(self.first)
            )
        });
    }

    /// Reports the silence that a packet at `at` ends, if it was long and work was waiting.
    fn check_stall(&self, at: Moment, log: &mut Log<'_>) {
        let quiet = at.time.saturating_sub(self.active_at.time);
        if quiet >= STALL
            && !self.abandoned
            && !self.blind
            && let Some(what) = self.outstanding()
        {
            log.report_at(
                Topic::new(Kind::Stall, Severity::Warning),
                &[self.active_at, at],
                || format!("Nothing moved for {}, {}.", Span(quiet), self.words(what)),
            );
        }
    }

    fn outstanding(&self) -> Option<Outstanding> {
        match (self.confirmed, self.owed) {
            (Some(confirmed), Some(owed)) if confirmed < owed && !self.doubtful => {
                Some(Outstanding::Answer(owed))
            }
            _ => self.partial.map(Outstanding::Rest),
        }
    }

    fn words(&self, what: Outstanding) -> String {
        match what {
            Outstanding::Answer(seq) => format!("while PSN {} waited for an answer", psn(seq)),
            Outstanding::Rest(request) => format!("after PSN {} of {request}", psn(self.next - 1)),
        }
    }

    /// Keeps what is needed to name a message in a finding.
    fn remember(&mut self, seq: Seq, at: Moment, body: &Body<'_>) {
        let started = Request::starting(at, body);
        let Some(mut request) = started.or(self.partial.take()) else { return };
        let last = self.reach() - 1;
        if started.is_none() {
            request.bytes = request.bytes.saturating_add(body.len);
            if let Some(entry) = self.requests.back_mut().filter(|it| it.1 + 1 == seq) {
                (entry.1, entry.2) = (last, request);
            }
        } else {
            if let Some(previous) = self.requests.back_mut() {
                previous.1 = previous.1.min(seq - 1);
            }
            if self.requests.len() < MAX_REQUESTS {
                self.requests.push_back((seq, last, request));
            }
        }
        self.partial = Some(request).filter(|_| !body.header.operation.position().ends());
    }

    fn settle_read(&mut self, mtu: Option<Mtu>) {
        if let Some(mtu) = mtu
            && let Some((start, reth)) = self.open_read.take()
        {
            self.next = start + Seq::from(mtu.packets(reth.len));
            self.owed = Some(self.next - 1);
        }
    }

    /// Whether the packet asks again for the tail of the open READ.
    fn resumes_open_read(&self, seq: Seq, body: &Body<'_>) -> bool {
        let (Some((start, whole)), Operation::ReadRequest(tail)) =
            (self.open_read, body.header.operation)
        else {
            return false;
        };
        let done = tail.addr.wrapping_sub(whole.addr);
        done.checked_add(tail.len.into()) == Some(whole.len.into())
            && Mtu::ALL.iter().any(|mtu| (seq - start) * Seq::from(mtu.bytes()) == done as Seq)
    }

    /// The PSN after all that may have been requested, whatever the MTU.
    fn reach(&self) -> Seq {
        self.open_read
            .map_or(self.next, |(start, it)| start + Seq::from(Mtu::Mtu256.packets(it.len)))
    }

    /// The current episode, which lasts at least until `seq` is confirmed.
    fn episode(&mut self, seq: Seq) -> &mut Episode {
        let episode = self.episode.get_or_insert_with(|| Box::new(Episode::new(seq)));
        episode.horizon = episode.horizon.max(seq);
        episode
    }

    fn close_episode(&mut self, ending: Ending, log: &mut Log<'_>) {
        if let Some(episode) = self.episode.take() {
            episode.report(ending, self.confirmed, log);
        }
    }

    fn unwrap(&self, psn: Psn) -> Seq {
        nearest(self.latest, psn)
    }
}

#[derive(Clone, Copy)]
enum Outstanding {
    Answer(Seq),
    Rest(Request),
}

/// How many PSNs a request packet uses: the fewest possible, if the MTU is not known.
fn span(read_len: Option<u32>, mtu: Option<Mtu>) -> Seq {
    read_len.map_or(1, |len| mtu.unwrap_or(Mtu::Mtu4096).packets(len).into())
}

fn read_len(body: &Body<'_>) -> Option<u32> {
    match body.header.operation {
        Operation::ReadRequest(reth) => Some(reth.len),
        _ => None,
    }
}

pub fn psn(seq: Seq) -> Psn {
    Psn::truncate(seq as u32)
}

/// The number nearest to `seq` that ends in the 24 bits of `to`.
pub fn nearest(seq: Seq, to: Psn) -> Seq {
    seq + Seq::from((to.since(psn(seq)) << 8) as i32 >> 8)
}
