//! The target for captures: their readers, the analysis, and the reports.

use softib_inspect::{Options, inspect_each};
use softib_wire::{Frame, icrc};

/// What an input of a fuzzer's size may make the analysis hold at once.
const MOST_MEMORY: u64 = 64 << 20;

/// Inspects `input`, in bounded memory, and renders the report in every form.
///
/// A mutation ruins a packet's ICRC, and the analysis trusts such a packet less. So the ICRCs of
/// a plain pcap are put right first, unless the unused ninth byte of its header says not to.
pub fn capture(input: &[u8]) {
    let mut input = input.to_vec();
    if input.get(8) == Some(&0) {
        reseal(&mut input);
    }
    let heap = allocation_counter::measure(|| inspect(&input));
    assert!(heap.bytes_max <= MOST_MEMORY, "it took {} bytes", heap.bytes_max);
}

fn inspect(input: &[u8]) {
    let mut packets = 0;
    let mut options = Options::default();
    options.diagrams = true;
    let outcome = inspect_each(input, &options, |packet| {
        packets += 1;
        // Showing them all would take most of the time, and reach no more code.
        if packets <= 2 {
            assert!(!packet.to_string().contains('\n'));
            serde_json::to_vec(packet).unwrap();
        }
        Ok(())
    });
    let report = match outcome {
        Ok(report) => report,
        Err(error) => return assert_ne!(error.to_string(), ""),
    };
    assert_eq!(report.packets, packets);
    assert!(report.bad_icrc + report.unchecked_icrc <= packets);
    serde_json::to_vec(&report).unwrap();
    assert!(!report.to_string().contains('\x1b'), "the input reaches the terminal");
    assert!(!report.html("<script>").to_string().contains("<script"), "the input reaches the page");
}

fn reseal(pcap: &mut [u8]) -> Option<()> {
    let mut rest = pcap.get_mut(24..)?;
    loop {
        let record = rest.split_off_mut(..16)?;
        let len = u32::from_le_bytes(*record[8..].first_chunk()?);
        let bytes = rest.split_off_mut(..len as usize)?;
        if let Ok(frame) = Frame::parse(bytes) {
            let (envelope, end) = (frame.datagram.envelope, frame.wire_len());
            let start = end - frame.datagram.payload.len();
            icrc::seal(&envelope, &mut bytes[start..end]);
        }
    }
}
