//! The messages that set up a connection: REQ, MRA, REP and RTU.

use super::fields::{Reader, Writer};
use super::{CommId, Error, ServiceId, Subject, Timeout, TransportType};
use crate::{Gid, Mtu, PKey, Psn, QKey, Qpn};

/// A request for a connection. The fields of the RD service (EE contexts) are left out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Req {
    /// The sender's name for the connection.
    pub local_id: CommId,
    /// The vendor whose options are in [`Mad::modifier`](super::Mad::modifier), or 0.
    pub vendor_id: u32,
    /// The listener asked for.
    pub service: ServiceId,
    /// The sender's node GUID.
    pub guid: u64,
    /// Used by RD only.
    pub qkey: QKey,
    /// The sender's QP.
    pub qpn: Qpn,
    /// How many READs and atomics the sender will serve at once.
    pub responder_resources: u8,
    /// How many READs and atomics the sender wants to have outstanding.
    pub initiator_depth: u8,
    /// How long the sender waits for an answer.
    pub remote_response_timeout: Timeout,
    /// The service of both QPs.
    pub transport: TransportType,
    /// Whether the sender's ACKs carry credits.
    pub flow_control: bool,
    /// The first PSN that the sender expects to *receive*.
    pub starting_psn: Psn,
    /// How long the sender may take to answer a REP.
    pub local_response_timeout: Timeout,
    /// `retry_cnt` for both QPs: three bits.
    pub retry_count: u8,
    /// The partition of both QPs.
    pub pkey: PKey,
    /// The path MTU of both QPs.
    pub mtu: Mtu,
    /// `rnr_retry` for the *receiver's* QP: three bits.
    pub rnr_retry_count: u8,
    /// How often either end may repeat a message: four bits.
    pub max_cm_retries: u8,
    /// Whether the sender's QP uses a shared receive queue.
    pub srq: bool,
    /// 1 for XRC: three bits.
    pub extended_transport: u8,
    /// The path of the connection.
    pub primary: Path,
    /// The path to fail over to.
    pub alternate: Option<Path>,
    /// The application's bytes, after an [`IpHeader`](super::IpHeader) if `rdma_cm` sent them.
    pub private_data: [u8; Self::PRIVATE_LEN],
}

impl Req {
    /// The length of [`Self::private_data`].
    pub const PRIVATE_LEN: usize = 92;

    pub(super) fn read(r: &mut Reader<'_>) -> Result<Self, Error> {
        Ok(Self {
            local_id: CommId(r.u32(32)),
            vendor_id: r.after(8).u32(24),
            service: ServiceId(r.u64()),
            guid: r.u64(),
            qkey: QKey(r.after(32).u32(32)),
            qpn: Qpn::truncate(r.u32(24)),
            responder_resources: r.u8(8),
            initiator_depth: r.after(24).u8(8),
            remote_response_timeout: Timeout::new(r.after(24).u8(5)),
            transport: TransportType(r.u8(2)),
            flow_control: r.flag(),
            starting_psn: Psn::truncate(r.u32(24)),
            local_response_timeout: Timeout::new(r.u8(5)),
            retry_count: r.u8(3),
            pkey: PKey(r.u16(16)),
            mtu: {
                let code = r.u8(4);
                Mtu::from_code(code).ok_or(Error::Mtu(code))?
            },
            rnr_retry_count: r.after(1).u8(3),
            max_cm_retries: r.u8(4),
            srq: r.flag(),
            extended_transport: r.u8(3),
            primary: Path::read(r),
            alternate: Some(Path::read(r)).filter(|path| *path != Path::default()),
            private_data: r.bytes(),
        })
    }

    pub(super) fn write(&self, w: &mut Writer<'_>) {
        w.put(32, self.local_id.0).skip(8).put(24, self.vendor_id);
        w.put(64, self.service.0).put(64, self.guid).skip(32).put(32, self.qkey.0);
        w.put(24, self.qpn.get()).put(8, self.responder_resources);
        w.skip(24).put(8, self.initiator_depth);
        w.skip(24).put(5, self.remote_response_timeout.code());
        w.put(2, self.transport.0).put(1, self.flow_control);
        w.put(24, self.starting_psn.get()).put(5, self.local_response_timeout.code());
        w.put(3, self.retry_count);
        w.put(16, self.pkey.0).put(4, self.mtu.code()).skip(1).put(3, self.rnr_retry_count);
        w.put(4, self.max_cm_retries).put(1, self.srq).put(3, self.extended_transport);
        self.primary.write(w);
        self.alternate.unwrap_or_default().write(w);
        w.bytes(&self.private_data);
    }
}

/// A path in a [`Req`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Path {
    /// The sender's LID; 0xffff on RoCE.
    pub local_lid: u16,
    /// The receiver's LID; 0xffff on RoCE.
    pub remote_lid: u16,
    /// The sender's GID.
    pub local_gid: Gid,
    /// The receiver's GID.
    pub remote_gid: Gid,
    /// Twenty bits.
    pub flow_label: u32,
    /// The static rate code: six bits.
    pub packet_rate: u8,
    /// DSCP and ECN.
    pub traffic_class: u8,
    /// The TTL.
    pub hop_limit: u8,
    /// Four bits.
    pub service_level: u8,
    /// Whether packets may go without a GRH, which on RoCE they never do.
    pub subnet_local: bool,
    /// The ACK timeout for the receiver's QP.
    pub ack_timeout: Timeout,
}

impl Path {
    fn read(r: &mut Reader<'_>) -> Self {
        Self {
            local_lid: r.u16(16),
            remote_lid: r.u16(16),
            local_gid: Gid(r.bytes()),
            remote_gid: Gid(r.bytes()),
            flow_label: r.u32(20),
            packet_rate: r.after(6).u8(6),
            traffic_class: r.u8(8),
            hop_limit: r.u8(8),
            service_level: r.u8(4),
            subnet_local: r.flag(),
            ack_timeout: Timeout::new(r.after(3).u8(8) >> 3),
        }
    }

    fn write(&self, w: &mut Writer<'_>) {
        w.put(16, self.local_lid).put(16, self.remote_lid);
        w.bytes(&self.local_gid.0).bytes(&self.remote_gid.0);
        w.put(20, self.flow_label).skip(6).put(6, self.packet_rate);
        w.put(8, self.traffic_class).put(8, self.hop_limit);
        w.put(4, self.service_level).put(1, self.subnet_local).skip(3);
        w.put(5, self.ack_timeout.code()).skip(3);
    }
}

/// Says that a REQ or REP has arrived, and that its answer will take longer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mra {
    /// The sender's name for the connection.
    pub local_id: CommId,
    /// The receiver's name for the connection.
    pub remote_id: CommId,
    /// The message that has arrived.
    pub subject: Subject,
    /// How long the answer may take.
    pub service_timeout: Timeout,
    /// The application's bytes.
    pub private_data: [u8; Self::PRIVATE_LEN],
}

impl Mra {
    /// The length of [`Self::private_data`].
    pub const PRIVATE_LEN: usize = 222;

    pub(super) fn read(r: &mut Reader<'_>) -> Self {
        Self {
            local_id: CommId(r.u32(32)),
            remote_id: CommId(r.u32(32)),
            subject: Subject(r.u8(2)),
            service_timeout: Timeout::new(r.after(6).u8(5)),
            private_data: r.after(3).bytes(),
        }
    }

    pub(super) fn write(&self, w: &mut Writer<'_>) {
        w.put(32, self.local_id.0).put(32, self.remote_id.0);
        w.put(2, self.subject.0).skip(6).put(5, self.service_timeout.code()).skip(3);
        w.bytes(&self.private_data);
    }
}

/// The acceptance of a [`Req`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rep {
    /// The sender's name for the connection.
    pub local_id: CommId,
    /// The receiver's name for the connection.
    pub remote_id: CommId,
    /// The vendor whose options are in [`Mad::modifier`](super::Mad::modifier), or 0.
    pub vendor_id: u32,
    /// Used by RD only.
    pub qkey: QKey,
    /// The sender's QP.
    pub qpn: Qpn,
    /// The first PSN that the sender expects to *receive*.
    pub starting_psn: Psn,
    /// How many READs and atomics the sender will serve at once.
    pub responder_resources: u8,
    /// How many READs and atomics the sender may have outstanding.
    pub initiator_depth: u8,
    /// How long the sender may take to acknowledge a packet.
    pub target_ack_delay: Timeout,
    /// 0 if the alternate path, if any, is accepted; 1 if failover is not supported; 2 if refused.
    pub failover: u8,
    /// Whether the sender's ACKs carry credits.
    pub flow_control: bool,
    /// `rnr_retry` for the *receiver's* QP: three bits.
    pub rnr_retry_count: u8,
    /// Whether the sender's QP uses a shared receive queue.
    pub srq: bool,
    /// The sender's node GUID.
    pub guid: u64,
    /// The application's bytes.
    pub private_data: [u8; Self::PRIVATE_LEN],
}

impl Rep {
    /// The length of [`Self::private_data`].
    pub const PRIVATE_LEN: usize = 196;

    pub(super) fn read(r: &mut Reader<'_>) -> Self {
        let (local_id, remote_id, qkey) = (CommId(r.u32(32)), CommId(r.u32(32)), QKey(r.u32(32)));
        // The vendor ID was fitted into three spare bytes.
        let (qpn, high) = (Qpn::truncate(r.u32(24)), r.u8(8));
        let middle = r.after(24).u8(8);
        let (starting_psn, low) = (Psn::truncate(r.u32(24)), r.u8(8));
        Self {
            local_id,
            remote_id,
            vendor_id: u32::from_be_bytes([0, high, middle, low]),
            qkey,
            qpn,
            starting_psn,
            responder_resources: r.u8(8),
            initiator_depth: r.u8(8),
            target_ack_delay: Timeout::new(r.u8(5)),
            failover: r.u8(2),
            flow_control: r.flag(),
            rnr_retry_count: r.u8(3),
            srq: r.flag(),
            guid: r.after(4).u64(),
            private_data: r.bytes(),
        }
    }

    pub(super) fn write(&self, w: &mut Writer<'_>) {
        let [_, high, middle, low] = self.vendor_id.to_be_bytes();
        w.put(32, self.local_id.0).put(32, self.remote_id.0).put(32, self.qkey.0);
        w.put(24, self.qpn.get()).put(8, high).skip(24).put(8, middle);
        w.put(24, self.starting_psn.get()).put(8, low);
        w.put(8, self.responder_resources).put(8, self.initiator_depth);
        w.put(5, self.target_ack_delay.code()).put(2, self.failover).put(1, self.flow_control);
        w.put(3, self.rnr_retry_count).put(1, self.srq).skip(4);
        w.put(64, self.guid).bytes(&self.private_data);
    }
}

/// "Ready to use": the confirmation of a [`Rep`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rtu {
    /// The sender's name for the connection.
    pub local_id: CommId,
    /// The receiver's name for the connection.
    pub remote_id: CommId,
    /// The application's bytes.
    pub private_data: [u8; Self::PRIVATE_LEN],
}

impl Rtu {
    /// The length of [`Self::private_data`].
    pub const PRIVATE_LEN: usize = 224;

    pub(super) fn read(r: &mut Reader<'_>) -> Self {
        Self { local_id: CommId(r.u32(32)), remote_id: CommId(r.u32(32)), private_data: r.bytes() }
    }

    pub(super) fn write(&self, w: &mut Writer<'_>) {
        w.put(32, self.local_id.0).put(32, self.remote_id.0).bytes(&self.private_data);
    }
}
