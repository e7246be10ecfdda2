//! `softib run`: becomes a program that has the libraries preloaded.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use crate::environment;
use crate::options::DeviceOptions;

#[derive(clap::Args)]
pub struct Args {
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,

    #[command(flatten)]
    device: DeviceOptions,
}

/// Replaces this process, so that output, signals and the exit status are the program's own.
pub fn main(args: Args) -> anyhow::Result<ExitCode> {
    let (program, arguments) = args.command.split_first().expect("clap requires a program");
    let variables = environment::variables(&args.device)?;
    let error = Command::new(program).args(arguments).envs(variables).exec();
    eprintln!("softib: cannot run {}: {error}", program.display());
    // The statuses that a shell gives.
    Ok(ExitCode::from(if error.kind() == ErrorKind::NotFound { 127 } else { 126 }))
}
