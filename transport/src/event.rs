//! What an adapter announces by itself.

use softib_wire::Qpn;

use crate::{CqId, Health, SrqId};

/// A completion notification or an asynchronous event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// An armed completion queue got a completion, and is no longer armed.
    Completion(CqId),
    /// A completion was lost because its queue was full (`IBV_EVENT_CQ_ERR`).
    CqOverrun(CqId),
    /// A shared receive queue fell below its limit, which is now off.
    SrqLimit(SrqId),
    /// Something happened to a queue pair.
    Qp(Qpn, QpEvent),
    /// The [connection manager](crate::Adapter::cm) has new events.
    Cm,
    /// The port went down or came back, or the device failed (`IBV_EVENT_PORT_ERR`,
    /// `IBV_EVENT_PORT_ACTIVE`, `IBV_EVENT_DEVICE_FATAL`).
    Health(Health),
}

/// An asynchronous event of a queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum QpEvent {
    /// It is in ERR for a reason that no completion could report (`IBV_EVENT_QP_FATAL`).
    Fatal,
    /// It is in ERR because the peer sent an invalid request (`IBV_EVENT_QP_REQ_ERR`).
    InvalidRequest,
    /// It is in ERR because the peer reached for memory that it may not (`IBV_EVENT_QP_ACCESS_ERR`).
    AccessViolation,
    /// It got its first packet while in RTR (`IBV_EVENT_COMM_EST`).
    Established,
    /// It is in SQD, and the requests that had started are done (`IBV_EVENT_SQ_DRAINED`).
    SendQueueDrained,
    /// It is in ERR, and takes no more from its SRQ (`IBV_EVENT_QP_LAST_WQE_REACHED`).
    LastWqeReached,
}
