//! RoCEv2 packets to bytes and back, with the ICRC.
