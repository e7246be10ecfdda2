//! The targets for packets and frames.

use arbitrary::{Arbitrary, Unstructured};
use softib_wire::cm::Mad;
use softib_wire::{Datagram, Envelope, Frame, Header, Ip, Packet, Service, icrc};

/// Parses `input` as a packet. If it is one, it must be emitted as the same bytes, but for those
/// that a receiver ignores.
pub fn packet(input: &[u8]) {
    let packet = match Packet::parse(input) {
        Ok(packet) => packet,
        Err(error) => return assert_ne!(error.to_string(), ""),
    };
    let Packet { header, payload } = packet;
    assert!(input.len() <= Packet::MAX_LEN);
    assert_eq!(header.opcode().map(|opcode| opcode.get()), Some(input[0]));
    assert!(!header.to_string().starts_with("INVALID"));
    let headers = &input[..header.wire_len()];
    assert_eq!(Header::parse(headers).map(|(header, _)| header), Ok(header));
    assert!(Header::parse(&headers[..headers.len() - 1]).is_err());

    let mut expected = input.to_vec();
    expected[headers.len() + payload.len()..].fill(0);
    match header.service {
        Service::Ud(_) => expected[16] = 0,
        Service::Xrc(Some(_)) => expected[12] = 0,
        _ => {}
    }
    assert_eq!(emit_packet(&packet), expected);
}

/// Parses `input` as an Ethernet frame, and as an IP packet that may be cut short. What parses
/// must survive being emitted, and both ways to check its ICRC must agree.
pub fn frame(input: &[u8]) {
    match Frame::parse(input) {
        Ok(frame) => {
            assert!(frame.wire_len() <= input.len());
            // IPv6 does not count its own header, so it can say more than a frame is made to hold.
            if frame.datagram.wire_len() <= u16::MAX.into() {
                assert_eq!(Frame::parse(&emit_frame(&frame)), Ok(frame));
            }
            check_icrc(&frame.datagram);
            if let Some((bytes, _)) = frame.datagram.payload.split_last_chunk::<{ icrc::LEN }>() {
                packet(bytes);
            }
        }
        Err(error) => assert_ne!(error.to_string(), ""),
    }
    for bytes in [input, input.get(14..).unwrap_or_default()] {
        if let Ok((datagram, missing)) = Datagram::parse_partial(bytes) {
            assert_eq!(Datagram::parse(bytes).is_ok(), missing == 0);
            assert!(missing == 0 || datagram.wire_len() == bytes.len());
            let grh = datagram.envelope.grh(datagram.payload.len() + missing);
            assert!(matches!([grh[0] >> 4, grh[20] >> 4], [6, _] | [0, 4]));
        }
    }
}

fn check_icrc(datagram: &Datagram<'_>) {
    let mut guess = datagram.envelope.with_id(0);
    let recovered = icrc::verify_recovering_id(&mut guess, datagram.payload);
    match datagram.verify() {
        Ok(bytes) => assert_eq!((recovered, guess), (Ok(bytes), datagram.envelope)),
        Err(error) => assert_ne!(error.to_string(), ""),
    }
    if recovered.is_ok() {
        assert_eq!(icrc::verify(&guess, datagram.payload), recovered);
    }
}

/// Makes a packet, a frame around it and a CM message from `input`. Each must be parsed as what
/// was emitted, and the ICRC must notice a flipped bit unless a router may flip it.
pub fn round_trip(input: &[u8]) {
    let u = &mut Unstructured::new(input);
    let Ok((ethernet, envelope, flip, packet)) = <(_, Envelope, u16, Packet<'_>)>::arbitrary(u)
    else {
        return;
    };
    let mut bytes = emit_packet(&packet);
    assert_eq!(Packet::parse(&bytes), Ok(packet));

    bytes.extend([0; icrc::LEN]);
    icrc::seal(&envelope, &mut bytes);
    let frame = Frame { ethernet, datagram: Datagram::new(envelope, &bytes) };
    assert_eq!(Frame::parse(&emit_frame(&frame)), Ok(frame));
    assert_eq!(frame.datagram.verify(), Ok(&bytes[..packet.wire_len()]));
    check_icrc(&frame.datagram);

    let mut routed = Envelope { traffic_class: !envelope.traffic_class, hop_limit: 1, ..envelope };
    if let Ip::V6(ip) = &mut routed.ip {
        ip.flow_label ^= 0xf_ffff;
    }
    let at = usize::from(flip / 8) % bytes.len();
    bytes[at] ^= 1 << (flip % 8);
    assert_eq!(icrc::verify(&routed, &bytes).is_ok(), at == 4);
    assert_eq!(icrc::verify_recovering_id(&mut routed, &bytes).is_ok(), at == 4);

    if let Ok(mad) = Mad::arbitrary(u) {
        assert_eq!(Mad::parse(&mad.to_bytes()), Ok(mad));
    }
}

fn emit_packet(packet: &Packet<'_>) -> Vec<u8> {
    let mut bytes = vec![0xee; packet.wire_len()];
    assert!(packet.emit(&mut bytes[1..]).is_err());
    assert_eq!(packet.emit(&mut bytes), Ok(bytes.len()));
    bytes
}

fn emit_frame(frame: &Frame<'_>) -> Vec<u8> {
    let mut bytes = vec![0xee; frame.wire_len()];
    assert!(frame.emit(&mut bytes[1..]).is_err());
    assert_eq!(frame.emit(&mut bytes), Ok(bytes.len()));
    bytes
}
