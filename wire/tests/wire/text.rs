//! How packets and their parts read in logs and explanations.

use softib_wire::Operation::*;
use softib_wire::cm::{CommId, PortSpace, ServiceId, SidrStatus};
use softib_wire::*;

#[test]
fn a_header_is_one_line_with_the_fields_that_it_has() {
    let header =
        |service, operation| Header::new(service, operation, Qpn::truncate(0x11), Psn::truncate(7));
    let (addr, rkey) = (0x1000, Key(0xabcd));
    let answer = |syndrome| Acknowledge(Aeth { syndrome, msn: Msn::default() });
    let datagram = Service::Ud(Deth { qkey: QKey(5), src_qp: Qpn::truncate(0x22) });
    for (service, operation, name, rest) in [
        (Service::Rc, SendFirst, "RC_SEND_FIRST", ""),
        (Service::Cnp, Cnp([0; 16]), "CNP", ""),
        (Service::Cnp, SendFirst, "INVALID", ""),
        (
            Service::Uc,
            WriteOnly(Reth { addr, rkey, len: 8 }, Some(Immediate(9))),
            "UC_WRITE_ONLY_WITH_IMMEDIATE",
            " addr 0x1000 rkey 0x0000abcd len 8 immediate 0x00000009",
        ),
        (datagram, SendOnly(Trailer::None), "UD_SEND_ONLY", " from qp 0x000022 qkey 0x00000005"),
        (
            Service::Rc,
            SendLast(Trailer::Invalidate(rkey)),
            "RC_SEND_LAST_WITH_INVALIDATE",
            " invalidate 0x0000abcd",
        ),
        (
            Service::Rc,
            FetchAdd(AtomicEth { addr, rkey, swap_add: 1, compare: 0 }),
            "RC_FETCH_ADD",
            " addr 0x1000 rkey 0x0000abcd",
        ),
        (
            Service::Xrc(None),
            answer(Syndrome::Nak(NakCode::RemoteAccess)),
            "XRC_ACKNOWLEDGE",
            " NAK (remote access error)",
        ),
        (
            Service::Rc,
            answer(Syndrome::RnrNak(RnrTimer::truncate(12))),
            "RC_ACKNOWLEDGE",
            " RNR NAK (640µs)",
        ),
    ] {
        let line = format!("{name} qp 0x000011 psn 0x000007{rest}");
        assert_eq!(header(service, operation).to_string(), line);
    }
    let flagged = Header { solicited: true, ack_request: true, ..header(Service::Rc, SendFirst) };
    assert!(flagged.to_string().ends_with(" solicited ackreq"));
}

#[test]
fn an_error_names_its_part() {
    assert_eq!(ParseError::Truncated(Part::Reth).to_string(), "the packet ends inside its RETH");
}

#[test]
fn numbers_read_as_their_users_know_them() {
    assert_eq!(Mtu::Mtu1024.to_string(), "1024");
    assert_eq!(CommId(0xab).to_string(), "0x000000ab");
    assert_eq!(ServiceId::new(PortSpace::Tcp, 7174).to_string(), "TCP port 7174");
    assert_eq!(ServiceId(7).to_string(), "service 0x0000000000000007");
    assert_eq!(SidrStatus(99).to_string(), "unknown (99)");
}

#[test]
fn debug_output_is_as_short_as_the_display() {
    let gid = Gid::from(std::net::IpAddr::from([10, 0, 0, 1]));
    assert_eq!(format!("{gid:?}"), "::ffff:10.0.0.1");
    assert_eq!(format!("{:?}", Opcode::new(4).unwrap()), "RC_SEND_ONLY");
}
