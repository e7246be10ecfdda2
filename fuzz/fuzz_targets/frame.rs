//! Runs [`softib_fuzz::frame`].

#![cfg_attr(fuzzing, no_main)]

softib_fuzz::main!(frame);
