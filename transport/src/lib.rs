//! An InfiniBand channel adapter as a state machine, without I/O.
