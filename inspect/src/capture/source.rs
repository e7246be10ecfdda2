//! A buffered input that lends any number of bytes at once.

use std::io::{self, ErrorKind, Read};

use super::Stop;

pub struct Source<'a> {
    input: &'a mut dyn Read,
    buffer: Vec<u8>,
    start: usize,
    end: usize,
}

impl<'a> Source<'a> {
    pub fn new(input: &'a mut dyn Read) -> Self {
        Self { input, buffer: vec![0; 128 << 10], start: 0, end: 0 }
    }

    /// The next `len` bytes, or fewer at the end of the input.
    pub fn peek(&mut self, len: usize) -> io::Result<&[u8]> {
        if self.end - self.start < len {
            self.fill(len)?;
        }
        Ok(&self.buffer[self.start..self.end.min(self.start + len)])
    }

    /// Consumes exactly `len` bytes.
    pub(super) fn next(&mut self, len: usize) -> Result<&[u8], Stop> {
        if self.peek(len)?.len() < len {
            return Err(Stop::cut_off());
        }
        self.start += len;
        Ok(&self.buffer[self.start - len..self.start])
    }

    /// Consumes what is at hand, which is nothing only at the end of the input.
    pub fn next_chunk(&mut self) -> io::Result<&[u8]> {
        self.peek(1)?;
        let start = std::mem::replace(&mut self.start, self.end);
        Ok(&self.buffer[start..self.end])
    }

    pub fn at_end(&mut self) -> io::Result<bool> {
        Ok(self.peek(1)?.is_empty())
    }

    fn fill(&mut self, len: usize) -> io::Result<()> {
        self.buffer.copy_within(self.start..self.end, 0);
        (self.start, self.end) = (0, self.end - self.start);
        while self.end < len {
            // Growing as the bytes arrive keeps a false length from costing memory.
            if self.end == self.buffer.len() {
                self.buffer.resize(2 * self.end, 0);
            }
            match self.input.read(&mut self.buffer[self.end..]) {
                Ok(0) => break,
                Ok(count) => self.end += count,
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}

impl Read for Source<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        self.peek(1)?;
        let count = (&self.buffer[self.start..self.end]).read(out)?;
        self.start += count;
        Ok(count)
    }
}
