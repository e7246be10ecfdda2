//! UC, UD and multicast.

use std::net::IpAddr;
use std::time::Duration;

use Status::{Flushed, LocalLength, LocalProtection, Success};
use softib_wire::Deth;

use crate::script::*;

fn datagram<'a>(id: u64, sges: &'a [Sge], qkey: QKey) -> SendRequest<'a> {
    SendRequest::new(id, SendOp::SEND, sges).to(Destination {
        address: attributes().address,
        qpn: PEER_QP,
        qkey,
    })
}

#[test]
fn uc_completes_on_sending_and_never_asks_for_an_ack_or_repeats() {
    let mut s = Script::of_type(QpType::Uc);
    s.post(1, SendOp::Write(THERE, None), MTU + 1);
    let sent = s.expect_numbers(0..2);
    assert!(sent.iter().all(|sent| sent.header.service == Service::Uc && !sent.header.ack_request));
    s.expect_completions(&[(1, Success)]);
    s.wait(Duration::from_secs(1));
    s.expect_silence();
}

#[test]
fn a_gap_on_uc_costs_only_its_own_message() {
    let mut s = Script::of_type(QpType::Uc);
    (7..=8).for_each(|id| s.post_recv(id, 1000));
    s.receive(0, SendFirst, FULL);
    s.receive(2, SendMiddle, FULL);
    s.receive(1, SendMiddle, FULL);
    s.receive(3, SEND_LAST, &[1]);
    s.receive(4, SEND_ONLY, &[2; 5]);
    s.receive(5, SendFirst, FULL);
    s.receive(9, SendFirst, FULL);
    s.receive(10, SEND_LAST, &[3]);
    let done = s.expect_completions(&[(7, Success), (8, Success)]);
    assert_eq!([done[0].len, done[1].len], [5, 257]);
    assert_eq!(s.counters().dropped("out_of_sequence"), 3);
    s.expect_silence();
}

#[test]
fn uc_drops_a_bad_request_and_goes_on() {
    let mut s = Script::of_type(QpType::Uc);
    s.receive(0, SEND_ONLY, &[1]);
    s.post_recv(7, 4);
    s.receive(1, WriteOnly(s.here(SIZE, 1), Some(Immediate(1))), &[1]);
    assert!(s.is_untouched());
    s.receive(2, SEND_ONLY, &[1]);
    s.expect_completions(&[(7, Success)]);
    s.expect_silence();
    assert_eq!(
        (s.counters().dropped("no_receive"), s.counters().dropped("invalid_request")),
        (1, 1)
    );
}

#[test]
fn a_failed_send_stops_only_the_send_queue() {
    let mut s = Script::of_type(QpType::Uc);
    s.post_recv(7, 4);
    s.post(1, SendOp::SEND, SIZE + 1);
    s.post(2, SendOp::SEND, 4);
    s.expect_silence();
    s.post(3, SendOp::SEND, 4);
    s.receive(0, SEND_ONLY, &[1]);
    s.expect_completions(&[(1, LocalProtection), (2, Flushed), (3, Flushed), (7, Success)]);
    assert_eq!(s.info().state, QpState::Sqe);
    s.go_to(QpState::Rts);
    s.post(4, SendOp::SEND, 4);
    s.expect_numbers([0]);
}

#[test]
fn each_service_refuses_the_operations_that_it_lacks() {
    let invalidating = SendOp::Send(Trailer::Invalidate(Key(1)));
    for (qp_type, op) in [
        (QpType::Uc, SendOp::Read(THERE)),
        (QpType::Uc, SendOp::FetchAdd(THERE, 1)),
        (QpType::Uc, invalidating),
        (QpType::Ud, SendOp::Write(THERE, None)),
        (QpType::Ud, invalidating),
    ] {
        let result = Script::of_type(qp_type).try_post(SendRequest::new(1, op, &[]));
        assert!(matches!(result, Err(Error::UnsupportedOperation { .. })), "{op:?} on {qp_type}");
    }
    let nowhere = Script::of_type(QpType::Ud).try_post(SendRequest::new(1, SendOp::SEND, &[]));
    assert_eq!(nowhere, Err(Error::NoDestination));
}

#[test]
fn a_datagram_carries_its_q_key_or_for_a_controlled_one_the_queue_pairs() {
    let mut s = Script::of_type(QpType::Ud);
    for (n, (given, qkey)) in (0..).zip([(QKey(5), QKey(5)), (QKey(0x8000_0005), QKEY)]) {
        s.try_post(datagram(1, &[s.sge(0, 4096)], given)).unwrap();
        assert_eq!(
            s.expect(n, SEND_ONLY).header.service,
            Service::Ud(Deth { qkey, src_qp: s.qpn })
        );
    }
    s.try_post(datagram(2, &[s.sge(0, 4097)], QKEY)).unwrap();
    s.expect_silence();
    s.expect_completions(&[(1, Success), (1, Success), (2, LocalLength)]);
}

#[test]
fn a_datagram_lands_after_its_grh_if_the_q_key_is_right_and_it_fits() {
    let mut s = Script::of_type(QpType::Ud);
    (7..=8).for_each(|id| s.post_recv(id, 45));
    let service = Service::Ud(Deth { qkey: QKey(5), src_qp: PEER_QP });
    s.receive_header(Header { service, ..s.header(0, SEND_ONLY) }, b"wrong");
    assert_eq!(s.counters().dropped("wrong_qkey"), 1);

    s.receive(77, SEND_ONLY, b"hello");
    let done = s.expect_completions(&[(7, Success)])[0];
    assert_eq!((done.len, done.src_qp), (45, Some(PEER_QP)));
    assert_eq!(s.bytes(0, 45), [&envelope(PEER, LOCAL).grh(32)[..], b"hello"].concat());
    s.receive(78, SEND_ONLY, b"hello!");
    s.expect_completions(&[(8, LocalLength)]);
    s.expect_silence();
}

#[test]
fn every_member_of_a_group_gets_a_copy() {
    let mut s = Script::of_type(QpType::Ud);
    let group = IpAddr::from([239, 1, 1, 1]);
    assert_eq!(
        s.adapter.attach_multicast(s.qpn, PEER.into()),
        Err(Error::NotMulticast(PEER.into()))
    );
    let members = [7, 8].map(|id| {
        s.add_qp(&attributes(), 3);
        (0..2).for_each(|_| s.post_recv(id, 44));
        (0..2).for_each(|_| s.adapter.attach_multicast(s.qpn, group.into()).unwrap());
        s.qpn
    });
    let header = Header { dest_qp: Qpn::MULTICAST, ..s.header(0, SEND_ONLY) };
    s.receive_via(&envelope(PEER, group), header, b"all");
    s.expect_completions(&[(7, Success), (8, Success)]);

    assert_eq!(s.adapter.destroy_qp(s.now, s.qpn), Err(Error::InUse(Object::QueuePair)));
    members.into_iter().for_each(|qpn| s.adapter.detach_multicast(qpn, group.into()).unwrap());
    s.receive_via(&envelope(PEER, group), header, b"none");
    assert_eq!(s.adapter.counters().dropped("not_subscribed"), 1);
}

#[test]
fn unacknowledged_packets_wait_while_the_link_does_not_admit_them() {
    let mut s = Script::of_type(QpType::Uc);
    s.link.admits = false;
    s.post(1, SendOp::SEND, 4);
    s.expect_silence();
    s.expect_completions(&[]);
    s.link.admits = true;
    s.expect_silence_for(Duration::from_micros(100));
    s.expect_numbers([0]);
}
