//! The device's entries in /sys and /dev, without root.

mod redirect;
