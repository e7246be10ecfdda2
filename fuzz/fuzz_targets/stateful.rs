//! Runs [`softib_fuzz::stateful`].

#![cfg_attr(fuzzing, no_main)]

softib_fuzz::main!(stateful);
