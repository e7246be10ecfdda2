//! Runs [`softib_fuzz::settings`].

#![cfg_attr(fuzzing, no_main)]

softib_fuzz::main!(settings);
