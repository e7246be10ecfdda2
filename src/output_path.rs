//! The names of files that each process writes.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::{env, io};

/// A path in which `%p` stands for the process id, and `%%` for `%`.
///
/// `%` before any other letter, and the path `-`, are reserved: a device refuses them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OutputPath(PathBuf);

impl OutputPath {
    /// The path as it was given.
    pub fn pattern(&self) -> &Path {
        &self.0
    }

    /// The file of this process.
    pub fn expand(&self) -> PathBuf {
        self.expand_for(std::process::id())
    }

    /// Refuses what may gain a meaning.
    pub(crate) fn check(&self) -> io::Result<()> {
        let refuse = |why: String| Err(io::Error::new(io::ErrorKind::InvalidInput, why));
        if self.0.as_os_str() == "-" {
            return refuse("it must be a file, and one called `-` is `./-`".into());
        }
        let mut bytes = self.0.as_os_str().as_bytes().iter().map(|&byte| char::from(byte));
        while bytes.any(|it| it == '%') {
            if let Some(letter) = bytes.next().filter(|it| it.is_ascii_alphabetic() && *it != 'p') {
                return refuse(format!(
                    "`%{letter}` means nothing; `%p` is the process id, and `%%` is `%`"
                ));
            }
        }
        Ok(())
    }

    /// Whether each process has a file of its own.
    pub(crate) fn is_per_process(&self) -> bool {
        self.expand_for(0) != self.expand_for(1)
    }

    /// The same files from any working directory, for processes that may change theirs.
    pub(crate) fn absolute(&self) -> io::Result<Self> {
        if self.0.is_absolute() {
            return Ok(self.clone());
        }
        let folder = env::current_dir()?.into_os_string().into_vec();
        let escaped = folder.split(|&byte| byte == b'%').collect::<Vec<_>>().join(&b"%%"[..]);
        Ok(Self(PathBuf::from(OsString::from_vec(escaped)).join(&self.0)))
    }

    fn expand_for(&self, process: u32) -> PathBuf {
        let (mut rest, mut path) = (self.0.as_os_str().as_bytes(), Vec::new());
        loop {
            rest = match rest {
                [] => return OsString::from_vec(path).into(),
                [b'%', b'p', rest @ ..] => {
                    path.extend(process.to_string().bytes());
                    rest
                }
                [byte @ b'%', b'%', rest @ ..] | [byte, rest @ ..] => {
                    path.push(*byte);
                    rest
                }
            }
        }
    }
}

impl<P: Into<PathBuf>> From<P> for OutputPath {
    fn from(pattern: P) -> Self {
        Self(pattern.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_percent_p_and_double_percent_are_replaced() {
        for (pattern, path, per_process) in [
            ("a.pcap", "a.pcap", false),
            ("%p/%p.pcap", "42/42.pcap", true),
            ("%%p-2%-%%x%", "%p-2%-%x%", false),
            ("%%%p", "%42", true),
        ] {
            let pattern = OutputPath::from(pattern);
            assert_eq!(pattern.expand_for(42), Path::new(path));
            assert_eq!(pattern.is_per_process(), per_process);
            pattern.check().unwrap();
        }
    }
}
