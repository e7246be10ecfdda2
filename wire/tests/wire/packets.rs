//! Every opcode, every way of being malformed, and the numbers in the headers.

use std::net::IpAddr;
use std::time::Duration;

use softib_wire::*;

/// A packet with every reserved field zero, and `len` bytes after its BTH.
fn bytes(opcode: u8, len: usize) -> Vec<u8> {
    let mut bytes = vec![opcode, 0x40, 0xff, 0xff, 0, 0, 0, 0x11, 0x80, 0, 0, 7];
    bytes.extend((0..len).map(|i| if i % 4 == 0 { 0 } else { i as u8 }));
    bytes
}

/// The length of the extension headers of each opcode that exists.
fn extension_len(opcode: u8) -> Option<usize> {
    let operation = match opcode & 0x1f {
        0x00..=0x02 | 0x04 | 0x07 | 0x08 | 0x0e => 0,
        0x03 | 0x05 | 0x09 | 0x0d | 0x0f..=0x11 | 0x16 | 0x17 => 4,
        0x12 => 12,
        0x06 | 0x0a | 0x0c | 0x1d => 16,
        0x0b | 0x1c => 20,
        0x13 | 0x14 => 28,
        _ => return None,
    };
    match opcode {
        0x00..=0x2b | 0xad..=0xb2 => Some(operation),
        0x64 | 0x65 => Some(8 + operation),
        0x81 => Some(16),
        0xa0..=0xbf => Some(4 + operation),
        _ => None,
    }
}

#[test]
fn every_opcode_parses_and_emits_or_is_unknown() {
    for opcode in 0..=255 {
        let Some(len) = extension_len(opcode) else {
            assert_eq!(Packet::parse(&bytes(opcode, 64)), Err(ParseError::UnknownOpcode(opcode)));
            continue;
        };
        let original = bytes(opcode, len);
        let packet = Packet::parse(&original).unwrap();
        assert_eq!(packet.payload, []);
        assert_eq!(packet.header.opcode().unwrap().get(), opcode);
        let mut emitted = vec![0xaa; original.len()];
        assert_eq!(packet.emit(&mut emitted), Ok(original.len()));
        assert_eq!(emitted, original);
        assert_eq!(packet.emit(&mut emitted[1..]), Err(EmitError::BufferTooShort(original.len())));
        for cut in 0..original.len() {
            assert!(matches!(Packet::parse(&original[..cut]), Err(ParseError::Truncated(_))));
        }
    }
}

#[test]
fn a_truncation_names_the_header_that_is_cut() {
    use Part::*;
    assert_eq!(Packet::parse(&[4; 11]), Err(ParseError::Truncated(Bth)));
    for (opcode, len, part) in [
        (0x64, 4, Deth),
        (0xa4, 0, Xrceth),
        (0x1c, 0, Feth),
        (0x0a, 12, Reth),
        (0x13, 24, AtomicEth),
        (0x11, 0, Aeth),
        (0x12, 8, AtomicAckEth),
        (0x0b, 16, Immediate),
        (0x17, 0, Ieth),
        (0x81, 12, CnpReserved),
    ] {
        assert_eq!(Packet::parse(&bytes(opcode, len)), Err(ParseError::Truncated(part)));
    }
}

#[test]
fn each_malformation_has_its_own_error() {
    let error = |opcode, len, patch: &[(usize, u8)]| {
        let mut bytes = bytes(opcode, len);
        patch.iter().for_each(|&(at, value)| bytes[at] = value);
        Packet::parse(&bytes).unwrap_err()
    };
    assert_eq!(error(0x04, 0, &[(1, 0x41)]), ParseError::UnknownVersion(1));
    assert_eq!(error(0x04, 5, &[]), ParseError::Misaligned(5));
    assert_eq!(error(0x04, 0, &[(1, 0x20)]), ParseError::PaddingWithoutPayload(2));
    assert_eq!(error(0x04, 4100, &[]), ParseError::Oversized(4100));
    assert_eq!(error(0x11, 4, &[(12, 0x65)]), ParseError::ReservedSyndrome(0x65));
    let opcode = Opcode::new(0x11).unwrap();
    assert_eq!(error(0x11, 8, &[]), ParseError::UnexpectedPayload { opcode, len: 4 });
}

#[test]
fn what_has_no_encoding_is_not_emitted() {
    let emit = |service, operation, payload: &[u8]| {
        let header = Header::new(service, operation, Qpn::default(), Psn::default());
        Packet::new(header, payload).emit(&mut [0; 8192])
    };
    let read = Operation::ReadRequest(Reth { addr: 0, rkey: Key(0), len: 0 });
    let ack = Operation::Acknowledge(Aeth::ack(Msn::default()));
    assert_eq!(emit(Service::Uc, read, &[]), Err(EmitError::NoSuchOpcode));
    assert_eq!(emit(Service::Cnp, read, &[]), Err(EmitError::NoSuchOpcode));
    assert_eq!(emit(Service::Uc, Operation::Cnp([0; 16]), &[]), Err(EmitError::NoSuchOpcode));
    assert_eq!(emit(Service::Xrc(None), read, &[]), Err(EmitError::NoSuchOpcode));
    assert_eq!(emit(Service::Xrc(Some(Srqn::default())), ack, &[]), Err(EmitError::NoSuchOpcode));
    assert_eq!(emit(Service::Rc, read, &[1]), Err(EmitError::Payload(1)));
    assert_eq!(emit(Service::Rc, Operation::SendFirst, &[0; 4097]), Err(EmitError::Payload(4097)));
}

#[test]
fn random_bytes_are_refused_or_round_trip() {
    let mut rng = fastrand::Rng::with_seed(4791);
    let mut parsed = 0;
    for _ in 0..100_000 {
        let mut bytes: Vec<u8> = (0..12 + 4 * rng.usize(..12)).map(|_| rng.u8(..)).collect();
        bytes[1] &= 0xf0;
        let Ok(packet) = Packet::parse(&bytes) else { continue };
        let mut emitted = vec![0xaa; bytes.len()];
        assert_eq!(packet.emit(&mut emitted), Ok(bytes.len()));
        assert_eq!(emitted[..12], bytes[..12], "the BTH keeps its flags and reserved bits");
        assert_eq!(Packet::parse(&emitted), Ok(packet));
        parsed += 1;
    }
    assert!(parsed > 5_000);
}

#[test]
fn psns_wrap() {
    let last = Psn::truncate(0xff_ffff);
    assert_eq!([0xff_ffff, 1 << 24].map(Psn::new), [Some(last), None]);
    assert_eq!(last.plus(3).get(), 2);
    assert_eq!(last.plus(3).since(last), 3);
    assert_eq!(last.plus(3).minus(3), last);
    assert!(last.precedes(last.plus(1)) && last.precedes(last.plus(Psn::WINDOW)));
    assert!(!last.precedes(last) && !last.precedes(last.plus(Psn::WINDOW + 1)));
    assert_eq!(Msn::truncate(0xff_ffff).next().get(), 0);
}

#[test]
fn rnr_timers_have_the_standard_values() {
    let micros = [
        655_360, 10, 20, 30, 40, 60, 80, 120, 160, 240, 320, 480, 640, 960, 1280, 1920, 2560, 3840,
        5120, 7680, 10_240, 15_360, 20_480, 30_720, 40_960, 61_440, 81_920, 122_880, 163_840,
        245_760, 327_680, 491_520,
    ];
    for (code, micros) in (0..).zip(micros) {
        assert_eq!(RnrTimer::new(code).unwrap().duration(), Duration::from_micros(micros));
    }
    assert_eq!(RnrTimer::new(32), None);
}

#[test]
fn every_syndrome_keeps_its_byte_or_is_reserved() {
    for byte in 0..=255 {
        let is_defined = matches!(byte, 0x00..=0x3f | 0x60..=0x64);
        assert_eq!(Syndrome::from_byte(byte).map(Syndrome::to_byte), is_defined.then_some(byte));
    }
}

#[test]
fn credits_and_rnr_timers_have_five_bits() {
    assert_eq!([31, 32, 33].map(|it| Credits::new(it).map(Credits::code)), [Some(31), None, None]);
    assert_eq!(RnrTimer::truncate(0x2c).code(), 0x0c);
}

#[test]
fn a_message_takes_a_packet_for_each_mtu_and_at_least_one() {
    assert_eq!([0, 1, 256, 257, 1024].map(|len| Mtu::Mtu256.packets(len)), [1, 1, 1, 2, 4]);
}

#[test]
fn an_mtu_is_found_by_its_exact_size() {
    assert_eq!([1024, 1500].map(Mtu::from_bytes), [Some(Mtu::Mtu1024), None]);
}

#[test]
fn a_packet_knows_its_place_in_its_message() {
    let (reth, aeth) = (Reth { addr: 0, rkey: Key(0), len: 0 }, Aeth::ack(Msn::default()));
    for (index, count, position, starts, ends) in [
        (0, 1, Position::Only, true, true),
        (0, 3, Position::First, true, false),
        (1, 3, Position::Middle, false, false),
        (2, 3, Position::Last, false, true),
    ] {
        assert_eq!(Position::of(index, count), position);
        assert_eq!((position.starts(), position.ends()), (starts, ends));
        let operations = [
            Operation::send(position, Trailer::None),
            Operation::write(position, reth, None),
            Operation::read_response(position, aeth),
        ];
        assert_eq!(operations.map(|it| it.position()), [position; 3]);
        assert_eq!(operations.map(|it| it.is_response()), [false, false, true]);
    }
}

#[test]
fn a_key_is_an_index_and_a_tag_that_wraps_by_itself() {
    let key = Key::from_parts(0x12_3456, 0xff);
    assert_eq!((key.0, key.index(), key.tag()), (0x1234_56ff, 0x12_3456, 0xff));
    assert_eq!(key.next_tag(), Key(0x1234_5600));
}

#[test]
fn a_q_key_is_controlled_by_its_top_bit() {
    assert!(QKey(0x8000_0000).is_controlled() && !QKey(0x7fff_ffff).is_controlled());
}

#[test]
fn a_gid_is_its_ip_address() {
    for ip in ["192.0.2.1", "fd00::1"].map(|text| text.parse::<IpAddr>().unwrap()) {
        assert_eq!(Gid::from(ip).ip(), ip);
    }
}

#[test]
fn an_interface_gives_the_largest_mtu_that_fits() {
    let fitting = |interface| Mtu::fitting(interface).map(Mtu::bytes);
    assert_eq!([351, 352, 1500].map(fitting), [None, Some(256), Some(1024)]);
    assert_eq!([4191, 4192, 65536].map(fitting), [Some(2048), Some(4096), Some(4096)]);
}

#[test]
fn two_limited_members_of_a_partition_may_not_talk() {
    assert!(PKey::DEFAULT.admits(PKey(0x7fff)));
    assert!(PKey(0x7fff).admits(PKey::DEFAULT) && PKey::DEFAULT.admits(PKey::DEFAULT));
    assert!(PKey(0x8001).admits(PKey(0x0001)));
    assert!(!PKey(0x7fff).admits(PKey(0x7fff)));
    assert!(!PKey::DEFAULT.admits(PKey(0x8001)));
    assert!(!PKey(0x8000).admits(PKey(0x8000)));
}
