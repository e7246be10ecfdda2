//! What can go wrong.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;

use crate::verbs::Refusal;
use crate::{FaultError, Status};

/// The result of most calls.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Error {
    /// The device refused a verb, and changed nothing.
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// A work request completed with an error, which has ended its connection.
    #[error("the work request failed: {0}")]
    Failed(Status),
    #[error("the connection is closed")]
    Closed,
    #[error("a connection must be made inside a tokio runtime")]
    NoRuntime,
    #[error("{len} bytes at offset {offset} are outside the region of {size}")]
    OutsideRegion { offset: u64, len: u64, size: u64 },
    #[error("objects of two devices cannot be used together")]
    OtherDevice,
    #[error("the device belongs to the parent process; after a fork, open one anew")]
    Forked,

    #[error("{name} is {value:?}, and should be {expected}")]
    Setting { name: &'static str, value: String, expected: &'static str },
    #[cfg(feature = "profiles")]
    #[error(transparent)]
    Profile(#[from] crate::ProfileError),
    #[error(
        "an InfiniBand port needs a LID, and {0} has none; give no address, \
         or one from 127.47.0.1 to 127.47.191.255, which ends in the LID"
    )]
    NoLid(IpAddr),
    #[error("bad fault rule: {0}")]
    Fault(FaultError),
    #[error("cannot write statistics to {}: {cause}", path.display())]
    Stats { path: PathBuf, cause: io::Error },
    #[error("bad DCQCN setting: {0}")]
    Dcqcn(crate::DcqcnError),
    #[error("cannot write the capture {}: {cause}", path.display())]
    Capture { path: PathBuf, cause: io::Error },
    #[error(
        "{0} is not an address of this host; give one that `ip address` lists, \
         or none to stay on loopback"
    )]
    ForeignAddress(IpAddr),
    #[error(
        "another process has bound UDP {0}, and is not a softib of this user's that was given the \
         address too; stop it, or give this device another address"
    )]
    AddressTaken(SocketAddr),
    #[error("256 devices share {0} already, and no more can; give this one another address")]
    AddressFull(IpAddr),
    /// An Ethernet link cannot be had.
    #[error("{0}")]
    Link(String),
    #[error(
        "UDP port {0} is held on every address, as the kernel's rdma_rxe holds it; \
         give both ends another with --port or SOFTIB_PORT"
    )]
    PortTaken(u16),
    #[error("{interface} has an MTU of {mtu}, too small for any RoCE packet")]
    LinkTooNarrow { interface: String, mtu: u32 },
    #[error("cannot {action}: {cause}")]
    Io { action: &'static str, cause: io::Error },
}

/// Lets one function use `?` on both the network and RDMA.
impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match &error {
            Error::Io { cause, .. } => cause.kind(),
            Error::Closed => io::ErrorKind::NotConnected,
            Error::Failed(_) => io::ErrorKind::ConnectionAborted,
            Error::ForeignAddress(_) => io::ErrorKind::AddrNotAvailable,
            Error::AddressTaken(_) | Error::AddressFull(_) | Error::PortTaken(_) => {
                io::ErrorKind::AddrInUse
            }
            _ => io::ErrorKind::InvalidInput,
        };
        Self::new(kind, error)
    }
}

impl From<FaultError> for Error {
    fn from(error: FaultError) -> Self {
        Self::Fault(error)
    }
}

/// Says what an operating system call was for.
pub(crate) trait IoContext<T> {
    fn cannot(self, action: &'static str) -> Result<T>;
}

impl<T, E: Into<io::Error>> IoContext<T> for Result<T, E> {
    fn cannot(self, action: &'static str) -> Result<T> {
        self.map_err(|cause| Error::Io { action, cause: cause.into() })
    }
}
