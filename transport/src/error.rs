//! Why a verb is refused. What goes wrong later, on the wire, is an [`Incident`](crate::Incident).

use std::fmt;
use std::net::IpAddr;

use softib_wire::{Gid, Mtu};

use crate::{Access, AttributeMask, QpState, QpType, WorkKind};

/// A call that the adapter refuses. It has changed nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Error {
    #[error("no such {0} on this device")]
    NotFound(Object),
    #[error("the {0} is still in use")]
    InUse(Object),
    #[error("no room for another {object}: the limit is {limit}")]
    TooMany { object: Object, limit: u32 },
    #[error("{name} is {value}, and must be from {min} to {max}")]
    OutOfRange { name: &'static str, value: u64, min: u64, max: u64 },
    #[error("access {0} also needs LOCAL_WRITE")]
    NeedsLocalWrite(Access),
    #[error("{len} bytes at {addr:#x} run past the end of the address space")]
    RangeWraps { addr: u64, len: u64 },

    #[error("a QP cannot go from {from} to {to}")]
    Transition { from: QpState, to: QpState },
    #[error("{from} to {to} on {qp_type} also needs {missing}")]
    MissingAttributes { qp_type: QpType, from: QpState, to: QpState, missing: AttributeMask },
    #[error("{from} to {to} on {qp_type} does not take {extra}")]
    ExtraAttributes { qp_type: QpType, from: QpState, to: QpState, extra: AttributeMask },
    #[error("cur_qp_state is {assumed}, but the QP is in {actual}")]
    WrongCurrentState { assumed: QpState, actual: QpState },
    #[error("the send queue has not drained yet")]
    StillDraining,
    #[error("path_mtu {path} is above the link's active MTU of {link}")]
    MtuAboveLink { path: Mtu, link: Mtu },
    #[error("GID {0} is not the address of a peer")]
    NotAPeer(Gid),
    #[error("the peer {peer} and this device, {local}, are not of the same IP version")]
    OtherIpVersion { local: IpAddr, peer: IpAddr },
    #[error(
        "the peer {peer} cannot be reached from the loopback address {local}; \
         give this device one of the host's addresses with --addr or SOFTIB_ADDR"
    )]
    BeyondLoopback { local: IpAddr, peer: IpAddr },

    #[error("the QP is in {0}, and takes sends only from RTS on")]
    NotReadyToSend(QpState),
    #[error("the QP is in RESET, and takes receives only from INIT on")]
    NotReadyToReceive,
    #[error("the send queue's {0} entries are taken; they are freed by polling completions")]
    SendQueueFull(u32),
    #[error(
        "the send queue's {0} entries are taken and none is signaled, so none will ever be freed; \
         signal at least one request in every {0}"
    )]
    SendQueueFullUnsignaled(u32),
    #[error("the receive queue's {0} entries are taken")]
    ReceiveQueueFull(u32),
    #[error("the QP takes its receives from an SRQ; post them there")]
    ReceivesAreShared,
    #[error("{qp_type} does not support {kind}")]
    UnsupportedOperation { qp_type: QpType, kind: WorkKind },
    #[error("the device has no atomics, so it cannot do a {0}")]
    NoAtomics(WorkKind),
    #[error("{0} cannot be inline")]
    CannotInline(WorkKind),
    #[error("a send on UD needs an address handle, a QP number and a Q_Key")]
    NoDestination,

    #[error("GID {0} is not a multicast address")]
    NotMulticast(Gid),
    #[error("only UD can join a multicast group, and the QP is {0}")]
    MulticastNeedsUd(QpType),

    #[error("a fault rule failed this registration")]
    RegistrationSabotaged,
    #[error("the device has failed, by a fault rule; its objects can only be destroyed")]
    DeviceFatal,
}

impl Error {
    /// Checks that the parameter `name` lies in `min..=max`.
    pub fn check_range<T: Into<u64>>(
        name: &'static str,
        value: T,
        min: T,
        max: T,
    ) -> Result<(), Self> {
        let (value, min, max) = (value.into(), min.into(), max.into());
        if (min..=max).contains(&value) {
            return Ok(());
        }
        Err(Self::OutOfRange { name, value, min, max })
    }

    pub(crate) fn check_room(object: Object, count: usize, limit: u32) -> Result<(), Self> {
        if count < limit as usize { Ok(()) } else { Err(Self::TooMany { object, limit }) }
    }
}

/// A kind of thing that an adapter holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Object {
    ProtectionDomain,
    MemoryRegion,
    MemoryWindow,
    CompletionQueue,
    SharedReceiveQueue,
    QueuePair,
    MulticastGroup,
    MulticastMember,
}

impl fmt::Display for Object {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::ProtectionDomain => "protection domain",
            Self::MemoryRegion => "memory region",
            Self::MemoryWindow => "memory window",
            Self::CompletionQueue => "completion queue",
            Self::SharedReceiveQueue => "shared receive queue",
            Self::QueuePair => "queue pair",
            Self::MulticastGroup => "multicast group",
            Self::MulticastMember => "member of the multicast group",
        })
    }
}
