//! The messages that refuse or end a connection: REJ, DREQ and DREP.

use super::fields::{Reader, Writer};
use super::{CommId, Error, RejectReason, Subject};
use crate::Qpn;

/// A refusal of a REQ or REP, or the withdrawal of one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rej {
    /// The sender's name for the connection, if it has one.
    pub local_id: CommId,
    /// The receiver's name for the connection, if the sender knows it.
    pub remote_id: CommId,
    /// The message refused.
    pub subject: Subject,
    /// How many bytes of [`Self::info`] count.
    pub info_len: u8,
    /// Why.
    pub reason: RejectReason,
    /// Depends on the reason. For [`RejectReason::TIMEOUT`] it is the sender's node GUID.
    pub info: [u8; Self::INFO_LEN],
    /// The application's bytes.
    pub private_data: [u8; Self::PRIVATE_LEN],
}

impl Rej {
    /// The length of [`Self::info`].
    pub const INFO_LEN: usize = 72;
    /// The length of [`Self::private_data`].
    pub const PRIVATE_LEN: usize = 148;

    pub(super) fn read(r: &mut Reader<'_>) -> Result<Self, Error> {
        Ok(Self {
            local_id: CommId(r.u32(32)),
            remote_id: CommId(r.u32(32)),
            subject: Subject(r.u8(2)),
            info_len: check_info_len(r.after(6).u8(7))?,
            reason: RejectReason(r.after(1).u16(16)),
            info: r.bytes(),
            private_data: r.bytes(),
        })
    }

    pub(super) fn write(&self, w: &mut Writer<'_>) {
        w.put(32, self.local_id.0).put(32, self.remote_id.0);
        w.put(2, self.subject.0).skip(6).put(7, self.info_len).skip(1).put(16, self.reason.0);
        w.bytes(&self.info).bytes(&self.private_data);
    }
}

pub(super) fn check_info_len(len: u8) -> Result<u8, Error> {
    if usize::from(len) <= Rej::INFO_LEN { Ok(len) } else { Err(Error::InfoLength(len)) }
}

/// A request to disconnect.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dreq {
    /// The sender's name for the connection.
    pub local_id: CommId,
    /// The receiver's name for the connection.
    pub remote_id: CommId,
    /// The receiver's QP.
    pub remote_qpn: Qpn,
    /// The application's bytes.
    pub private_data: [u8; Self::PRIVATE_LEN],
}

impl Dreq {
    /// The length of [`Self::private_data`].
    pub const PRIVATE_LEN: usize = 220;

    pub(super) fn read(r: &mut Reader<'_>) -> Self {
        Self {
            local_id: CommId(r.u32(32)),
            remote_id: CommId(r.u32(32)),
            remote_qpn: Qpn::truncate(r.u32(24)),
            private_data: r.after(8).bytes(),
        }
    }

    pub(super) fn write(&self, w: &mut Writer<'_>) {
        w.put(32, self.local_id.0).put(32, self.remote_id.0);
        w.put(24, self.remote_qpn.get()).skip(8).bytes(&self.private_data);
    }
}

/// The confirmation of a [`Dreq`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Drep {
    /// The sender's name for the connection.
    pub local_id: CommId,
    /// The receiver's name for the connection.
    pub remote_id: CommId,
    /// The application's bytes.
    pub private_data: [u8; Self::PRIVATE_LEN],
}

impl Drep {
    /// The length of [`Self::private_data`].
    pub const PRIVATE_LEN: usize = 224;

    pub(super) fn read(r: &mut Reader<'_>) -> Self {
        Self { local_id: CommId(r.u32(32)), remote_id: CommId(r.u32(32)), private_data: r.bytes() }
    }

    pub(super) fn write(&self, w: &mut Writer<'_>) {
        w.put(32, self.local_id.0).put(32, self.remote_id.0).bytes(&self.private_data);
    }
}
