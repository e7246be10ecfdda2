//! The verbs on live devices, over loopback.

mod addresses;
mod buffers;
mod congestion;
mod objects;
mod progress;
mod rig;
mod settings;
mod sharing;
mod threads;
