//! The C ABI of libibverbs and librdmacm, on softib.
//!
//! This crate translates and holds no protocol logic. The `softib` command's build script links
//! it into shared libraries with the symbols that `exports/` lists, and embeds them.

#![allow(unsafe_code)]
#![allow(dead_code)]

pub mod abi;
mod entry;
mod event_queue;
mod kernel_forms;
mod names;
mod object;
mod process;
mod refusal;
mod sysfs;
mod unsupported;
