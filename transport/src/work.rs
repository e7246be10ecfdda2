//! Work requests, as programs post them.

use softib_wire::{Immediate, Key, QKey, Qpn, Trailer};

use crate::{AddressVector, Binding, WorkKind};

/// A scatter/gather entry: a range of a local memory region. It has the layout of `struct ibv_sge`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Sge {
    /// Where the range starts, among the region's addresses.
    pub addr: u64,
    /// Its length.
    pub len: u32,
    /// The region's key.
    pub lkey: Key,
}

impl Sge {
    pub(crate) fn total_len(list: &[Self]) -> u64 {
        list.iter().map(|sge| u64::from(sge.len)).sum()
    }
}

/// A place in the peer's memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Remote {
    /// The address.
    pub addr: u64,
    /// The key that the peer gave out for it.
    pub rkey: Key,
}

impl Remote {
    /// The place `bytes` further on.
    #[must_use]
    pub const fn offset(self, bytes: u64) -> Self {
        Self { addr: self.addr.wrapping_add(bytes), ..self }
    }
}

/// A request for a receive queue.
#[derive(Clone, Copy, Debug)]
pub struct RecvRequest<'a> {
    /// Comes back in the completion.
    pub id: u64,
    /// Where the message goes. On UD the first 40 bytes take the GRH.
    pub sges: &'a [Sge],
}

/// A request for a send queue.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct SendRequest<'a> {
    /// Comes back in the completion.
    pub id: u64,
    /// What to do.
    pub op: SendOp,
    /// The bytes to send, or the place for those that a READ or an atomic brings back.
    pub data: Data<'a>,
    /// How to do it.
    pub flags: SendFlags,
    /// Where a datagram goes. Connected queue pairs ignore it.
    pub destination: Option<Destination>,
}

impl<'a> SendRequest<'a> {
    /// A signaled request on registered memory.
    pub const fn new(id: u64, op: SendOp, sges: &'a [Sge]) -> Self {
        Self { id, op, data: Data::Sges(sges), flags: SendFlags::SIGNALED, destination: None }
    }

    /// A signaled SEND or WRITE whose bytes are copied when it is posted.
    pub const fn inline(id: u64, op: SendOp, bytes: &'a [u8]) -> Self {
        Self { data: Data::Inline(bytes), ..Self::new(id, op, &[]) }
    }

    /// The request with exactly these flags.
    #[must_use]
    pub const fn flags(self, flags: SendFlags) -> Self {
        Self { flags, ..self }
    }

    /// The request as a datagram to `destination`.
    #[must_use]
    pub const fn to(self, destination: Destination) -> Self {
        Self { destination: Some(destination), ..self }
    }
}

/// The local bytes of a [`SendRequest`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Data<'a> {
    /// Registered memory, which is read or written until the request completes.
    Sges(&'a [Sge]),
    /// Bytes that need no region, because posting copies them.
    Inline(&'a [u8]),
}

/// What a [`SendRequest`] does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SendOp {
    /// Fills the peer's next receive.
    Send(Trailer),
    /// Writes to the peer's memory. With immediate data, it also completes a receive.
    Write(Remote, Option<Immediate>),
    /// Reads from the peer's memory.
    Read(Remote),
    /// Adds to an aligned 64-bit word, and brings back its old value.
    FetchAdd(Remote, u64),
    /// Replaces an aligned 64-bit word if it has a given value, and brings back its old value.
    CompareSwap {
        /// The word.
        remote: Remote,
        /// The value that it must have.
        compare: u64,
        /// The value that it then gets.
        swap: u64,
    },
    /// Writes an aligned 64-bit word in one step.
    AtomicWrite(Remote, [u8; 8]),
    /// Binds a memory window.
    Bind(Binding),
    /// Unbinds a type 2 memory window of this adapter.
    Invalidate(Key),
}

impl SendOp {
    /// A plain SEND.
    pub const SEND: Self = Self::Send(Trailer::None);

    /// The kind that its completion has.
    pub const fn kind(&self) -> WorkKind {
        match self {
            Self::Send(_) => WorkKind::Send,
            Self::Write(..) => WorkKind::Write,
            Self::Read(_) => WorkKind::Read,
            Self::FetchAdd(..) => WorkKind::FetchAdd,
            Self::CompareSwap { .. } => WorkKind::CompareSwap,
            Self::AtomicWrite(..) => WorkKind::AtomicWrite,
            Self::Bind(_) => WorkKind::Bind,
            Self::Invalidate(_) => WorkKind::Invalidate,
        }
    }

    /// The place in the peer's memory that it reaches for.
    pub const fn remote(&self) -> Option<Remote> {
        match *self {
            Self::Write(remote, _)
            | Self::Read(remote)
            | Self::FetchAdd(remote, _)
            | Self::CompareSwap { remote, .. }
            | Self::AtomicWrite(remote, _) => Some(remote),
            Self::Send(_) | Self::Bind(_) | Self::Invalidate(_) => None,
        }
    }

    /// Whether it streams local bytes to the peer.
    pub(crate) const fn carries_data(&self) -> bool {
        matches!(self, Self::Send(_) | Self::Write(..))
    }

    /// Whether it puts nothing on the wire.
    pub(crate) const fn is_local(&self) -> bool {
        matches!(self, Self::Bind(_) | Self::Invalidate(_))
    }

    /// Whether only a response of its own completes it: a READ or an atomic.
    pub(crate) const fn needs_response(&self) -> bool {
        !self.carries_data() && !self.is_local()
    }
}

bitflags::bitflags! {
    /// How a [`SendRequest`] is carried out. The values are those of `enum ibv_send_flags`.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct SendFlags: u32 {
        /// Start only when the READs and atomics before it are complete.
        const FENCE = 1;
        /// Make a completion on success too.
        const SIGNALED = 2;
        /// Wake a receiver that waits for solicited completions.
        const SOLICITED = 4;
    }
}

/// Where a datagram goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Destination {
    /// The port, or a multicast group.
    pub address: AddressVector,
    /// The queue pair there, or [`Qpn::MULTICAST`].
    pub qpn: Qpn,
    /// That queue pair's Q_Key.
    pub qkey: QKey,
}
