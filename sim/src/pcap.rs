//! Packets as a capture file: pcap, with Ethernet frames and nanoseconds.

use std::net::IpAddr;
use std::time::Duration;

use softib_wire::{Datagram, Envelope, Ethernet, Frame, Gid};

/// What a file starts with.
pub const FILE_HEADER: [u8; 24] = [
    0x4d, 0x3c, 0xb2, 0xa1, // Little-endian, with nanoseconds.
    2, 0, 4, 0, // Version 2.4.
    0, 0, 0, 0, 0, 0, 0, 0, // Reserved.
    0, 0, 4, 0, // Frames of up to 256 KiB.
    1, 0, 0, 0, // Ethernet.
];

/// The length of what stands before each frame.
pub const RECORD_HEADER_LEN: usize = 16;

/// Adds a record to `file` for a UDP `payload` that was seen at `time` since 1970. The MAC
/// addresses are made up from the IP addresses. A payload too long for IP is left out.
pub fn append(file: &mut Vec<u8>, time: Duration, envelope: &Envelope, payload: &[u8]) {
    let ethernet = Ethernet { src: mac(envelope.src()), dst: mac(envelope.dst()), vlan: None };
    let frame = Frame { ethernet, datagram: Datagram::new(*envelope, payload) };
    let (start, len) = (file.len(), frame.wire_len());
    for field in [time.as_secs() as u32, time.subsec_nanos(), len as u32, len as u32] {
        file.extend(field.to_le_bytes());
    }
    file.resize(start + RECORD_HEADER_LEN + len, 0);
    if frame.emit(&mut file[start + RECORD_HEADER_LEN..]).is_err() {
        file.truncate(start);
    }
}

/// The length of the record that starts with `header`, the header included.
pub fn record_len(header: [u8; RECORD_HEADER_LEN]) -> u64 {
    let [.., a, b, c, d, _, _, _, _] = header;
    RECORD_HEADER_LEN as u64 + u64::from(u32::from_le_bytes([a, b, c, d]))
}

fn mac(address: IpAddr) -> [u8; 6] {
    let [.., a, b, c, d] = Gid::from(address).0;
    match address {
        IpAddr::V4(group) if group.is_multicast() => [0x01, 0x00, 0x5e, b & 0x7f, c, d],
        IpAddr::V6(group) if group.is_multicast() => [0x33, 0x33, a, b, c, d],
        _ => [0x02, 0x00, a, b, c, d],
    }
}
