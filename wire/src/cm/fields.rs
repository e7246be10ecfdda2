//! Cursors over the big-endian bit fields of a MAD.
//!
//! Messages have fixed layouts that fill a MAD exactly, so no input can lead a cursor astray.

use super::Mad;

pub(super) struct Reader<'a> {
    bytes: &'a [u8; Mad::LEN],
    bit: usize,
}

impl<'a> Reader<'a> {
    pub fn new(bytes: &'a [u8; Mad::LEN]) -> Self {
        Self { bytes, bit: 0 }
    }

    pub fn flag(&mut self) -> bool {
        self.take(1) == 1
    }

    pub fn u8(&mut self, width: usize) -> u8 {
        self.take(width) as u8
    }

    pub fn u16(&mut self, width: usize) -> u16 {
        self.take(width) as u16
    }

    pub fn u32(&mut self, width: usize) -> u32 {
        self.take(width) as u32
    }

    pub fn u64(&mut self) -> u64 {
        u64::from_be_bytes(self.bytes())
    }

    pub fn bytes<const N: usize>(&mut self) -> [u8; N] {
        let start = self.bit / 8;
        self.bit += 8 * N;
        core::array::from_fn(|i| self.bytes[start + i])
    }

    /// Passes over reserved bits.
    pub fn after(&mut self, width: usize) -> &mut Self {
        self.bit += width;
        self
    }

    fn take(&mut self, width: usize) -> u64 {
        let bits = self.bit..self.bit + width;
        self.bit = bits.end;
        bits.fold(0, |value, bit| value << 1 | u64::from(self.bytes[bit / 8] >> (7 - bit % 8) & 1))
    }
}

pub(super) struct Writer<'a> {
    bytes: &'a mut [u8; Mad::LEN],
    bit: usize,
}

impl<'a> Writer<'a> {
    /// `bytes` must be zeros.
    pub fn new(bytes: &'a mut [u8; Mad::LEN]) -> Self {
        Self { bytes, bit: 0 }
    }

    pub fn put(&mut self, width: usize, value: impl Into<u64>) -> &mut Self {
        let value = value.into();
        for (bit, shift) in (self.bit..).zip((0..width).rev()) {
            self.bytes[bit / 8] |= ((value >> shift & 1) as u8) << (7 - bit % 8);
        }
        self.skip(width)
    }

    pub fn bytes(&mut self, bytes: &[u8]) -> &mut Self {
        self.bytes[self.bit / 8..][..bytes.len()].copy_from_slice(bytes);
        self.skip(8 * bytes.len())
    }

    pub fn skip(&mut self, width: usize) -> &mut Self {
        self.bit += width;
        self
    }
}
