//! Cursors over big-endian fields.

use crate::{ParseError, Part};

pub(crate) struct Reader<'a>(pub(crate) &'a [u8]);

impl Reader<'_> {
    #[inline]
    pub(crate) fn array<const N: usize>(&mut self, part: Part) -> Result<[u8; N], ParseError> {
        let (field, rest) = self.0.split_first_chunk().ok_or(ParseError::Truncated(part))?;
        self.0 = rest;
        Ok(*field)
    }

    #[inline]
    pub(crate) fn u32(&mut self, part: Part) -> Result<u32, ParseError> {
        self.array(part).map(u32::from_be_bytes)
    }

    #[inline]
    pub(crate) fn u64(&mut self, part: Part) -> Result<u64, ParseError> {
        self.array(part).map(u64::from_be_bytes)
    }
}

/// Fills a buffer whose length the caller has checked.
pub(crate) struct Writer<'a>(pub(crate) &'a mut [u8]);

impl Writer<'_> {
    #[inline]
    pub(crate) fn array<const N: usize>(&mut self, bytes: [u8; N]) {
        let (field, rest) = core::mem::take(&mut self.0).split_at_mut(N);
        field.copy_from_slice(&bytes);
        self.0 = rest;
    }

    #[inline]
    pub(crate) fn u32(&mut self, value: u32) {
        self.array(value.to_be_bytes());
    }

    #[inline]
    pub(crate) fn u64(&mut self, value: u64) {
        self.array(value.to_be_bytes());
    }
}
