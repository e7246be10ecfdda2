//! The rules of the connection manager, as scripts between two of them.

use std::net::IpAddr;
use std::time::Duration;

use softib_wire::cm::{PortSpace, RejectReason, SidrStatus, Timeout, TransportType};
use softib_wire::{Mtu, QKey};

use super::EventKind::*;
use super::*;

const SERVICE: ServiceId = ServiceId::new(PortSpace::Tcp, 7174);
const DISCONNECTED: EventKind = Disconnected { timed_out: false };

#[test]
fn both_ends_agree_on_their_qps() {
    let (mut client, mut server) = pair();
    let asked = Offer { initiator_depth: 8, responder_resources: 2, retry_count: 5, ..offer(0x11) };
    let ours = client.connect_with(Offer { rnr_retry_count: 6, ..asked });
    let theirs = server.takes_request(client.sends("REQ"));
    let proposed = server.cm.parameters(theirs).unwrap();
    assert_eq!((proposed.max_rd_atomic, proposed.max_dest_rd_atomic), (2, 8));

    let granted = Offer { initiator_depth: 1, responder_resources: 4, ..offer(0x22) };
    server.cm.accept(server.now, theirs, &Offer { rnr_retry_count: 3, ..granted }).unwrap();
    client.takes(server.sends("REP"));
    let (c, s) = (client.cm.parameters(ours).unwrap(), server.cm.parameters(theirs).unwrap());
    assert_eq!((c.remote_qpn.get(), s.remote_qpn.get()), (0x22, 0x11));
    assert_eq!((c.send_psn, c.receive_psn), (s.receive_psn, s.send_psn));
    assert_eq!((c.max_rd_atomic, c.max_dest_rd_atomic), (4, 1));
    assert_eq!((s.max_rd_atomic, s.max_dest_rd_atomic), (1, 4));
    assert_eq!((c.retry_count, s.retry_count), (5, 5));
    assert_eq!((c.rnr_retry_count, s.rnr_retry_count), (3, 6));
    assert_eq!((c.mtu, c.ack_timeout, c.flow_label), (s.mtu, s.ack_timeout, s.flow_label));
}

#[test]
fn the_psn_in_a_req_is_the_one_that_the_server_sends_with() {
    let (mut client, mut server) = pair();
    client.connect();
    let sent = client.sends("REQ");
    let theirs = server.takes_request(sent);
    let Message::Req(req) = sent.mad.message else { unreachable!() };
    assert_eq!(server.cm.parameters(theirs).unwrap().send_psn, req.starting_psn);
}

#[test]
fn private_data_arrives_padded_and_too_much_is_refused() {
    let (mut client, mut server) = pair();
    let too_long = Offer { private_data: vec![1; 93], ..offer(1) };
    let refused = client.cm.connect(client.now, &target(), &too_long);
    assert_eq!(refused, Err(Error::PrivateData { len: 93, max: 92 }));
    client.is_silent();

    client.connect_with(Offer { private_data: b"hi".to_vec(), ..offer(1) });
    server.takes(client.sends("REQ"));
    let Event { id, kind: Requested { offer, .. } } = server.event() else { panic!() };
    assert_eq!((&offer.private_data[..3], offer.private_data.len()), (&b"hi\0"[..], 92));

    server.cm.reject(server.now, id, RejectReason::CONSUMER, b"no").unwrap();
    client.takes(server.sends("REJ"));
    let Rejected { reason, private_data } = client.event().kind else { panic!() };
    assert_eq!((reason, &private_data[..3]), (RejectReason::CONSUMER, &b"no\0"[..]));
}

#[test]
fn depths_stay_within_the_device() {
    let (mut client, mut server) = pair();
    let greedy = Offer { initiator_depth: 17, ..offer(1) };
    let refused = client.cm.connect(client.now, &target(), &greedy);
    assert_eq!(refused, Err(Error::Depth { asked: 17, max: 16 }));

    client.connect();
    let theirs = server.takes_request(edit(client.sends("REQ"), |req| req.initiator_depth = 200));
    assert_eq!(server.cm.parameters(theirs).unwrap().max_dest_rd_atomic, 16);
}

#[test]
fn a_req_that_cannot_be_served_draws_its_reason() {
    let cases: [(fn(&mut softib_wire::cm::Req), _); 5] = [
        (|req| req.service.0 += 1, RejectReason::INVALID_SERVICE_ID),
        (|req| req.transport = TransportType::RD, RejectReason::INVALID_TRANSPORT_TYPE),
        (|req| req.primary.local_gid = gid(9), RejectReason::INVALID_GID),
        (|req| req.primary.remote_gid = gid(9), RejectReason::INVALID_GID),
        (|req| req.mtu = Mtu::Mtu4096, RejectReason::INVALID_MTU),
    ];
    for (change, reason) in cases {
        let (mut client, mut server) = pair();
        client.connect();
        server.takes(edit(client.sends("REQ"), change));
        client.takes(server.sends("REJ"));
        client.is_rejected(reason);
        server.is_silent();
        assert!(server.cm.connections.is_empty());
    }
}

#[test]
fn an_unanswered_req_is_sent_sixteen_times_in_a_minute() {
    let (mut client, _) = pair();
    client.connect();
    let first = client.sends("REQ");
    assert_eq!(client.waits().as_millis(), 268);
    let mut waited = Duration::ZERO;
    for _ in 0..15 {
        assert_eq!(client.sends("REQ"), first);
        waited += client.waits();
    }
    assert_eq!(waited.as_secs(), 55);
    client.reports(Unreachable);
    client.is_idle();
}

#[test]
fn the_timeout_scale_stretches_our_waits_and_the_peers() {
    let mut client = End::new(1, 10);
    client.connect();
    let sent = client.sends("REQ");
    let Message::Req(req) = sent.mad.message else { unreachable!() };
    assert_eq!((req.local_response_timeout.code(), req.primary.ack_timeout.code()), (24, 21));
    assert_eq!(client.waits().as_millis(), 2684);

    for (scale, ack_timeout) in [(1, 21), (16, 17), (1000, 17)] {
        let mut server = End::new(2, scale);
        server.cm.listen(SERVICE, 0);
        let theirs = server.takes_request(sent);
        assert_eq!(server.cm.parameters(theirs).unwrap().ack_timeout.code(), ack_timeout);
    }
}

#[test]
fn a_repeated_req_draws_an_mra_and_then_the_rep() {
    let (mut client, mut server) = pair();
    client.connect();
    let req = client.sends("REQ");
    let theirs = server.takes_request(req);
    server.takes(req);
    client.takes(server.sends("MRA"));
    server.is_silent();
    assert_eq!(client.waits().as_secs(), 73);

    server.accept(theirs);
    let rep = server.sends("REP");
    server.takes(client.sends("REQ"));
    assert_eq!(server.sends("REP"), rep);
    server.is_silent();
}

#[test]
fn further_mras_put_off_nothing() {
    let (mut client, mut server) = pair();
    client.connect();
    let req = client.sends("REQ");
    server.takes_request(req);
    server.takes(req);
    let mra = server.sends("MRA");
    client.takes(mra);
    let deadline = client.cm.poll_timeout();
    client.now = client.now + Duration::from_secs(1);
    client.takes(mra);
    assert_eq!(client.cm.poll_timeout(), deadline);
}

#[test]
fn a_lost_rej_is_repeated_without_troubling_the_application() {
    let (mut client, mut server) = pair();
    client.connect();
    let theirs = server.takes_request(client.sends("REQ"));
    server.cm.close(server.now, theirs);
    let lost = server.sends("REJ");
    client.waits();
    server.takes(client.sends("REQ"));
    assert_eq!(server.sends("REJ"), lost);
    server.is_idle();
}

#[test]
fn a_repeated_rep_draws_an_mra_and_then_the_rtu() {
    let (mut client, mut server, ours, _) = accepted();
    server.waits();
    client.takes(server.sends("REP"));
    server.takes(client.sends("MRA"));

    client.cm.establish(ours).unwrap();
    let lost = client.sends("RTU");
    assert_eq!(server.waits().as_secs(), 73);
    client.takes(server.sends("REP"));
    assert_eq!(client.sends("RTU"), lost);
    server.takes(lost);
    server.reports(Established);
    assert_eq!(server.receives(lost), Err(Ignored::Unexpected));
    server.is_idle();
}

#[test]
fn data_stands_in_for_the_rtu() {
    let (_, mut server, ..) = accepted();
    server.cm.handle_data(server.now, gid(1).ip(), Qpn::truncate(0x99));
    server.cm.handle_data(server.now, gid(9).ip(), Qpn::truncate(0x22));
    server.is_silent();
    server.cm.handle_data(server.now, gid(1).ip(), Qpn::truncate(0x22));
    server.reports(Established);
    server.cm.handle_data(server.now, gid(1).ip(), Qpn::truncate(0x22));
    server.is_idle();
}

#[test]
fn a_dreq_stands_in_for_the_rtu() {
    let (mut client, mut server, ours, _) = accepted();
    client.cm.establish(ours).unwrap();
    client.sends("RTU");
    client.disconnect(ours);
    server.takes(client.sends("DREQ"));
    server.reports(Established);
    server.reports(DISCONNECTED);
}

#[test]
fn a_rep_is_repeated_as_often_as_the_req_allows() {
    let (mut client, mut server) = pair();
    client.connect();
    let theirs = server.takes_request(edit(client.sends("REQ"), |req| {
        (req.max_cm_retries, req.local_response_timeout) = (1, Timeout::new(21));
    }));
    server.accept(theirs);
    for _ in 0..2 {
        server.sends("REP");
        assert_eq!(server.waits().as_secs(), 8);
    }
    server.reports(Unreachable);
    server.is_idle();
}

#[test]
fn the_drep_waits_for_the_application() {
    let (mut client, mut server, ours, theirs) = established();
    client.disconnect(ours);
    let dreq = client.sends("DREQ");
    server.takes(dreq);
    server.reports(DISCONNECTED);
    assert_eq!(server.receives(dreq), Err(Ignored::Unexpected));
    server.is_idle();

    server.disconnect(theirs);
    client.takes(server.sends("DREP"));
    client.reports(DISCONNECTED);
    for end in [&mut client, &mut server] {
        assert_eq!(end.waits().as_millis(), 536);
        end.reports(TimeWaitOver);
        end.is_idle();
    }
}

#[test]
fn a_lost_drep_is_repeated_even_when_the_connection_is_forgotten() {
    let (mut client, mut server, ours, theirs) = established();
    client.disconnect(ours);
    let dreq = client.sends("DREQ");
    server.takes(dreq);
    server.cm.close(server.now, theirs);
    let lost = server.sends("DREP");
    server.takes(dreq);
    assert_eq!(server.sends("DREP"), lost);
    server.waits();
    server.has_forgotten_everything();
    server.takes(dreq);
    assert_eq!(server.sends("DREP"), lost);
}

#[test]
fn crossing_dreqs_answer_each_other() {
    let (mut client, mut server, ours, theirs) = established();
    client.disconnect(ours);
    server.disconnect(theirs);
    let (ours, theirs) = (client.sends("DREQ"), server.sends("DREQ"));
    for (end, dreq) in [(&mut client, theirs), (&mut server, ours)] {
        end.takes(dreq);
        end.sends("DREP");
        end.reports(DISCONNECTED);
        end.is_silent();
    }
}

#[test]
fn only_an_unanswered_dreq_is_repeated_on_parting() {
    let (mut client, _, ours, _) = established();
    client.cm.repeat_goodbyes();
    client.is_silent();
    client.disconnect(ours);
    let first = client.sends("DREQ");
    client.cm.repeat_goodbyes();
    assert_eq!(client.sends("DREQ"), first);
}

#[test]
fn an_unanswered_dreq_still_disconnects() {
    let (mut client, _, ours, _) = established();
    client.disconnect(ours);
    for _ in 0..16 {
        client.sends("DREQ");
        client.waits();
    }
    client.reports(Disconnected { timed_out: true });
}

#[test]
fn a_disconnect_before_the_rtu_follows_it() {
    let (mut client, mut server, ours, theirs) = accepted();
    server.disconnect(theirs);
    server.is_silent();
    client.cm.establish(ours).unwrap();
    server.takes(client.sends("RTU"));
    server.sends("DREQ");
}

#[test]
fn time_wait_keeps_an_old_req_from_starting_anew() {
    let (mut client, mut server) = pair();
    let ours = client.connect();
    let req = client.sends("REQ");
    let theirs = server.takes_request(req);
    server.accept(theirs);
    client.takes(server.sends("REP"));
    client.cm.establish(ours).unwrap();
    server.takes(client.sends("RTU"));
    assert_eq!(server.receives(req), Err(Ignored::Unexpected));

    client.disconnect(ours);
    server.takes(client.sends("DREQ"));
    server.cm.close(server.now, theirs);
    server.sends("DREP");
    server.takes(req);
    let Message::Rej(rej) = server.sends("REJ").mad.message else { unreachable!() };
    assert_eq!(rej.reason, RejectReason::STALE_CONNECTION);
    server.is_silent();
}

#[test]
fn a_restarted_peer_that_reuses_its_qp_ends_the_old_connection() {
    let (_, mut server, ..) = established();
    let mut reborn = End::new(1, 1);
    reborn.cm.unused_id();
    reborn.connect();
    server.takes(reborn.sends("REQ"));
    reborn.takes(server.sends("DREQ"));
    server.takes(reborn.sends("DREP"));
    server.reports(DISCONNECTED);
    reborn.takes(server.sends("REJ"));
    reborn.is_rejected(RejectReason::STALE_CONNECTION);
}

#[test]
fn closing_tells_the_peer_at_every_stage() {
    let (mut client, mut server) = pair();
    let ours = client.connect();
    server.takes_request(client.sends("REQ"));
    client.cm.close(client.now, ours);
    server.takes(client.sends("REJ"));
    server.is_rejected(RejectReason::TIMEOUT);
    client.has_forgotten_everything();

    let (mut client, mut server, ours, _) = accepted();
    client.cm.close(client.now, ours);
    server.takes(client.sends("REJ"));
    server.is_rejected(RejectReason::CONSUMER);

    let (mut client, mut server, _, theirs) = accepted();
    server.cm.close(server.now, theirs);
    client.takes(server.sends("REJ"));
    client.is_rejected(RejectReason::CONSUMER);
    server.has_forgotten_everything();

    let (mut client, mut server, ours, theirs) = established();
    client.cm.close(client.now, ours);
    server.takes(client.sends("DREQ"));
    server.disconnect(theirs);
    client.takes(server.sends("DREP"));
    client.waits();
    client.has_forgotten_everything();
    assert_eq!(client.cm.disconnect(client.now, ours), Err(Error::UnknownId(ours)));
}

#[test]
fn a_rep_for_a_forgotten_req_is_rejected() {
    let (mut client, mut server) = pair();
    let ours = client.connect();
    let theirs = server.takes_request(client.sends("REQ"));
    client.cm.close(client.now, ours);
    client.sends("REJ");
    server.accept(theirs);
    assert_eq!(client.receives(server.sends("REP")), Err(Ignored::NoConnection));
    server.takes(client.sends("REJ"));
    server.is_rejected(RejectReason::INVALID_COMM_ID);
}

#[test]
fn a_stranger_cannot_end_a_connection() {
    let (mut client, mut server, ours, _) = established();
    client.disconnect(ours);
    let genuine = client.sends("DREQ");
    let Message::Dreq(dreq) = genuine.mad.message else { unreachable!() };
    let forged = |dreq| Mad { message: Message::Dreq(dreq), ..genuine.mad };
    for (source, mad) in [
        (gid(9), genuine.mad),
        (genuine.source, forged(softib_wire::cm::Dreq { local_id: CommId(5), ..dreq })),
        (genuine.source, forged(softib_wire::cm::Dreq { remote_qpn: Qpn::truncate(5), ..dreq })),
    ] {
        let _ = server.receives(Sent { source, mad });
        assert_eq!(server.cm.poll_event(), None);
    }
    server.takes(genuine);
    server.reports(DISCONNECTED);
}

#[test]
fn the_backlog_bounds_a_flood() {
    let (mut client, mut server) = pair();
    server.cm.listen(SERVICE, 3);
    client.connect();
    let req = client.sends("REQ");
    let nth = |n| edit(req, |req| (req.local_id, req.qpn) = (CommId(n), Qpn::truncate(n)));
    let admitted = (1..=1000).filter(|&n| server.receives(nth(n)).is_ok()).count();
    assert_eq!((admitted, server.cm.connections.len(), server.cm.events.len()), (3, 3, 3));
    assert!(!server.cm.wants_to_transmit());

    let first = server.event().id;
    assert_eq!(server.receives(nth(4)), Err(Ignored::Backlog(SERVICE)));
    server.cm.claim(first);
    server.takes(nth(4));

    server.cm.stop_listening(SERVICE);
    (5..10_000).for_each(|n| server.takes(nth(n)));
    assert_eq!(server.cm.transmits.len(), MAX_QUEUED_ANSWERS);
}

#[test]
fn a_lookup_finds_the_qp_once_however_often_it_is_repeated() {
    let (mut client, mut server) = pair();
    client.cm.look_up(client.now, &target(), b"who").unwrap();
    let req = client.sends("SIDR_REQ");
    server.takes(req);
    let Event { id, kind: LookedUp { private_data, .. } } = server.event() else { panic!() };
    assert!(private_data.starts_with(b"who"));
    assert_eq!(server.receives(req), Err(Ignored::Unexpected));

    server.cm.answer_lookup(server.now, id, Qpn::truncate(7), QKey(8), b"me").unwrap();
    server.sends("SIDR_REP");
    client.waits();
    server.takes(client.sends("SIDR_REQ"));
    client.takes(server.sends("SIDR_REP"));
    let Found { qpn, qkey, private_data } = client.event().kind else { panic!() };
    assert_eq!((qpn.get(), qkey, &private_data[..2]), (7, QKey(8), &b"me"[..]));
    client.is_idle();
    server.is_idle();
}

#[test]
fn a_lookup_says_whether_it_was_refused_or_nobody_listens() {
    for (listening, expected) in [(true, SidrStatus::REJECTED), (false, SidrStatus::UNSUPPORTED)] {
        let (mut client, mut server) = pair();
        if !listening {
            server.cm.stop_listening(SERVICE);
        }
        client.cm.look_up(client.now, &target(), b"").unwrap();
        server.takes(client.sends("SIDR_REQ"));
        if let Some(event) = server.cm.poll_event() {
            server.cm.close(server.now, event.id);
        }
        client.takes(server.sends("SIDR_REP"));
        assert!(matches!(client.event().kind, NotFound { status, .. } if status == expected));
    }
}

#[test]
fn a_peers_exit_reads_as_its_kernels_farewell() {
    let (_, mut server, _, theirs) = established();
    server.cm.handle_peer_exit(server.now, theirs);
    server.reports(DISCONNECTED);
    server.disconnect(theirs);
    server.is_silent();

    let (_, mut server, _, theirs) = accepted();
    server.cm.handle_peer_exit(server.now, theirs);
    server.is_rejected(RejectReason::CONSUMER);
    server.is_idle();
}

#[test]
fn calls_out_of_turn_are_refused() {
    let (mut client, _, ours, _) = established();
    let refused = client.cm.accept(client.now, ours, &offer(1)).unwrap_err();
    assert_eq!(refused.to_string(), "cannot accept a connection that is established");
    assert!(client.cm.establish(ours).is_err());
    assert!(client.cm.reject(client.now, ours, RejectReason::CONSUMER, b"").is_err());
    client.is_idle();
}

/// Both applications do their part while the link loses, repeats and reorders a third of the MADs.
#[test]
fn every_exchange_ends_and_leaves_nothing_behind() {
    for seed in 0..300 {
        let mut dice = fastrand::Rng::with_seed(seed);
        let mut ends = <[End; 2]>::from(pair());
        let mut link = Vec::new();
        let mut established = 0;
        ends[0].connect();
        loop {
            for (index, end) in ends.iter_mut().enumerate() {
                while let Some(Event { id, kind }) = end.cm.poll_event() {
                    match kind {
                        Requested { .. } => drop(end.cm.accept(end.now, id, &offer(0x22))),
                        Accepted(_) => drop(end.cm.establish(id)),
                        Established => {
                            established += 1;
                            end.disconnect(id);
                        }
                        _ => end.cm.close(end.now, id),
                    }
                }
                while let Some(Transmit { mad, .. }) = end.cm.poll_transmit() {
                    let copies = [0, 0, 2, 1, 1, 1][dice.usize(..6)];
                    link.extend(vec![
                        (
                            1 - index,
                            Sent { source: end.cm.config.address.into(), mad }
                        );
                        copies
                    ]);
                }
            }
            if !link.is_empty() {
                let (to, sent) = link.swap_remove(dice.usize(..link.len()));
                let _ = ends[to].receives(sent);
            } else if let Some(now) = ends.iter().filter_map(|end| end.cm.poll_timeout()).min() {
                for end in &mut ends {
                    end.now = now;
                    end.cm.handle_timeout(now);
                }
            } else {
                break;
            }
        }
        assert_eq!(established, 1, "seed {seed}");
        ends.iter_mut().for_each(End::has_forgotten_everything);
    }
}

fn pair() -> (End, End) {
    let mut server = End::new(2, 1);
    server.cm.listen(SERVICE, 0);
    (End::new(1, 1), server)
}

/// The client has the REP, and has not yet sent the RTU.
fn accepted() -> (End, End, CommId, CommId) {
    let (mut client, mut server) = pair();
    let ours = client.connect();
    let theirs = server.takes_request(client.sends("REQ"));
    server.accept(theirs);
    client.takes(server.sends("REP"));
    assert!(matches!(client.event().kind, Accepted(_)));
    (client, server, ours, theirs)
}

fn established() -> (End, End, CommId, CommId) {
    let (mut client, mut server, ours, theirs) = accepted();
    client.cm.establish(ours).unwrap();
    server.takes(client.sends("RTU"));
    server.reports(Established);
    (client, server, ours, theirs)
}

fn gid(host: u8) -> Gid {
    IpAddr::from([10, 0, 0, host]).into()
}

fn target() -> Target {
    Target::new(gid(2), SERVICE)
}

fn offer(qpn: u32) -> Offer {
    Offer { qpn: Qpn::truncate(qpn), ..Offer::default() }
}

fn edit(mut sent: Sent, change: impl FnOnce(&mut softib_wire::cm::Req)) -> Sent {
    let Message::Req(req) = &mut sent.mad.message else { panic!("not a REQ") };
    change(req);
    sent
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Sent {
    source: Gid,
    mad: Mad,
}

struct End {
    cm: ConnectionManager,
    now: Instant,
}

impl End {
    fn new(host: u8, timeout_scale: u32) -> Self {
        let mut config = Config::new(gid(host).ip(), host.into());
        (config.mtu, config.limits.max_rd_atomic) = (Mtu::Mtu1024, 16);
        config.timeout_scale = timeout_scale;
        Self { cm: ConnectionManager::new(&config), now: Instant::ZERO }
    }

    fn connect(&mut self) -> CommId {
        self.connect_with(offer(0x11))
    }

    fn connect_with(&mut self, offer: Offer) -> CommId {
        self.cm.connect(self.now, &target(), &offer).unwrap()
    }

    fn accept(&mut self, id: CommId) {
        self.cm.accept(self.now, id, &offer(0x22)).unwrap();
    }

    fn disconnect(&mut self, id: CommId) {
        self.cm.disconnect(self.now, id).unwrap();
    }

    fn receives(&mut self, sent: Sent) -> Result<(), Ignored> {
        self.cm.handle_mad(self.now, sent.source, &sent.mad.to_bytes())
    }

    #[track_caller]
    fn takes(&mut self, sent: Sent) {
        self.receives(sent).unwrap();
    }

    #[track_caller]
    fn takes_request(&mut self, sent: Sent) -> CommId {
        self.takes(sent);
        let event = self.event();
        assert!(matches!(event.kind, Requested { service: SERVICE, .. }), "{event:?}");
        event.id
    }

    #[track_caller]
    fn sends(&mut self, name: &str) -> Sent {
        let mad = self.cm.poll_transmit().expect("a MAD").mad;
        assert_eq!(mad.message.name(), name);
        Sent { source: self.cm.config.address.into(), mad }
    }

    /// Runs to the next deadline, and returns how long that took.
    #[track_caller]
    fn waits(&mut self) -> Duration {
        let start = std::mem::replace(&mut self.now, self.cm.poll_timeout().expect("a timer"));
        self.cm.handle_timeout(self.now);
        self.now - start
    }

    #[track_caller]
    fn event(&mut self) -> Event {
        self.cm.poll_event().expect("an event")
    }

    #[track_caller]
    fn reports(&mut self, kind: EventKind) {
        assert_eq!(self.event().kind, kind);
    }

    #[track_caller]
    fn is_rejected(&mut self, expected: RejectReason) {
        let kind = self.event().kind;
        assert!(matches!(kind, Rejected { reason, .. } if reason == expected), "{kind:?}");
    }

    #[track_caller]
    fn is_silent(&mut self) {
        assert_eq!((self.cm.poll_transmit(), self.cm.poll_event()), (None, None));
    }

    #[track_caller]
    fn is_idle(&mut self) {
        self.is_silent();
        assert_eq!(self.cm.poll_timeout(), None);
    }

    #[track_caller]
    fn has_forgotten_everything(&mut self) {
        self.is_idle();
        let cm = &self.cm;
        assert!(cm.connections.is_empty() && cm.unconfirmed.is_empty());
        assert!(cm.by_remote_id.is_empty() && cm.by_remote_qp.is_empty());
        assert!(cm.listeners.values().all(|listener| listener.waiting.is_empty()));
    }
}
