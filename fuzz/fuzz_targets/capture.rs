//! Runs [`softib_fuzz::capture`].

#![cfg_attr(fuzzing, no_main)]

softib_fuzz::main!(capture);
