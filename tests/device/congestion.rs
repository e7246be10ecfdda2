//! DCQCN on real sockets, with a fault rule for the marks.

use std::time::{Duration, Instant};

use softib::verbs::*;
use softib::{Dcqcn, Rate};

use crate::rig::*;

/// A device that stays at 50 Mbit/s after a CNP.
fn slow_to_recover() -> Rig {
    let mut dcqcn = Dcqcn::default();
    (dcqcn.line_rate, dcqcn.increase_interval) = (Rate::megabits(100), Duration::MAX);
    Rig::with(|config| config.dcqcn = Some(dcqcn))
}

#[test]
fn one_mark_paces_whichever_end_sends_the_data() {
    for is_read in [false, true] {
        let (a, b) = (slow_to_recover(), slow_to_recover());
        let (qp, peer) = a.connect(&b, QpType::Rc);
        let (here, there) = (a.filled(256 << 10), b.filled(256 << 10));
        let (op, sender, receiver) = match is_read {
            false => (SendOp::Write(there.remote(), None), &qp, &peer),
            true => (SendOp::Read(there.remote()), &peer, &qp),
        };
        receiver.device().set_faults(&"ecn,dir=in,nth=1".parse().unwrap()).unwrap();
        let time = || {
            let start = Instant::now();
            qp.post_send(&SendRequest::new(1, op, &whole(&here))).unwrap();
            a.expect_successes(1);
            start.elapsed()
        };
        time();
        // 256 KiB take 42 ms, and load can only add to that.
        assert!(time() > Duration::from_millis(35));
        assert_eq!(sender.rate_limit().unwrap(), Some(Rate::megabits(50)));
        assert_eq!(receiver.rate_limit().unwrap(), None);
        let (sent, received) = (sender.counters().unwrap(), receiver.counters().unwrap());
        assert_eq!(
            (received.ecn_marked_packets, received.cnps_sent, sent.cnps_received),
            (1, 1, 1)
        );
        assert_eq!(sent.retransmitted_packets, 0);
    }
}

#[test]
fn the_variable_turns_it_off_or_is_refused() {
    let read =
        |text: &str| Config::from_variables(|it| (it == "SOFTIB_DCQCN").then(|| text.into()));
    assert_eq!(read("").unwrap().dcqcn, Config::default().dcqcn);
    assert_eq!(read("off").unwrap().dcqcn, None);
    assert!(read("gian=1").unwrap_err().to_string().contains("did you mean `gain`?"));
}
