//! A RoCEv2 device in userspace: InfiniBand's transport over an unprivileged UDP socket.
//!
//! A [`Device`] is an IP address. It talks to other softib devices, to Linux's `rdma_rxe` and to
//! RoCE NICs, and like a NIC it makes progress by itself. [`verbs`] has the objects that RDMA
//! programs know, and `Connection` (feature `tokio`, on by default) awaits operations on them.

pub mod cm;
mod config;
#[cfg(feature = "tokio")]
mod connection;
mod device;
pub mod diagnostics;
mod engine;
mod error;
pub mod host;
mod link;
mod output_path;
mod profile;
mod progress;
mod sys;
pub mod verbs;

pub use config::Config;
#[cfg(feature = "tokio")]
pub use connection::{Connection, Listener, Message, Queues, Socket, connect};
pub use device::Device;
pub use error::{Error, Result};
pub use link::{LinkInfo, LinkSpec, ParseLinkError};
pub use output_path::OutputPath;
#[cfg(feature = "profiles")]
pub use profile::ProfileError;
pub use profile::{Lid, LinkLayer, Profile};
pub use softib_sim::{DcqcnError, FaultError, Faults};
pub use softib_transport::{Access, Counters, Dcqcn, Health, Limits, Rate, Remote, Status};
pub use softib_wire::{Gid, Immediate, Key, Mtu, Psn, Qpn};
pub use verbs::{ConnectOptions, Endpoint};
