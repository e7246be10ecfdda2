//! A userspace RoCEv2 device.
