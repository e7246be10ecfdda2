//! A progress bar on standard error.

use std::io::{self, Write};
use std::time::{Duration, Instant};

/// Also the time before the first drawing, so that a short job shows no bar.
const INTERVAL: Duration = Duration::from_millis(100);
const WIDTH: usize = 30;
const CLEAR_LINE: &str = "\r\x1b[K";

pub struct Bar {
    /// When to draw next, if at all.
    due: Option<Instant>,
    drawn: bool,
}

impl Bar {
    pub fn new(visible: bool) -> Self {
        Self { due: visible.then(|| Instant::now() + INTERVAL), drawn: false }
    }

    /// Draws the `share` that is done, if it is known, and a few words, unless it just has.
    pub fn show(&mut self, share: Option<f64>, words: impl FnOnce() -> String) {
        if self.due.is_none_or(|due| Instant::now() < due) {
            return;
        }
        let bar = share.map_or_else(String::new, |share| {
            let filled = "=".repeat((share.min(1.0) * WIDTH as f64) as usize);
            format!("[{filled:WIDTH$}] {:3.0}%  ", 100.0 * share.min(1.0))
        });
        let _ = io::stderr().write_all(format!("{CLEAR_LINE}{bar}{}", words()).as_bytes());
        (self.due, self.drawn) = (Some(Instant::now() + INTERVAL), true);
    }
}

impl Drop for Bar {
    fn drop(&mut self) {
        if self.drawn {
            let _ = io::stderr().write_all(CLEAR_LINE.as_bytes());
        }
    }
}
