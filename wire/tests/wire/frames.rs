//! Framing errors, and what the ICRC does and does not catch.

use softib_wire::*;

fn envelope(src: &str, dst: &str) -> Envelope {
    Envelope::between(src.parse().unwrap(), dst.parse().unwrap()).unwrap()
}

fn v4() -> Envelope {
    envelope("192.0.2.1:49152", "192.0.2.2:4791")
}

fn v6() -> Envelope {
    envelope("[fd00::1]:49152", "[fd00::2]:4791")
}

fn sealed(envelope: &Envelope, len: usize) -> Vec<u8> {
    let mut payload: Vec<u8> = (0..len).map(|i| (i % 251) as u8).collect();
    icrc::seal(envelope, &mut payload);
    payload
}

fn frame(envelope: Envelope, vlan: Option<Vlan>) -> Vec<u8> {
    let payload = sealed(&envelope, 16);
    let ethernet = Ethernet { src: [2; 6], dst: [4; 6], vlan };
    let frame = Frame { ethernet, datagram: Datagram::new(envelope, &payload) };
    let mut bytes = vec![0; frame.wire_len()];
    frame.emit(&mut bytes).unwrap();
    assert_eq!(Frame::parse(&bytes), Ok(frame));
    bytes
}

#[test]
fn a_cut_frame_names_the_part_that_is_cut() {
    let bytes = frame(v6(), Some(Vlan { priority: 5, drop_eligible: true, id: 0xabc }));
    assert_eq!(bytes[12..16], [0x81, 0x00, 0xba, 0xbc]);
    for cut in 0..bytes.len() {
        let part = match cut {
            0..14 => Part::Ethernet,
            14..18 => Part::Vlan,
            18..58 => Part::Ip,
            58..66 => Part::Udp,
            _ => Part::UdpPayload,
        };
        assert_eq!(Frame::parse(&bytes[..cut]), Err(FrameError::Truncated(part)));
    }
    let (partial, missing) = Datagram::parse_partial(&bytes[18..70]).unwrap();
    assert_eq!((partial.payload.len(), missing), (4, 12));
}

#[test]
fn a_vlan_tag_keeps_its_fields_apart() {
    for (priority, drop_eligible, id, bytes) in
        [(7, false, 0, [0xe0, 0]), (0, true, 0, [0x10, 0]), (0, false, 0xfff, [0x0f, 0xff])]
    {
        assert_eq!(frame(v4(), Some(Vlan { priority, drop_eligible, id }))[14..16], bytes);
    }
}

#[test]
fn dscp_and_ecn_share_the_traffic_class() {
    assert_eq!(frame(Envelope { traffic_class: 0x6b, ..v4() }, None)[15], 0x6b);
    assert_eq!(frame(Envelope { traffic_class: 0x6b, ..v6() }, None)[14..16], [0x66, 0xb0]);
}

#[test]
fn a_datagram_may_be_empty_or_fill_an_ip_packet() {
    let mut buffer = vec![0; 1 << 17];
    for payload in [&[][..], &[7; 65_507]] {
        let datagram = Datagram::new(v4(), payload);
        assert_eq!(datagram.emit(&mut buffer), Ok(28 + payload.len()));
        assert!(Datagram::parse(&buffer) == Ok(datagram));
    }
    let too_long = Datagram::new(v4(), &[7; 65_508]).emit(&mut buffer);
    assert_eq!(too_long, Err(EmitError::Payload(65_508)));
}

#[test]
fn each_bad_frame_has_its_own_error() {
    let error = |at: usize, patch: &[u8]| {
        let mut bytes = frame(v4(), None);
        bytes[at..][..patch.len()].copy_from_slice(patch);
        Frame::parse(&bytes).unwrap_err()
    };
    assert_eq!(error(12, &[0x08, 0x06]), FrameError::NotIp(0x0806));
    assert_eq!(error(12, &[0x86, 0xdd]), FrameError::IpVersion(4));
    assert_eq!(error(14, &[0x55]), FrameError::IpVersion(5));
    assert_eq!(error(14, &[0x46]), FrameError::IpHeaderLength(24));
    assert_eq!(error(16, &[0, 27]), FrameError::IpLength(27));
    assert_eq!(error(20, &[0x20, 0]), FrameError::Fragment);
    assert_eq!(error(20, &[0, 1]), FrameError::Fragment);
    assert_eq!(error(23, &[6]), FrameError::NotUdp(6));
    assert_eq!(error(38, &[0, 25]), FrameError::UdpLength { udp: 25, ip: 24 });
}

#[test]
fn bytes_after_the_ip_packet_are_ignored() {
    let bytes = frame(v4(), None);
    let with_fcs = [&bytes[..], &[1, 2, 3, 4]].concat();
    assert_eq!(Frame::parse(&with_fcs), Frame::parse(&bytes));
}

#[test]
fn what_routers_change_does_not_count() {
    for sent in [v4(), v6()] {
        let mut payload = sealed(&sent, 64);
        payload[4] ^= 0xc0;
        let routed = Envelope { traffic_class: 3, hop_limit: 9, ..sent };
        assert_eq!(icrc::verify(&routed, &payload), Ok(&payload[..60]));
        assert!(icrc::verify(&Envelope { src_port: 1, ..sent }, &payload).is_err());
    }
}

#[test]
fn the_id_is_recovered_at_every_length() {
    let mut rng = fastrand::Rng::with_seed(4791);
    for len in (16..4200).chain([65_507]) {
        let sent = v4().with_id(rng.u16(..));
        let mut guess = v4().with_id(rng.u16(..));
        icrc::verify_recovering_id(&mut guess, &sealed(&sent, len)).unwrap();
        assert_eq!(guess, sent);
    }
}

#[test]
fn no_single_bit_error_passes_for_another_id() {
    for len in [16, 20, 1040, Packet::MAX_LEN + icrc::LEN] {
        let mut payload = sealed(&v4().with_id(0x1234), len);
        for bit in (0..len * 8).filter(|bit| bit / 8 != 4) {
            payload[bit / 8] ^= 1 << (bit % 8);
            assert!(icrc::verify_recovering_id(&mut v4(), &payload).is_err(), "bit {bit}");
            payload[bit / 8] ^= 1 << (bit % 8);
        }
    }
}

#[test]
fn a_payload_without_room_for_a_bth_has_no_icrc() {
    assert_eq!(icrc::verify(&v4(), &sealed(&v4(), 15)), Err(icrc::Error::Length(15)));
}

#[test]
fn the_grh_ends_with_the_ip_header() {
    assert_eq!(v6().grh(16), frame(v6(), None)[14..54]);
    assert_eq!(v4().grh(16)[..20], [0; 20]);
    assert_eq!(v4().grh(16)[20..], frame(v4(), None)[14..34]);
}
