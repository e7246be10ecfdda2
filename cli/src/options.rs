//! The options of a device, shared by the subcommands that open one or have a program open one.

use std::net::IpAddr;

/// Each option has a `SOFTIB_*` variable, which holds unless the option is given.
#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Device options")]
pub struct DeviceOptions {
    /// Put the device on this address of the host, to reach other hosts or to fix its GID;
    /// otherwise each process takes a loopback address of its own [env: SOFTIB_ADDR]
    #[arg(long, value_name = "IP")]
    pub addr: Option<IpAddr>,

    /// The UDP port of the device and its peers [default: 4791] [env: SOFTIB_PORT]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    pub port: Option<u16>,

    /// Stretch transport and CM timeouts N times, to outlast a peer at a breakpoint
    /// [env: SOFTIB_TIMEOUT_SCALE]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    pub timeout_scale: Option<u32>,

    /// Send packets one by one, without UDP segmentation offload [env: SOFTIB_GSO=0]
    #[arg(long)]
    pub no_gso: bool,

    /// Do not limit the data in flight to what a peer's socket holds [env: SOFTIB_WINDOW=0]
    #[arg(long)]
    pub no_window: bool,
}

impl DeviceOptions {
    /// The settings for a device in this process.
    pub fn config(&self) -> softib::Result<softib::Config> {
        softib::Config::from_variables(|wanted| {
            let given = self.variables().find(|(name, _)| *name == wanted);
            given.map(|(_, value)| value.into()).or_else(|| std::env::var_os(wanted))
        })
    }

    /// The variables that pass the given options on to another process.
    pub fn variables(&self) -> impl Iterator<Item = (&'static str, String)> {
        [
            ("SOFTIB_ADDR", self.addr.map(|addr| addr.to_string())),
            ("SOFTIB_PORT", self.port.map(|port| port.to_string())),
            ("SOFTIB_TIMEOUT_SCALE", self.timeout_scale.map(|scale| scale.to_string())),
            ("SOFTIB_GSO", self.no_gso.then(|| "0".into())),
            ("SOFTIB_WINDOW", self.no_window.then(|| "0".into())),
        ]
        .into_iter()
        .filter_map(|(name, value)| Some((name, value?)))
    }
}
