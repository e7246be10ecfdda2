//! Service ID resolution (SIDR): how a client learns the UD QP behind a service.

use super::fields::{Reader, Writer};
use super::teardown::check_info_len;
use super::{CommId, Error, Rej, ServiceId, SidrStatus};
use crate::{PKey, QKey, Qpn};

/// Asks for the QP number and Q_Key of a service.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SidrReq {
    /// The sender's name for the exchange.
    pub request_id: CommId,
    /// The partition asked for.
    pub pkey: PKey,
    /// The listener asked for.
    pub service: ServiceId,
    /// The application's bytes, after an [`IpHeader`](super::IpHeader) if `rdma_cm` sent them.
    pub private_data: [u8; Self::PRIVATE_LEN],
}

impl SidrReq {
    /// The length of [`Self::private_data`].
    pub const PRIVATE_LEN: usize = 216;

    pub(super) fn read(r: &mut Reader<'_>) -> Self {
        Self {
            request_id: CommId(r.u32(32)),
            pkey: PKey(r.u16(16)),
            service: ServiceId(r.after(16).u64()),
            private_data: r.bytes(),
        }
    }

    pub(super) fn write(&self, w: &mut Writer<'_>) {
        w.put(32, self.request_id.0).put(16, self.pkey.0).skip(16).put(64, self.service.0);
        w.bytes(&self.private_data);
    }
}

/// The answer to a [`SidrReq`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SidrRep {
    /// The request answered.
    pub request_id: CommId,
    /// Whether the QP number and Q_Key are valid.
    pub status: SidrStatus,
    /// How many bytes of [`Self::info`] count.
    pub info_len: u8,
    /// The vendor whose options are in [`Mad::modifier`](super::Mad::modifier), or 0.
    pub vendor_id: u32,
    /// The QP to send to.
    pub qpn: Qpn,
    /// The service that was asked for.
    pub service: ServiceId,
    /// The Q_Key to send with.
    pub qkey: QKey,
    /// Depends on the status.
    pub info: [u8; Rej::INFO_LEN],
    /// The application's bytes.
    pub private_data: [u8; Self::PRIVATE_LEN],
}

impl SidrRep {
    /// The length of [`Self::private_data`].
    pub const PRIVATE_LEN: usize = 136;

    pub(super) fn read(r: &mut Reader<'_>) -> Result<Self, Error> {
        let (request_id, status) = (CommId(r.u32(32)), SidrStatus(r.u8(8)));
        let info_len = check_info_len(r.u8(8))?;
        // The vendor ID was fitted into the spare bytes around the QP number.
        let (high, qpn, low) = (r.u32(16), Qpn::truncate(r.u32(24)), r.u32(8));
        Ok(Self {
            request_id,
            status,
            info_len,
            vendor_id: high << 8 | low,
            qpn,
            service: ServiceId(r.u64()),
            qkey: QKey(r.u32(32)),
            info: r.bytes(),
            private_data: r.bytes(),
        })
    }

    pub(super) fn write(&self, w: &mut Writer<'_>) {
        w.put(32, self.request_id.0).put(8, self.status.0).put(8, self.info_len);
        w.put(16, self.vendor_id >> 8).put(24, self.qpn.get()).put(8, self.vendor_id);
        w.put(64, self.service.0).put(32, self.qkey.0);
        w.bytes(&self.info).bytes(&self.private_data);
    }
}
