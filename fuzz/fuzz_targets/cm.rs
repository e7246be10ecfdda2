//! Runs [`softib_fuzz::cm`].

#![cfg_attr(fuzzing, no_main)]

softib_fuzz::main!(cm);
