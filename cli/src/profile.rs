//! `softib profile`: lists, prints and checks device profiles.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use softib::Profile;

const EXAMPLES: &str = "\
Examples:
  softib profile                      list them
  softib profile connectx > my.toml   start a file from one
  softib profile my.toml              check it";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A built-in profile to print, or a file to check and print
    #[arg(value_name = "NAME|FILE")]
    profile: Option<PathBuf>,
}

pub fn main(args: Args) -> anyhow::Result<ExitCode> {
    let text = match &args.profile {
        None => Profile::BUILT_IN.iter().map(|(name, text)| summary(name, text)).collect(),
        Some(name) => match Profile::built_in(name) {
            Some(text) => text.to_owned(),
            None => {
                Profile::load(name)?;
                std::fs::read_to_string(name)?
            }
        },
    };
    io::stdout().write_all(text.as_bytes())?;
    Ok(ExitCode::SUCCESS)
}

fn summary(name: &str, text: &str) -> String {
    format!("{name:12}{}\n", text.lines().next().unwrap_or_default().trim_start_matches("# "))
}
