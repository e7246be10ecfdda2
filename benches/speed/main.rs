//! Measures softib beside bare UDP, TCP and UCX, and holds the ratios against their targets.
//!
//! Run it with `cargo bench --bench speed`. docs/performance.md has the method.

mod measurement;
mod programs;
mod scale;
mod targets;
mod turns;
mod udp;

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Parser;

use self::programs::Bench;

/// The variable that makes this program the far end of a measurement, and says of which.
const ROLE: &str = "SPEED_ROLE";

#[derive(Parser)]
#[command(about = "Measures softib beside bare UDP, TCP and UCX")]
struct Args {
    /// Check only the targets whose names contain one of these
    filters: Vec<String>,
    /// Turns for each measurement
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// Seconds in a turn
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..))]
    duration: u16,
    /// `cargo bench` passes this, and `cargo test --benches` does not.
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() -> Result<ExitCode> {
    if let Ok(role) = std::env::var(ROLE) {
        return play(&role).map(|()| ExitCode::SUCCESS);
    }
    let Some(args) = std::env::args().any(|arg| arg == "--bench").then(Args::parse) else {
        return Ok(ExitCode::SUCCESS);
    };
    let mut targets = targets::all();
    if !args.filters.is_empty() {
        targets.retain(|target| args.filters.iter().any(|filter| target.name.contains(filter)));
    }
    ensure!(!targets.is_empty(), "no target has such a name");

    let bench = Bench::build(Duration::from_secs(args.duration.into()))?;
    let turns = turns::take(&bench, &targets, args.rounds)?;
    let all_met = targets::report(&targets, turns);
    Ok(if all_met { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn play(role: &str) -> Result<()> {
    match role.split_once(' ') {
        Some(("receive", mtu)) => udp::receive(mtu.parse()?),
        Some(("echo", _)) => udp::echo(),
        Some(("send", job)) => scale::send(job),
        _ => anyhow::bail!("{ROLE} is no role"),
    }
}

/// This program again, in a role.
fn understudy(role: &str) -> Result<std::process::Command> {
    let mut command = std::process::Command::new(std::env::current_exe()?);
    command.env(ROLE, role);
    Ok(command)
}
