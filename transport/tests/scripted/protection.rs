//! Keys, rights and memory windows.

use Status::{Success, WindowBind};

use crate::script::*;

/// Has the peer try each operation on eight bytes, each on a fresh queue pair, and returns the
/// reason for which all of them were refused.
#[track_caller]
fn refusals(s: &mut Script, addr: u64, rkey: Key) -> Vec<AccessError> {
    let reth = Reth { addr, rkey, len: 8 };
    let add = FetchAdd(AtomicEth { addr, rkey, swap_add: 1, compare: 0 });
    let requests =
        [(WriteOnly(reth, None), 8), (ReadRequest(reth), 0), (add, 0), (AtomicWrite(reth), 8)];
    let refuse = |(request, len)| {
        s.add_qp(&attributes(), 3);
        s.receive(0, request, &FULL[..len]);
        s.expect(0, nak(NakCode::RemoteAccess, 0));
        s.expect_events(&[QpEvent::AccessViolation]);
        assert!(s.is_untouched());
        let Incident::Refused(Violation::Access(error)) = s.last_incident() else {
            panic!("the wrong incident")
        };
        error
    };
    requests.map(refuse).to_vec()
}

#[test]
fn a_key_must_be_known_current_and_of_the_domain() {
    let mut s = Script::new();
    let other_pd = s.adapter.alloc_pd().unwrap();
    let (foreign, stale) =
        (s.register(other_pd, Access::all()), s.register(s.spec.pd, Access::all()));
    s.adapter.deregister(stale).unwrap();
    let retagged = s.key.next_tag();
    assert_eq!(refusals(&mut s, BASE, retagged), [AccessError::Unknown(retagged); 4]);
    assert_eq!(refusals(&mut s, BASE, stale), [AccessError::Stale(stale); 4]);
    assert_eq!(refusals(&mut s, BASE, foreign), [AccessError::OtherDomain(foreign); 4]);
}

#[test]
fn each_operation_needs_its_own_right() {
    let mut s = Script::new();
    let granted = Access::LOCAL_WRITE | Access::MW_BIND;
    let key = s.register(s.spec.pd, granted);
    let needed =
        [Access::REMOTE_WRITE, Access::REMOTE_READ, Access::REMOTE_ATOMIC, Access::REMOTE_WRITE];
    assert_eq!(
        refusals(&mut s, BASE, key),
        needed.map(|needed| AccessError::MissingRight { key, needed, granted })
    );
}

#[test]
fn no_byte_outside_a_region_is_reached() {
    let mut s = Script::new();
    let terms = Registration::new(s.spec.pd, BASE + 1, 22, Access::all());
    let key = s.adapter.register(terms, Box::new(s.memory.clone())).unwrap();
    for addr in [0, BASE, BASE + 16, BASE + 24, u64::MAX - 7] {
        let error = AccessError::OutOfBounds { key, addr, len: 8, start: BASE + 1, size: 22 };
        assert_eq!(refusals(&mut s, addr, key), [error; 4]);
    }
}

#[test]
fn a_write_that_would_run_past_the_end_is_refused_at_its_first_packet() {
    let mut s = Script::new();
    s.receive(0, WriteFirst(s.here(SIZE - MTU, MTU + 1)), FULL);
    s.expect(0, nak(NakCode::RemoteAccess, 0));
    assert!(s.is_untouched());
}

#[test]
fn memory_that_faults_is_an_access_error() {
    let mut s = Script::new();
    let terms = Registration::new(s.spec.pd, 0, 64, Access::all());
    let key = s.adapter.register(terms, Box::new(Buffer::zeroed(0))).unwrap();
    s.receive(0, WriteOnly(Reth { addr: 0, rkey: key, len: 4 }, None), &FULL[..4]);
    s.expect(0, nak(NakCode::RemoteAccess, 0));
    assert_eq!(s.last_incident(), Incident::Refused(Violation::Access(AccessError::Fault(key))));
}

#[test]
fn a_registration_must_make_sense() {
    let mut s = Script::new();
    let mut register = |addr, len, access| {
        s.adapter
            .register(Registration::new(s.spec.pd, addr, len, access), Box::new(Buffer::zeroed(0)))
    };
    for access in [Access::REMOTE_WRITE, Access::REMOTE_ATOMIC] {
        assert_eq!(register(0, 1, access), Err(Error::NeedsLocalWrite(access)));
    }
    assert_eq!(
        register(2, u64::MAX, Access::empty()),
        Err(Error::RangeWraps { addr: 2, len: u64::MAX })
    );
}

#[test]
fn reregistration_changes_rights_range_and_memory_under_one_key() {
    let mut s = Script::new();
    let terms = Registration::new(s.spec.pd, 8, 3, Access::REMOTE_READ);
    s.adapter.reregister(s.key, terms, Box::new(Buffer::from(b"new".to_vec()))).unwrap();
    let reth = Reth { addr: 8, rkey: s.key, len: 3 };
    s.receive(0, ReadRequest(reth), &[]);
    assert_eq!(s.expect(0, ReadResponseOnly(aeth(1))).payload, b"new");
    s.receive(1, WriteOnly(reth, None), b"old");
    s.expect(1, nak(NakCode::RemoteAccess, 1));
}

/// A window, and a binding of it to 16 readable bytes at offset 100.
fn window(s: &mut Script, window_type: WindowType) -> Binding {
    let rkey = s.adapter.alloc_window(s.spec.pd, window_type).unwrap().next_tag();
    Binding {
        rkey,
        region: s.key,
        addr: BASE + 100,
        len: 16,
        access: Access::REMOTE_READ,
        zero_based: false,
    }
}

#[track_caller]
fn run_locally(s: &mut Script, op: SendOp, status: Status) {
    s.post(1, op, 0);
    s.expect_silence();
    s.expect_completions(&[(1, status)]);
}

#[test]
fn a_window_lends_only_its_range_and_rights() {
    let mut s = Script::new();
    let binding = window(&mut s, WindowType::One);
    let rkey = binding.rkey;
    run_locally(&mut s, SendOp::Bind(binding), Success);
    s.add_qp(&attributes(), 3);
    s.receive(0, ReadRequest(Reth { addr: BASE + 104, rkey, len: 12 }), &[]);
    assert_eq!(s.expect(0, ReadResponseOnly(aeth(1))).payload, pattern(104, 12));
    let errors = refusals(&mut s, BASE + 112, rkey);
    assert!(matches!(
        errors[..2],
        [AccessError::MissingRight { .. }, AccessError::OutOfBounds { .. }]
    ));

    assert!(s.adapter.has_windows(s.key));
    s.add_qp(&attributes(), 3);
    run_locally(
        &mut s,
        SendOp::Bind(Binding { rkey: rkey.next_tag(), len: 0, ..binding }),
        Success,
    );
    assert!(!s.adapter.has_windows(s.key));
    assert_eq!(refusals(&mut s, BASE + 104, rkey), [AccessError::Stale(rkey); 4]);
}

#[test]
fn a_type_two_window_serves_its_own_queue_pair_until_the_peer_invalidates_it() {
    let mut s = Script::new();
    let binding =
        Binding { zero_based: true, access: Access::REMOTE, ..window(&mut s, WindowType::Two) };
    let (key, owner) = (binding.rkey, s.qpn);
    run_locally(&mut s, SendOp::Bind(binding), Success);
    assert_eq!(refusals(&mut s, 0, key), [AccessError::OtherQp { key, owner }; 4]);

    s.qpn = owner;
    s.receive(0, ReadRequest(Reth { addr: 1, rkey: key, len: 3 }), &[]);
    assert_eq!(s.expect(0, ReadResponseOnly(aeth(1))).payload, pattern(101, 3));
    s.post_recv(7, 0);
    s.receive(1, SendOnly(Trailer::Invalidate(key)), &[]);
    assert_eq!(s.expect_completions(&[(7, Success)])[0].trailer, Trailer::Invalidate(key));
    s.receive(2, ReadRequest(Reth { addr: 1, rkey: key, len: 3 }), &[]);
    s.expect(2, nak(NakCode::RemoteAccess, 2));
}

#[test]
fn a_bind_happens_once_and_completes_in_its_turn() {
    let mut s = Script::new();
    let binding = window(&mut s, WindowType::Two);
    s.post(1, SendOp::SEND, 4);
    s.post(2, SendOp::Bind(binding), 0);
    s.post(3, SendOp::SEND, 4);
    s.expect_numbers(0..2);
    s.wait(TIMEOUT);
    s.expect_numbers(0..2);
    s.expect_completions(&[]);
    s.receive(1, ack(2), &[]);
    s.expect_completions(&[(1, Success), (2, Success), (3, Success)]);

    run_locally(&mut s, SendOp::Invalidate(binding.rkey), Success);
    run_locally(&mut s, SendOp::Bind(binding), Success);
    run_locally(&mut s, SendOp::Bind(binding), WindowBind);
}

#[test]
fn a_bad_bind_or_invalidate_fails() {
    let mut s = Script::new();
    let (one, two) = (window(&mut s, WindowType::One), window(&mut s, WindowType::Two));
    let (unbindable, read_only) =
        (s.register(s.spec.pd, Access::REMOTE_READ), s.register(s.spec.pd, Access::MW_BIND));
    for op in [
        SendOp::Bind(Binding { zero_based: true, ..one }),
        SendOp::Bind(Binding { len: 0, ..two }),
        SendOp::Bind(Binding { len: SIZE.into(), ..two }),
        SendOp::Bind(Binding { rkey: s.key, ..two }),
        SendOp::Bind(Binding { region: unbindable, ..two }),
        SendOp::Bind(Binding { region: read_only, access: Access::REMOTE_WRITE, ..two }),
        SendOp::Invalidate(one.rkey),
        SendOp::Invalidate(two.rkey),
        SendOp::Invalidate(s.key),
    ] {
        s.add_qp(&attributes(), 3);
        run_locally(&mut s, op, WindowBind);
    }
}

#[test]
fn deregistration_unbinds_windows() {
    let mut s = Script::new();
    let binding = window(&mut s, WindowType::One);
    run_locally(&mut s, SendOp::Bind(binding), Success);
    s.adapter.deregister(s.key).unwrap();
    assert_eq!(refusals(&mut s, BASE + 104, binding.rkey).len(), 4);
    assert_eq!(s.adapter.dealloc_window(binding.rkey), Ok(()));
}
