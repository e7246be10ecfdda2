//! Tells the build script of `softib-cli` where this crate's source is.
//!
//! It names no file to watch, so that Cargo runs it again for each git revision, which has a path
//! of its own.

fn main() {
    let source = std::env::var("CARGO_MANIFEST_DIR").expect("Cargo sets it");
    println!("cargo::metadata=source={source}");
}
