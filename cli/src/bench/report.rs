//! The result of one measurement, as a row of a table or as JSON.

use std::io::{self, Write};
use std::time::Duration;

use hdrhistogram::Histogram;
use serde::Serialize;
use softib::Mtu;

use super::plan::{Operation, Plan};

#[derive(Serialize)]
pub struct Report {
    /// The version of this JSON.
    format: u32,
    operation: Operation,
    size: u32,
    mtu: u32,
    qps: u32,
    duration_ns: u64,
    messages: u64,
    messages_per_s: f64,
    /// Bits of payload per second.
    goodput: f64,
    /// The messages of the queue pair that had the fewest, over those of the one that had the most.
    least_over_most: f64,
    #[serde(flatten)]
    round_trips: Option<RoundTrips>,
    /// By both ends.
    pub retransmitted_packets: u64,
    pub verified: bool,
}

#[derive(Serialize)]
struct RoundTrips {
    round_trip_median_ns: u64,
    round_trip_p99_ns: u64,
}

impl Report {
    pub fn new(
        plan: Plan,
        mtu: Mtu,
        per_qp: &[u64],
        elapsed: Duration,
        nanos: &Histogram<u64>,
    ) -> Self {
        let messages = per_qp.iter().sum();
        let [least, most] = [per_qp.iter().min(), per_qp.iter().max()].map(|n| *n.unwrap_or(&0));
        let messages_per_s = messages as f64 / elapsed.as_secs_f64();
        Self {
            format: 1,
            operation: plan.operation,
            size: plan.size,
            mtu: mtu.bytes(),
            qps: plan.qps,
            duration_ns: elapsed.as_nanos() as u64,
            messages,
            messages_per_s,
            goodput: messages_per_s * f64::from(plan.size) * 8.0,
            least_over_most: least as f64 / most.max(1) as f64,
            round_trips: plan.latency.then(|| RoundTrips {
                round_trip_median_ns: nanos.value_at_quantile(0.5),
                round_trip_p99_ns: nanos.value_at_quantile(0.99),
            }),
            retransmitted_packets: 0,
            verified: false,
        }
    }

    pub fn write_row(&self, out: &mut impl Write, with_heading: bool) -> io::Result<()> {
        let (headings, figures) = match &self.round_trips {
            Some(trips) => (
                ["median µs", "99% µs"],
                [trips.round_trip_median_ns, trips.round_trip_p99_ns]
                    .map(|nanos| format!("{:.1}", nanos as f64 / 1e3)),
            ),
            None => (
                ["Gb/s", "messages/s"],
                [format!("{:.2}", self.goodput / 1e9), format!("{:.0}", self.messages_per_s)],
            ),
        };
        let mut row = |[a, b, c, d, e, f, g, h]: [&str; 8]| {
            writeln!(out, "{a:<9} {b:>10} {c:>5} {d:>5} {e:>10} {f:>11} {g:>14}  {h}")
        };
        if with_heading {
            row([
                "operation",
                "bytes",
                "MTU",
                "QPs",
                headings[0],
                headings[1],
                "retransmitted",
                "data",
            ])?;
        }
        row([
            &format!("{:?}", self.operation).to_lowercase(),
            &self.size.to_string(),
            &self.mtu.to_string(),
            &self.qps.to_string(),
            &figures[0],
            &figures[1],
            &self.retransmitted_packets.to_string(),
            if self.verified { "verified" } else { "WRONG" },
        ])
    }
}
