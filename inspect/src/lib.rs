//! Turns a RoCEv2 capture into connections and findings.
//!
//! [`inspect`] reads pcap, pcapng or a hex dump, gzipped or not, in one pass and in bounded
//! memory. The [`Report`] displays as text, serializes, and renders as [HTML](Report::html).
//!
//! ```
//! use softib_inspect::{Kind, Options, inspect};
//!
//! let capture = std::fs::File::open("../tests/captures/rc-loss-send-seq-nak.pcap")?;
//! let report = inspect(capture, &Options::default())?;
//! assert_eq!(report.findings[0].kind, Kind::Loss);
//! println!("{report}");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![forbid(unsafe_code)]

mod analysis;
mod capture;
mod link;
mod mistake;
mod packet;
mod render;
mod report;
mod units;

use std::io::{self, Read};

pub use packet::Packet;
pub use report::{Connection, Endpoint, Finding, Kind, Report, Severity, Traffic, Transport};

use analysis::Analysis;

/// How to read a capture.
#[derive(Clone, Debug)]
pub struct Options {
    /// The UDP destination port of RoCEv2 packets.
    pub port: u16,
    /// Keep the samples from which [`Report::html`] draws its plots and ladder diagrams.
    pub diagrams: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self { port: softib_wire::UDP_PORT, diagrams: false }
    }
}

/// Why there is no report. Damage after a good start is one of [`Report::warnings`] instead.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The input is not a capture in a known format.
    #[error("{0}")]
    Format(String),
    /// The input could not be read.
    #[error(transparent)]
    Read(#[from] io::Error),
    /// The callback of [`inspect_each`] failed.
    #[error(transparent)]
    Callback(io::Error),
}

/// Reads a capture to its end. `input` needs no buffering.
pub fn inspect(input: impl Read, options: &Options) -> Result<Report, Error> {
    inspect_each(input, options, |_| Ok(()))
}

/// Like [`inspect`], and shows every RoCEv2 packet to `each` as it is read.
pub fn inspect_each(
    mut input: impl Read,
    options: &Options,
    mut each: impl FnMut(&Packet<'_>) -> io::Result<()>,
) -> Result<Report, Error> {
    run(&mut input, options, &mut each)
}

fn run(
    input: &mut dyn Read,
    options: &Options,
    each: &mut dyn FnMut(&Packet<'_>) -> io::Result<()>,
) -> Result<Report, Error> {
    let mut analysis = Analysis::new(options);
    let outcome = capture::read(input, &mut |record| {
        analysis.handle_record(&record, each).map_err(Error::Callback)
    })?;
    Ok(analysis.finish(outcome))
}
