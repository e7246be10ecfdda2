//! Compares softib's RDMA WRITE bandwidth with the most that bare UDP gives on this machine.
//!
//! Run it with `cargo bench --bench ceiling`. The two take turns, so that both meet the same noise.

mod udp;

use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Parser;

/// The share of the ceiling that softib should reach.
const TARGET: f64 = 0.5;

#[derive(Parser)]
#[command(about = "Compares softib's RDMA WRITE bandwidth with that of bare UDP")]
struct Args {
    /// Turns for each of the two
    #[arg(long, default_value_t = 7, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// Seconds in a turn
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u16).range(1..))]
    duration: u16,
    /// Payload bytes in a packet
    #[arg(long, default_value_t = 4096)]
    mtu: usize,
    /// Measure bare UDP alone
    #[arg(long)]
    udp_only: bool,
    /// `cargo bench` passes this, and `cargo test --benches` does not.
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() -> Result<()> {
    if let Ok(setup) = std::env::var(udp::RECEIVER) {
        return udp::receive(&setup);
    }
    let Some(args) = std::env::args().any(|arg| arg == "--bench").then(Args::parse) else {
        return Ok(());
    };
    ensure!([256, 512, 1024, 2048, 4096].contains(&args.mtu), "{} is no path MTU", args.mtu);

    let duration = Duration::from_secs(args.duration.into());
    if args.udp_only {
        let rates = (0..args.rounds).map(|_| udp::measure(args.mtu, duration));
        println!("bare UDP: {:.1} Gb/s", median(rates.collect::<Result<_>>()?));
        return Ok(());
    }

    ensure!(cargo("build").status()?.success(), "softib does not build");
    let (mut ceilings, mut writes, mut retransmitted) = (Vec::new(), Vec::new(), 0);
    println!("round  bare UDP Gb/s  softib Gb/s  retransmitted");
    for round in 1..=args.rounds {
        let ceiling = udp::measure(args.mtu, duration)?;
        let (write, packets) = softib_write(&args)?;
        println!("{round:>5}  {ceiling:>13.1}  {write:>11.1}  {packets:>13}");
        ceilings.push(ceiling);
        writes.push(write);
        retransmitted += packets;
    }

    let (ceiling, write) = (median(ceilings), median(writes));
    println!("median {ceiling:>13.1}  {write:>11.1}\nratio {:.2}", write / ceiling);
    ensure!(retransmitted == 0, "softib retransmitted {retransmitted} packets on a clean link");
    ensure!(write >= TARGET * ceiling, "softib is below {TARGET} of the ceiling");
    Ok(())
}

/// Returns the Gb/s and the packets retransmitted.
fn softib_write(args: &Args) -> Result<(f64, u64)> {
    let output = cargo("run")
        .args(["--quiet", "--", "bench", "write", "--size", "65536", "--json"])
        .args(["--mtu", &args.mtu.to_string(), "--duration", &args.duration.to_string()])
        .stderr(Stdio::inherit())
        .output()?;
    ensure!(output.status.success(), "softib bench ended with {}", output.status);
    let report: serde_json::Value = serde_json::from_slice(&output.stdout)?;
    ensure!(report["verified"] == true, "softib bench moved the wrong bytes: {report}");
    let figures = report["gbit_per_s"].as_f64().zip(report["retransmitted_packets"].as_u64());
    figures.with_context(|| format!("a figure is missing from {report}"))
}

fn cargo(subcommand: &str) -> Command {
    let mut command = Command::new(env!("CARGO"));
    command.args([subcommand, "--release", "--package", "softib-cli"]);
    command.current_dir(env!("CARGO_MANIFEST_DIR"));
    command
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0
}
