//! What the tests of live devices share. Each test binary uses a part.

#![allow(dead_code, unused_imports)]

pub mod rig;

use std::time::{Duration, Instant};

/// The limit of every wait.
pub const PATIENCE: Duration = Duration::from_secs(30);

/// Waits for something that another thread or process brings about.
#[track_caller]
pub fn eventually<T>(mut look: impl FnMut() -> Result<T, String>) -> T {
    let start = Instant::now();
    loop {
        match look() {
            Ok(found) => return found,
            Err(complaint) => assert!(start.elapsed() < PATIENCE, "{complaint}"),
        }
        std::thread::sleep(Duration::from_millis(1));
    }
}

pub async fn within_time(test: impl Future<Output = ()>) {
    tokio::time::timeout(2 * PATIENCE, test).await.expect("the test to end");
}

pub fn descriptors() -> usize {
    std::fs::read_dir("/proc/self/fd").unwrap().count()
}

pub fn threads() -> usize {
    std::fs::read_dir("/proc/self/task").unwrap().count()
}
