//! A progress bar for a file that is being read.

use std::fs::File;
use std::io::{self, Read};

use crate::bar::Bar;

pub struct Progress {
    file: File,
    /// A pipe has no size.
    size: Option<u64>,
    done: u64,
    bar: Bar,
}

impl Progress {
    pub fn new(file: File, visible: bool) -> Self {
        let size = file.metadata().ok().map(|it| it.len()).filter(|&len| len != 0);
        Self { file, size, done: 0, bar: Bar::new(visible) }
    }
}

impl Read for Progress {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.file.read(buffer)?;
        self.done += count as u64;
        let Self { size, done, .. } = *self;
        self.bar.show(size.map(|size| done as f64 / size as f64), || match size {
            Some(size) => format!("{} MiB of {}", done >> 20, size >> 20),
            None => format!("{} MiB", done >> 20),
        });
        Ok(count)
    }
}
