//! What softib should reach, each as a ratio to something measured in the same run.

use crate::measurement::Measurement::{self, *};
use crate::measurement::Unit::{self, *};
use crate::measurement::{Figure, Loss};
use crate::turns::Turn;

pub struct Target {
    pub name: &'static str,
    pub figure: Figure,
    /// What the figure is divided by, and its name.
    pub against: Option<(&'static str, Figure)>,
    bound: Bound,
}

#[derive(Clone, Copy)]
enum Bound {
    AtLeast(f64),
    AtMost(f64),
}
use Bound::{AtLeast, AtMost};

pub fn all() -> Vec<Target> {
    let perftest = |line, unit| (Perftest(line, Loss(0)), unit);
    let ceiling = |mtu| ("the ceiling", (Ceiling { mtu }, GbitPerS));
    let write = perftest("ib_write_bw -s 65536", GbitPerS);
    let lossy = |loss| (Perftest("ib_write_bw -s 65536", Loss(loss)), GbitPerS);
    let (send_lat, write_lat) =
        (perftest("ib_send_lat", TypicalMicros), perftest("ib_write_lat", TypicalMicros));
    let own = SoftibBench("write --size 65536");
    let ucx = |name, test, unit| (name, (Ucx(test), unit));

    let mut targets = vec![
        ratio("`softib bench write`, 64 KiB", (own, GbitPerS), ceiling(4096), AtLeast(0.5)),
        never("`softib bench write`, retransmissions", own, Retransmissions),
    ];
    for (name, figure) in [
        ("WRITE, 64 KiB", write),
        ("READ, 64 KiB", perftest("ib_read_bw -s 65536", GbitPerS)),
        ("SEND, 64 KiB", perftest("ib_send_bw -s 65536", GbitPerS)),
    ] {
        targets.push(ratio(name, figure, ceiling(4096), AtLeast(0.65)));
        targets.push(ratio(name, figure, ("`iperf3`", (Iperf, GbitPerS)), AtLeast(1.0)));
    }
    let large = perftest("ib_write_bw -s 1048576", GbitPerS);
    let narrow = perftest("ib_write_bw -s 65536 -m 1024", GbitPerS);
    let small = perftest("ib_write_bw -s 8", MillionsPerS);
    let many = perftest("ib_write_bw -s 65536 -q 1000 -t 4", GbitPerS);
    targets.extend([
        ratio("WRITE, 1 MiB", large, ceiling(4096), AtLeast(0.8)),
        ratio("WRITE, 64 KiB, MTU 1024", narrow, ceiling(1024), AtLeast(0.55)),
        ratio("`ib_send_lat`", send_lat, ("bare UDP", (UdpPingPong, TypicalMicros)), AtMost(1.6)),
        ratio("`ib_send_lat`", send_lat, ucx("UCX tag", "tag_lat", TypicalMicros), AtMost(1.0)),
        ratio(
            "`ib_write_lat`",
            write_lat,
            ucx("UCX put", "ucp_put_lat", TypicalMicros),
            AtMost(1.0),
        ),
        ratio(
            "`ib_write_lat`, 99%",
            (write_lat.0, P99Micros),
            ("typical", write_lat),
            AtMost(10.0),
        ),
        ratio("8-byte WRITEs", small, ucx("UCX put", "ucp_put_bw", MillionsPerS), AtLeast(5.0)),
        ratio("WRITE, 0.1% loss each way", lossy(1), ("no loss", write), AtLeast(0.75)),
        ratio("WRITE, 1% loss each way", lossy(10), ("no loss", write), AtLeast(0.4)),
        ratio("1,000 active QPs", many, ("one QP", write), AtLeast(0.7)),
        plain(
            "1,000 active QPs, least served over most",
            (SoftibBench("write --qps 1000"), Fairness),
            AtLeast(0.9),
        ),
        plain("10,000 idle QPs, memory of each", (IdleQps, BytesPerQp), AtMost(8192.0)),
        never("10,000 idle QPs, wake-ups", IdleQps, WakeUps),
        // Two turns of the same work differ by up to a tenth.
        ratio(
            "10,000 idle QPs, beside an active one",
            (IdleQps, CrowdedGbitPerS),
            ("alone", (IdleQps, GbitPerS)),
            AtLeast(0.9),
        ),
        never("16 processes to one, failures", Incast, Failures),
        plain("Steady state, allocations", (Allocations, PerMillionPackets), AtMost(10.0)),
    ]);
    targets
}

/// Prints a Markdown table, and says whether every target is met.
pub fn report(targets: &[Target], turns: Vec<Vec<Turn>>) -> bool {
    println!("| Work | softib | Against | Ratio | Target |\n| --- | --- | --- | --- | --- |");
    let mut all_met = true;
    for (Target { name, figure: (_, unit), against, bound }, turns) in targets.iter().zip(turns) {
        let turn = Turn::summarize(turns, *unit);
        let value = turn.ratio();
        let (against, ratio) = against
            .map(|(name, (_, unit))| {
                (format!("{name}, {}", unit.show(turn.base)), format!("{value:.2}"))
            })
            .unwrap_or_default();
        let (is_met, target) = match *bound {
            AtLeast(least) => (value >= least, format!("≥ {least}")),
            AtMost(0.0) => (value == 0.0, "none".into()),
            AtMost(most) => (value <= most, format!("≤ {most}")),
        };
        let verdict = if is_met { "" } else { ", **missed**" };
        println!(
            "| {name} | {} | {against} | {ratio} | {target}{verdict} |",
            unit.show(turn.figure)
        );
        all_met &= is_met;
    }
    all_met
}

fn ratio(name: &'static str, of: Figure, to: (&'static str, Figure), bound: Bound) -> Target {
    Target { name, figure: of, against: Some(to), bound }
}

fn plain(name: &'static str, figure: Figure, bound: Bound) -> Target {
    Target { name, figure, against: None, bound }
}

fn never(name: &'static str, measurement: Measurement, unit: Unit) -> Target {
    plain(name, (measurement, unit), AtMost(0.0))
}
