//! `softib run`: becomes a program that has the libraries preloaded.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use crate::environment;
use crate::options::DeviceOptions;

const EXAMPLES: &str = "\
Examples:
  softib run -- ibv_devinfo
  softib run --strict --fault drop=1% -- make check
  softib run --addr 10.0.0.2 -- rping -c -a 10.0.0.1

Exit status: the program's own, or
  1    a SOFTIB_* variable is wrong, or a file cannot be used
  2    the command line is wrong
  70   with --strict: the program would have given 0, and has failed a check
  126  the program cannot be run
  127  it was not found";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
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
    crate::say(format_args!("softib: cannot run {}: {error}", program.display()));
    // The statuses that a shell gives.
    Ok(ExitCode::from(if error.kind() == ErrorKind::NotFound { 127 } else { 126 }))
}
