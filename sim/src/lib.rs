//! The softib transport in virtual time, over a faulty link.
//!
//! A [`Simulation`] runs your protocol, as async code, over simulated [`Connection`]s. Below it,
//! a [`Network`] joins real [`Adapter`](softib_transport::Adapter)s by links that misbehave as
//! [`Faults`] say. Nothing sleeps, and the same seed gives the same run. Live devices follow the
//! same rules, by the same code. The feature `fabric` adds a whole cluster's switches and workloads.

#![forbid(unsafe_code)]

mod dcqcn;
#[cfg(feature = "fabric")]
pub mod fabric;
mod faults;
mod network;
pub mod pcap;
mod simulation;

pub use dcqcn::{DcqcnError, parse_dcqcn};
pub use faults::{Damage, Direction, FaultError, Faults, Injector, Passage};
pub use network::{HostId, Network, Sighting};
pub use simulation::{Clock, Connection, Error, Message, Region, Simulation};
pub use softib_transport::{Access, Counters, Remote, Status};
pub use softib_wire::{Immediate, Key};
