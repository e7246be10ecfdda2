//! Writes a capture of valid and nearly valid packets, all with correct ICRCs, to test another
//! RoCEv2 parser with. Prints a line for each frame: its number, whether softib's parser takes
//! it, what was done to it, and how it is read.
//!
//! ```text
//! cargo run -p softib-wire --features arbitrary --example hostile_pcap -- FILE [COUNT [SEED]]
//! ```

use std::error::Error;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::process::ExitCode;
use std::time::Duration;

use arbitrary::{Arbitrary, Unstructured};
use fastrand::Rng;
use pcap_file::pcap::{PcapPacket, PcapWriter};
use softib_wire::{Datagram, Envelope, Ethernet, Frame, Header, PKey, Packet, UDP_PORT, icrc};

const BTH_LEN: usize = 12;

type Change = fn(&mut Vec<u8>, &mut Rng);

/// Each leaves a packet that is close to a valid one, and may still be.
const CHANGES: &[(&str, Change)] = &[
    ("opcode", |bytes, rng| bytes[0] = rng.u8(..)),
    ("version", |bytes, rng| bytes[1] |= rng.u8(1..16)),
    ("pad count", |bytes, rng| bytes[1] ^= rng.u8(1..4) << 4),
    ("reserved bits", |bytes, rng| bytes[rng.choice([4, 8]).unwrap()] |= rng.u8(1..64)),
    ("header bit", |bytes, rng| {
        let at = rng.usize(..bytes.len().min(40));
        bytes[at] ^= 1 << rng.u8(..8);
    }),
    ("cut short", |bytes, rng| bytes.truncate(rng.usize(BTH_LEN..=bytes.len().min(40)))),
    ("bytes added", |bytes, rng| bytes.resize(bytes.len() + rng.usize(1..=8), 0)),
    ("oversized", |bytes, _| bytes.resize(Packet::MAX_LEN + 4, 0)),
];

fn main() -> ExitCode {
    let Err(error) = run() else { return ExitCode::SUCCESS };
    eprintln!("{error}\nusage: hostile_pcap FILE [COUNT [SEED]]");
    ExitCode::FAILURE
}

fn run() -> Result<(), Box<dyn Error>> {
    let mut arguments = std::env::args().skip(1);
    let path = arguments.next().filter(|it| !it.starts_with('-')).ok_or("name a file to write")?;
    let mut number = |default| arguments.next().map_or(Ok(default), |text| text.parse::<u64>());
    let (count, rng) = (number(1000)?, &mut Rng::with_seed(number(0)?));

    let mut pcap = PcapWriter::new(BufWriter::new(File::create(path)?))?;
    let mut out = io::stdout().lock();
    for number in 1..=count {
        let (mut bytes, mut change) = (valid_packet(rng)?, "none");
        if number % 2 == 0 {
            let (name, apply) = CHANGES[rng.usize(..CHANGES.len())];
            apply(&mut bytes, rng);
            change = name;
        }
        match Packet::parse(&bytes) {
            Ok(packet) => writeln!(out, "{number}\tvalid\t{change}\t{}", packet.header)?,
            Err(error) => writeln!(out, "{number}\tinvalid\t{change}\t{error}")?,
        }
        let frame = frame(bytes, rng)?;
        let time = Duration::from_micros(number);
        pcap.write_packet(&PcapPacket::new(time, frame.len() as u32, &frame))?;
    }
    Ok(pcap.into_writer().flush()?)
}

fn valid_packet(rng: &mut Rng) -> Result<Vec<u8>, Box<dyn Error>> {
    let mut noise = [0; 64 + 4096];
    rng.fill(&mut noise);
    let (for_header, payload) = noise.split_at(64);
    let header = Header::arbitrary(&mut Unstructured::new(for_header))?;
    let header = Header { pkey: PKey::DEFAULT, reserved: [0; 2], ..header };
    let len = match header.operation {
        operation if !operation.carries_payload() => 0,
        operation if operation.position().ends() => rng.usize(..=256),
        _ => 256 << rng.u8(..5),
    };
    let packet = Packet::new(header, &payload[..len]);
    let mut bytes = vec![0; packet.wire_len()];
    packet.emit(&mut bytes)?;
    Ok(bytes)
}

/// Frames a packet between two addresses that are set aside for documentation.
fn frame(mut packet: Vec<u8>, rng: &mut Rng) -> Result<Vec<u8>, Box<dyn Error>> {
    let [src, dst]: [IpAddr; 2] = match rng.u8(..4) {
        0 => [1, 2].map(|host| Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, host).into()),
        _ => [1, 2].map(|host| Ipv4Addr::new(198, 51, 100, host).into()),
    };
    let envelope = Envelope::between((src, rng.u16(0xc000..)).into(), (dst, UDP_PORT).into());
    let envelope = envelope.ok_or("the addresses are of two families")?.with_id(rng.u16(..));
    packet.extend([0; icrc::LEN]);
    icrc::seal(&envelope, &mut packet);

    let ethernet = Ethernet { src: [2, 0, 0, 0, 0, 1], dst: [2, 0, 0, 0, 0, 2], vlan: None };
    let frame = Frame { ethernet, datagram: Datagram::new(envelope, &packet) };
    let mut bytes = vec![0; frame.wire_len()];
    frame.emit(&mut bytes)?;
    Ok(bytes)
}
