//! Running a test in a process of its own, and measuring that process.

use std::alloc::System;
use std::process::{Command, Stdio};

use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

const MARK: &str = "ENDURANCE_CHILD";

/// A command that runs the calling test again, in which [`is_child`] holds.
pub fn child() -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    let test = std::thread::current().name().expect("a test's thread has its name").to_owned();
    command.args(["--exact", &test, "--nocapture"]).env(MARK, "1");
    command
}

pub fn is_child() -> bool {
    std::env::var_os(MARK).is_some()
}

/// Runs `test` where no other test disturbs the counts. The parent gets its standard error.
#[track_caller]
pub fn alone(test: impl FnOnce()) -> String {
    if is_child() {
        test();
        return String::new();
    }
    let output = child().stdin(Stdio::null()).output().unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr).into_owned();
    assert!(String::from_utf8_lossy(&output.stdout).contains(" 1 passed"), "{stderr}");
    stderr
}

/// The bytes that are allocated now.
pub fn heap() -> usize {
    let stats = ALLOCATOR.stats();
    stats.bytes_allocated - stats.bytes_deallocated
}
