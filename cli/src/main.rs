//! The `softib` command.

mod bench;
mod doctor;
mod environment;
mod inspect;
mod libraries;
mod options;
mod profile;
mod run;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// A RoCEv2 device in userspace: run and test RDMA programs without hardware or root.
#[derive(Parser)]
#[command(name = "softib", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run an unmodified libibverbs or librdmacm program on the device softib0
    Run(run::Args),
    /// Print what `run` sets, for a whole shell: eval "$(softib env)"
    Env(environment::Args),
    /// Explain a RoCEv2 capture: connections, goodput, loss, NAKs, stalls and bad ICRCs
    Inspect(inspect::Args),
    /// Check what this host offers a device, and say what to do about each problem
    Doctor(doctor::Args),
    /// Measure and check transfers between two processes, here or on two hosts
    Bench(bench::Args),
    /// List the built-in device profiles, print one, or check a file
    Profile(profile::Args),
}

fn main() -> ExitCode {
    let result = match Cli::parse().command {
        Command::Run(args) => run::main(args),
        Command::Env(args) => environment::main(args),
        Command::Inspect(args) => inspect::main(args),
        Command::Doctor(args) => doctor::main(args),
        Command::Bench(args) => bench::main(args),
        Command::Profile(args) => profile::main(args),
    };
    result.unwrap_or_else(|error| {
        eprintln!("softib: {error:#}");
        ExitCode::FAILURE
    })
}
