//! Why a call was refused, and the one place that every refusal passes on its way to C.

use std::ffi::c_int;
use std::io::{self, Write};

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error("`{0}` is null")]
    Null(&'static str),
    #[error("`{name}` cannot be {value}")]
    Invalid { name: &'static str, value: i128 },
    #[error("the {0} was destroyed, or belongs to the process that this one was forked from")]
    Stale(&'static str),
    #[error("the {0} is still in use")]
    Busy(&'static str),
    #[error("softib does not support {0}")]
    Unsupported(&'static str),
    /// A broken rule of the C interface that has no variant of its own.
    #[error("{rule}")]
    Rule { errno: c_int, rule: &'static str },
    /// Something that only the person running the program can put right; always shown to them.
    #[error("{advice}")]
    Setup { errno: c_int, advice: String },
    #[error(transparent)]
    Os(#[from] io::Error),
    #[error("softib has a bug; please report the panic above")]
    Panicked,
}

impl Error {
    pub(crate) fn invalid(name: &'static str, value: impl TryInto<i128>) -> Self {
        Self::Invalid { name, value: value.try_into().unwrap_or(i128::MAX) }
    }

    /// A broken rule that C hears of as EINVAL.
    pub(crate) fn rule(rule: &'static str) -> Self {
        Self::Rule { errno: libc::EINVAL, rule }
    }

    pub(crate) fn errno(&self) -> c_int {
        match self {
            Self::Null(_) | Self::Invalid { .. } | Self::Stale(_) => libc::EINVAL,
            Self::Busy(_) => libc::EBUSY,
            Self::Unsupported(_) => libc::EOPNOTSUPP,
            Self::Rule { errno, .. } | Self::Setup { errno, .. } => *errno,
            Self::Os(error) => error.raw_os_error().unwrap_or(libc::EIO),
            Self::Panicked => libc::EIO,
        }
    }
}

/// Reports that `verb` failed, and returns the errno value for it.
#[cold]
pub(crate) fn refuse(verb: &'static str, error: Error) -> c_int {
    tracing::debug!(verb, %error, "refused");
    if matches!(error, Error::Setup { .. } | Error::Panicked) {
        // One write, so that threads do not interleave; a closed stderr is not ours to mind.
        let _ = io::stderr().write_all(format!("softib: {verb}: {error}\n").as_bytes());
    }
    error.errno()
}
