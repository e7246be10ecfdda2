//! A progress bar on standard error, for a file that is being read.

use std::fs::File;
use std::io::{self, Read, Write};
use std::time::{Duration, Instant};

/// Also the time before the first drawing, so that a small file shows no bar.
const INTERVAL: Duration = Duration::from_millis(100);
const WIDTH: usize = 30;
const CLEAR_LINE: &str = "\r\x1b[K";

pub struct Progress {
    file: File,
    /// A pipe has no size.
    size: Option<u64>,
    done: u64,
    /// When to draw next, if at all.
    due: Option<Instant>,
    drawn: bool,
}

impl Progress {
    pub fn new(file: File, visible: bool) -> Self {
        let size = file.metadata().ok().map(|it| it.len()).filter(|&len| len != 0);
        Self { file, size, done: 0, due: visible.then(|| Instant::now() + INTERVAL), drawn: false }
    }

    fn draw(&mut self) {
        let mut line = format!("{} MiB", self.done >> 20);
        if let Some(size) = self.size {
            let share = (self.done as f64 / size as f64).min(1.0);
            let bar = "=".repeat((share * WIDTH as f64) as usize);
            line = format!("[{bar:WIDTH$}] {:3.0}%  {line} of {}", 100.0 * share, size >> 20);
        }
        let _ = io::stderr().write_all(format!("{CLEAR_LINE}{line}").as_bytes());
        (self.due, self.drawn) = (Some(Instant::now() + INTERVAL), true);
    }
}

impl Read for Progress {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.file.read(buffer)?;
        self.done += count as u64;
        if self.due.is_some_and(|due| Instant::now() >= due) {
            self.draw();
        }
        Ok(count)
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.drawn {
            let _ = io::stderr().write_all(CLEAR_LINE.as_bytes());
        }
    }
}
