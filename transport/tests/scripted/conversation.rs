//! ACKs that wait for the program's reply.

use std::time::Duration;

use crate::script::*;

const WRITE: SendOp = SendOp::Write(THERE, None);
const DELAY: Duration = Duration::from_micros(50);
const HABIT: i32 = 16;

/// The peer's message `n`.
fn hear(s: &mut Script, n: i32) {
    s.receive(n, WriteOnly(s.here(0, 4), None), b"ping");
}

/// Replies to the first [`HABIT`] messages after `pause`, and sees each acknowledged at once.
fn acquainted(delay: Duration, pause: Duration) -> Script {
    let mut s = Script::with(|setup| setup.config.ack_delay = delay);
    for n in 0..HABIT {
        hear(&mut s, n);
        s.expect(n, ack(n as u32 + 1));
        s.wait(pause);
        s.post(0, WRITE, 4);
        s.expect_numbers([n]);
        s.receive(n, ack(0), &[]);
        s.expect_completions(&[(0, Status::Success)]);
    }
    s
}

fn holding() -> Script {
    let mut s = acquainted(DELAY, DELAY / 2);
    hear(&mut s, HABIT);
    s.expect_silence();
    s
}

#[test]
fn once_replies_are_a_habit_the_ack_follows_the_reply() {
    let mut s = holding();
    s.post(1, WRITE, 4);
    s.expect(HABIT, WriteOnly(there(0, 4), None));
    s.expect(HABIT, ack(17));
}

#[test]
fn no_ack_waits_for_a_slow_program_or_on_a_plain_nic() {
    for mut s in [acquainted(DELAY, DELAY), acquainted(Duration::ZERO, Duration::ZERO)] {
        hear(&mut s, HABIT);
        s.expect(HABIT, ack(17));
    }
}

#[test]
fn without_a_reply_the_ack_goes_after_the_delay_and_the_habit_is_broken() {
    let mut s = holding();
    s.expect_silence_for(DELAY);
    s.expect(HABIT, ack(17));
    hear(&mut s, HABIT + 1);
    s.expect(HABIT + 1, ack(18));
}

#[test]
fn a_second_message_or_a_duplicate_is_acknowledged_at_once() {
    for (n, msn) in [(HABIT + 1, 18), (HABIT, 17)] {
        let mut s = holding();
        hear(&mut s, n);
        s.expect(n, ack(msn));
    }
}

#[test]
fn the_ack_goes_out_however_the_queue_pair_ends() {
    let endings: [fn(&mut Script); 4] = [
        |s| s.go_to(QpState::Error),
        |s| s.go_to(QpState::Reset),
        |s| s.adapter.destroy_qp(s.now, s.qpn).unwrap(),
        |s| s.adapter.part(),
    ];
    for end in endings {
        let mut s = holding();
        end(&mut s);
        s.expect(HABIT, ack(17));
        s.expect_silence();
    }
}
