//! Runs [`softib_fuzz::packet`].

#![cfg_attr(fuzzing, no_main)]

softib_fuzz::main!(packet);
