//! The softib transport in virtual time, over a faulty link.
//!
//! A [`Network`] joins real [`Adapter`](softib_transport::Adapter)s by links that drop, duplicate,
//! reorder, delay and corrupt packets. Nothing sleeps, and the same seed gives the same run.

#![forbid(unsafe_code)]

mod faults;
mod network;

pub use faults::Faults;
pub use network::{HostId, Network};
