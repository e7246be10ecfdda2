//! Runs [`softib_fuzz::round_trip`].

#![cfg_attr(fuzzing, no_main)]

softib_fuzz::main!(round_trip);
