//! The mistakes that only a strict adapter reports.

use Status::{Flushed, Success};

use crate::script::*;

fn strict() -> Script {
    Script::with(|setup| setup.config.strict = true)
}

#[test]
fn a_buffer_is_the_adapters_until_its_completion_is_polled() {
    let changed = Misuse::BufferChanged { id: 2, kind: WorkKind::Send, addr: BASE, len: 4 };
    for (mut s, expected) in [(strict(), &[Incident::Misuse(changed)][..]), (Script::new(), &[])] {
        s.post(1, SendOp::SEND, 2);
        s.post(2, SendOp::SEND, 4);
        s.expect_numbers(0..2);
        s.receive(1, ack(2), &[]);
        assert_eq!(s.adapter.poll_cq(s.spec.send_cq).unwrap().id, 1);
        s.memory.write(0, b"soon").unwrap();
        s.expect_completions(&[(2, Success)]);
        assert_eq!(s.incidents(), expected);
    }
}

#[test]
fn a_read_may_change_its_buffer_and_so_may_the_program_after_a_flush() {
    let mut s = strict();
    s.post(1, SendOp::Read(THERE), 4);
    s.post(2, SendOp::SEND, 4);
    s.expect_numbers(0..2);
    s.receive(0, ReadResponseOnly(aeth(1)), b"read");
    s.go_to(QpState::Error);
    s.expect_completions(&[(1, Success), (2, Flushed)]);
    assert_eq!(s.incidents(), []);
}

#[test]
fn a_region_is_in_use_while_a_request_names_it() {
    let sent = |s: &mut Script| {
        s.post(7, SendOp::SEND, 4);
        s.expect_numbers([0]);
    };
    let unpolled = |s: &mut Script| {
        sent(s);
        s.receive(0, ack(1), &[]);
    };
    let posted = |s: &mut Script| s.post_recv(7, SIZE);
    let filling = |s: &mut Script| {
        posted(s);
        s.receive(0, SendFirst, FULL);
    };
    for (user, kind) in [
        (&sent as &dyn Fn(&mut Script), WorkKind::Send),
        (&unpolled, WorkKind::Send),
        (&posted, WorkKind::Recv),
        (&filling, WorkKind::Recv),
    ] {
        let mut s = strict();
        user(&mut s);
        let unused = s.register(s.spec.pd, Access::empty());
        [unused, s.key].into_iter().for_each(|key| s.adapter.deregister(key).unwrap());
        let misuse = Misuse::RegionInUse { key: s.key, id: 7, kind };
        assert_eq!(s.incidents(), [Incident::Misuse(misuse)]);
    }
}
