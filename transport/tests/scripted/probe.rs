//! The early probe after a loss that draws no NAK.

use std::time::Duration;

use crate::script::*;

const WRITE: SendOp = SendOp::Write(THERE, None);
const ROUND_TRIP: Duration = Duration::from_micros(100);

/// A requester that has timed one round trip, and sends packet 1 next.
fn timed(adjust: impl FnOnce(&mut Setup)) -> Script {
    let mut s = Script::with(|setup| {
        setup.config.probe = true;
        adjust(setup);
    });
    s.post(0, WRITE, 8);
    s.expect_numbers([0]);
    s.wait(ROUND_TRIP);
    s.receive(0, ack(1), &[]);
    s.expect_completions(&[(0, Status::Success)]);
    s
}

/// The same after it has lost packet 1 and sent it again. It sends packet 2 next.
fn after_a_loss(adjust: impl FnOnce(&mut Setup)) -> Script {
    let mut s = timed(adjust);
    s.post(0, WRITE, 8);
    s.expect_numbers([1]);
    s.receive(1, nak(NakCode::Sequence, 1), &[]);
    s.expect_numbers([1]);
    s.receive(1, ack(2), &[]);
    s.expect_completions(&[(0, Status::Success)]);
    s
}

#[test]
fn a_connection_that_has_lost_nothing_waits_for_the_timeout() {
    let mut s = timed(|_| {});
    s.post(1, WRITE, 8);
    s.expect_numbers([1]);
    s.expect_silence_for(TIMEOUT);
    s.expect_numbers([1]);
}

#[test]
fn after_a_loss_two_round_trips_of_silence_draw_a_probe_and_then_twice_as_many() {
    let mut s = after_a_loss(|_| {});
    s.post(1, WRITE, 6 * MTU);
    s.expect_numbers(2..8);
    for round_trips in [2, 4, 8] {
        s.expect_silence_for(round_trips * ROUND_TRIP);
        assert!(s.expect_numbers(2..6).iter().all(|sent| sent.header.ack_request));
    }
    s.receive(6, ack(2), &[]);
    s.expect_numbers([7]);
    s.expect_silence_for(2 * ROUND_TRIP);
    s.expect_numbers([7]);
    assert_eq!((s.counters().probes, s.counters().timeouts), (4, 0));
}

#[test]
fn probes_and_the_naks_that_they_draw_leave_the_retry_error_where_it_was() {
    const STEP: Duration = Duration::from_nanos(4096);
    let mut s = after_a_loss(|_| {});
    s.post(1, WRITE, 2 * MTU);
    let start = s.now;
    while s.info().state == QpState::Rts {
        let probes = s.counters().probes;
        s.sent();
        s.wait(STEP);
        if s.counters().probes > probes {
            s.sent();
            s.receive(2, nak(NakCode::Sequence, 2), &[]);
        }
    }
    assert_eq!(s.now - start, 3 * TIMEOUT);
    assert!(s.counters().probes > 3);
    s.expect_completions(&[(1, Status::RetryExceeded)]);
}

#[test]
fn there_is_no_probe_when_it_is_off_or_the_loss_was_long_ago() {
    let mut long_ago = after_a_loss(|_| {});
    long_ago.wait(Duration::from_secs(10));
    for mut s in [after_a_loss(|setup| setup.config.probe = false), long_ago] {
        s.post(1, WRITE, 8);
        s.expect_numbers([2]);
        s.expect_silence_for(TIMEOUT);
        s.expect_numbers([2]);
    }
}

#[test]
fn there_is_no_probe_without_a_timeout_or_with_no_retry_left() {
    let mut s = after_a_loss(|setup| setup.attributes.timeout = AckTimeout::truncate(0));
    s.post(1, WRITE, 8);
    s.expect_numbers([2]);
    s.wait(Duration::from_secs(1));
    s.expect_silence();

    let mut s = after_a_loss(|setup| setup.attributes.retry_count = Retries::truncate(1));
    s.post(1, WRITE, 8);
    s.expect_numbers([2]);
    s.receive(2, nak(NakCode::Sequence, 2), &[]);
    s.expect_numbers([2]);
    s.expect_silence_for(TIMEOUT);
    s.expect_completions(&[(1, Status::RetryExceeded)]);
}

#[test]
fn a_read_whose_last_response_is_lost_is_resumed_by_a_probe() {
    let mut s = after_a_loss(|_| {});
    s.post(1, SendOp::Read(THERE), 2 * MTU);
    s.expect_numbers([2]);
    s.receive(2, ReadResponseFirst(aeth(3)), FULL);
    s.expect_silence_for(2 * ROUND_TRIP);
    s.expect(3, ReadRequest(there(MTU, MTU)));
}
