//! Transitions between a queue pair's states.

use AttributeMask as A;
use QpState::{Init, Reset, Rtr, Rts, Sqd};
use Status::{Flushed, Success};

use crate::script::*;

#[test]
fn each_transition_names_the_attributes_that_it_lacks() {
    let (port, peer) = (A::PKEY_INDEX | A::PORT, A::AV | A::PATH_MTU | A::DEST_QPN | A::RQ_PSN);
    let requester = A::SQ_PSN | A::TIMEOUT | A::RETRY_CNT | A::RNR_RETRY | A::MAX_QP_RD_ATOMIC;
    for (qp_type, needs) in [
        (
            QpType::Rc,
            [port | A::ACCESS_FLAGS, peer | A::MAX_DEST_RD_ATOMIC | A::MIN_RNR_TIMER, requester],
        ),
        (QpType::Uc, [port | A::ACCESS_FLAGS, peer, A::SQ_PSN]),
        (QpType::Ud, [port | A::QKEY, A::empty(), A::SQ_PSN]),
    ] {
        let mut s = Script::of_type(qp_type);
        for (step, (from, to)) in [(Reset, Init), (Init, Rtr), (Rtr, Rts)].into_iter().enumerate() {
            s.add_qp(&attributes(), step);
            let missing = needs[step];
            let refusal = Error::MissingAttributes { qp_type, from, to, missing };
            assert_eq!(
                s.modify(QpChange::to(to)),
                if missing.is_empty() { Ok(()) } else { Err(refusal) }
            );
        }
    }
}

#[test]
fn a_refused_change_says_why_and_changes_nothing() {
    let mut s = Script::with(|setup| setup.config.mtu = Mtu::Mtu1024);
    s.add_qp(&attributes(), 1);
    let rtr = QpChange::steps_to_rts(QpType::Rc, &attributes())[1];
    let to = |ip: &str| Some(AddressVector::new(ip.parse::<std::net::IpAddr>().unwrap().into()));
    let bad_gid_index = Some(with(attributes().address, |it| it.sgid_index = 4));
    let before = s.info();
    for (change, message) in [
        (QpChange::to(Rts), "cannot go from INIT to RTS"),
        (
            with(rtr, |it| (it.min_rnr_timer, it.dest_qp) = (None, None)),
            "IBV_QP_MIN_RNR_TIMER | IBV_QP_DEST_QPN",
        ),
        (with(rtr, |it| it.sq_psn = Some(psn(0))), "does not take IBV_QP_SQ_PSN"),
        (with(rtr, |it| it.qkey = Some(QKEY)), "does not take IBV_QP_QKEY"),
        (with(rtr, |it| it.path_mtu = Some(Mtu::Mtu2048)), "path_mtu 2048 is above"),
        (with(rtr, |it| it.max_dest_rd_atomic = Some(129)), "max_dest_rd_atomic is 129"),
        (with(rtr, |it| it.pkey_index = Some(1)), "pkey_index is 1"),
        (with(QpChange::default(), |it| it.port = Some(2)), "port_num is 2"),
        (with(rtr, |it| it.address = bad_gid_index), "sgid_index is 4"),
        (with(rtr, |it| it.address = to("::")), "not the address of a peer"),
        (with(rtr, |it| it.address = to("239.0.0.1")), "not the address of a peer"),
        (with(rtr, |it| it.address = to("fd00::1")), "same IP version"),
    ] {
        let error = s.modify(change).unwrap_err().to_string();
        assert!(error.contains(message), "{error}");
        assert_eq!(s.info(), before);
    }
}

#[test]
fn a_loopback_device_refuses_a_peer_beyond_loopback() {
    let adapter = Adapter::new(Config::new([127, 47, 0, 1].into(), 1));
    let error = adapter.check_address(&attributes().address).unwrap_err();
    assert!(error.to_string().contains("--addr"), "{error}");
}

#[test]
fn work_is_taken_only_in_the_states_that_allow_it() {
    let mut s = Script::new();
    for (steps, state) in [Reset, Init, Rtr].into_iter().enumerate() {
        s.add_qp(&attributes(), steps);
        assert_eq!(
            s.try_post(SendRequest::new(1, SendOp::SEND, &[])),
            Err(Error::NotReadyToSend(state))
        );
        assert_eq!(s.try_post_recv(1, &[]).is_ok(), state != Reset);
    }
}

#[test]
fn the_error_state_flushes_what_is_posted_then_and_later() {
    let mut s = Script::new();
    s.post_recv(7, 300);
    s.post_recv(8, 4);
    s.receive(0, SendFirst, FULL);
    s.post_flagged(1, SendOp::SEND, 4, SendFlags::empty());
    s.go_to(QpState::Error);
    s.post_flagged(2, SendOp::SEND, 4, SendFlags::empty());
    s.post_recv(9, 4);
    s.expect_silence();
    s.expect_completions(&[(1, Flushed), (7, Flushed), (8, Flushed), (2, Flushed), (9, Flushed)]);
    s.expect_events(&[]);
}

#[test]
fn a_reset_forgets_work_and_completions_and_can_be_connected_again() {
    let mut s = Script::new();
    s.post_recv(7, 4);
    (1..=2).for_each(|id| s.post(id, SendOp::SEND, 4));
    s.expect_numbers(0..2);
    s.receive(0, ack(1), &[]);
    s.go_to(Reset);
    assert!(s.modify(QpChange::to(QpState::Error)).is_err());
    QpChange::steps_to_rts(QpType::Rc, &attributes())
        .into_iter()
        .for_each(|step| s.modify(step).unwrap());
    s.wait(10 * TIMEOUT);
    s.expect_completions(&[]);
    s.receive(0, SEND_ONLY, &[1]);
    s.expect(0, rnr_nak(0));
    s.post(3, SendOp::SEND, 4);
    s.expect_numbers([0]);
}

#[test]
fn sqd_finishes_what_has_started_and_holds_the_rest() {
    let mut s = Script::new();
    s.post(1, SendOp::SEND, 2 * MTU);
    s.post(2, SendOp::SEND, 4);
    s.link.room = 1;
    s.expect_numbers([0]);
    s.modify(with(QpChange::to(Sqd), |it| it.notify_drained = Some(true))).unwrap();
    s.link.room = usize::MAX;
    s.expect_numbers([1]);
    let slower = with(QpChange::default(), |it| it.timeout = AckTimeout::new(20));
    assert!(s.info().draining);
    assert_eq!(s.modify(slower), Err(Error::StillDraining));
    s.expect_events(&[]);

    s.receive(1, ack(1), &[]);
    s.expect_completions(&[(1, Success)]);
    s.expect_events(&[QpEvent::SendQueueDrained]);
    s.modify(slower).unwrap();
    s.expect_silence();
    let wrong = with(QpChange::to(Rts), |it| it.current_state = Some(Rts));
    assert_eq!(s.modify(wrong), Err(Error::WrongCurrentState { assumed: Rts, actual: Sqd }));
    s.go_to(Rts);
    s.expect_numbers([2]);
    assert_eq!((s.info().attributes.sq_psn, s.info().attributes.rq_psn), (psn(3), psn(0)));
}

#[test]
fn queue_pair_numbers_keep_to_their_range_and_come_back_last() {
    let mut s = Script::with(|setup| setup.config.qp_numbers = Qpn::truncate(0)..=Qpn::truncate(5));
    let first = s.qpn;
    s.adapter.destroy_qp(s.now, first).unwrap();
    let mut numbers: Vec<_> = (0..4).map(|_| s.adapter.create_qp(s.spec).unwrap().get()).collect();
    assert_eq!(numbers[3], first.get());
    numbers.sort_unstable();
    assert_eq!(numbers, [2, 3, 4, 5]);
    assert_eq!(
        s.adapter.create_qp(s.spec),
        Err(Error::TooMany { object: Object::QueuePair, limit: 4 })
    );
}

fn with<T>(mut value: T, change: impl FnOnce(&mut T)) -> T {
    change(&mut value);
    value
}
