//! Writes the seeds that come from `tests/captures`. Other files in `fuzz/seeds` are left alone.

use std::collections::HashSet;
use std::error::Error;
use std::fs;
use std::io::Write;
use std::path::Path;

use flate2::{Compression, write::GzEncoder};
use pcap_file::pcap::{PcapPacket, PcapReader};
use softib_wire::cm::Mad;
use softib_wire::{Frame, Packet, Qpn};

/// Longer inputs slow a fuzzer down, and reach no more code.
const MAX_LEN: usize = 4096;

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

fn main() -> Result {
    let captures = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/captures");
    let mut paths: Vec<_> = fs::read_dir(captures)?.flatten().map(|entry| entry.path()).collect();
    paths.retain(|path| path.extension().is_some_and(|extension| extension == "pcap"));
    paths.sort();

    let (mut opcodes, mut framings) = (HashSet::new(), HashSet::new());
    for path in paths {
        let name = path.file_stem().unwrap_or_default().to_string_lossy();
        let file = fs::read(&path)?;
        let (mut reader, mut records) = (PcapReader::new(&file[..])?, Vec::new());
        while let Some(record) = reader.next_packet() {
            records.push(record?.into_owned());
        }

        let mut script = Vec::new();
        for record in &records {
            let Ok(frame) = Frame::parse(&record.data) else { continue };
            let bytes = frame.datagram.verify()?;
            let packet = Packet::parse(bytes)?;
            if let Some(opcode) = packet.header.opcode().filter(|&it| opcodes.insert(it)) {
                write("packet", &opcode.to_string().to_lowercase(), bytes)?;
            }
            let dst = frame.datagram.envelope.dst();
            if framings.insert((dst.is_ipv4(), dst.is_multicast(), packet.payload.is_empty())) {
                write("frame", &format!("{name}-{}", framings.len()), &record.data)?;
            }
            if packet.header.dest_qp == Qpn::MANAGEMENT && packet.payload.len() == Mad::LEN {
                script.extend([&[0], packet.payload].concat());
            }
        }
        if !script.is_empty() {
            write("cm", &name, &script)?;
        }
        if file.len() <= MAX_LEN {
            write("capture", &format!("{name}.pcap"), &file)?;
        }
        if name == "rc-atomic" {
            other_formats(&name, &file, &records)?;
        }
    }
    Ok(())
}

fn other_formats(name: &str, pcap: &[u8], records: &[PcapPacket<'_>]) -> Result {
    let mut gzip = GzEncoder::new(Vec::new(), Compression::default());
    gzip.write_all(pcap)?;
    write("capture", &format!("{name}.pcap.gz"), &gzip.finish()?)?;

    let block = |kind: u32, words: &[u32], data: &[u8]| {
        let mut body: Vec<u8> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
        body.extend(data);
        body.resize(body.len().next_multiple_of(4), 0);
        let len = (body.len() as u32 + 12).to_le_bytes();
        [&kind.to_le_bytes(), &len, &body[..], &len].concat()
    };
    let section = block(0x0a0d_0d0a, &[0x1a2b_3c4d, 1, u32::MAX, u32::MAX], &[]);
    // Ethernet, with an option that says microseconds.
    let mut pcapng = [section, block(1, &[1, 0, 0x1_0009, 6, 0], &[])].concat();
    let mut dump = Vec::new();
    for (micros, PcapPacket { data, orig_len, .. }) in (0..).zip(records) {
        pcapng.extend(block(6, &[0, 0, micros, data.len() as u32, *orig_len], data));
        for (line, bytes) in data.chunks(16).enumerate() {
            let bytes: String = bytes.iter().map(|byte| format!(" {byte:02x}")).collect();
            writeln!(dump, "{:04x} {bytes}", 16 * line)?;
        }
    }
    write("capture", &format!("{name}.pcapng"), &pcapng)?;
    write("capture", &format!("{name}.txt"), &dump)
}

fn write(target: &str, name: &str, bytes: &[u8]) -> Result {
    let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("seeds").join(target);
    fs::create_dir_all(&directory)?;
    Ok(fs::write(directory.join(name), bytes)?)
}
