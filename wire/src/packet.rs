//! Headers and payload together.

use crate::{EmitError, Header, Mtu, ParseError};

/// A transport packet: the UDP payload of a RoCEv2 datagram, without its ICRC.
///
/// What a receiver must ignore and no header field keeps (the values of pad bytes, and the
/// reserved byte of the DETH and XRCETH) is emitted as zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Packet<'a> {
    /// The BTH and the extension headers.
    pub header: Header,
    /// The data, without padding.
    pub payload: &'a [u8],
}

impl<'a> Packet<'a> {
    /// The length of the longest packet.
    pub const MAX_LEN: usize = Header::MAX_LEN_WITH_PAYLOAD + Mtu::Mtu4096.bytes() as usize;

    /// A packet with these headers and data.
    pub const fn new(header: Header, payload: &'a [u8]) -> Self {
        Self { header, payload }
    }

    /// Reads a packet that fills `bytes`.
    #[inline]
    pub fn parse(bytes: &'a [u8]) -> Result<Self, ParseError> {
        let (header, pad) = Header::parse(bytes)?;
        let padded = &bytes[header.wire_len()..];
        if !padded.len().is_multiple_of(4) {
            return Err(ParseError::Misaligned(padded.len()));
        }
        let len =
            padded.len().checked_sub(pad.into()).ok_or(ParseError::PaddingWithoutPayload(pad))?;
        if len > Mtu::Mtu4096.bytes() as usize {
            return Err(ParseError::Oversized(len));
        }
        if len != 0
            && !header.operation.carries_payload()
            && let Some(opcode) = header.opcode()
        {
            return Err(ParseError::UnexpectedPayload { opcode, len });
        }
        Ok(Self { header, payload: &padded[..len] })
    }

    /// The length that [`emit`](Self::emit) writes.
    pub fn wire_len(&self) -> usize {
        self.header.packet_len(self.payload.len())
    }

    /// Writes the packet at the start of `buffer`, and returns its length.
    pub fn emit(&self, buffer: &mut [u8]) -> Result<usize, EmitError> {
        self.header.emit(self.payload.len(), buffer)?.copy_from_slice(self.payload);
        Ok(self.wire_len())
    }
}
