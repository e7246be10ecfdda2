//! The layer next to the socket that writes each packet to a pcap file.
//!
//! Nothing is kept back in the process: packets are in the file before they are sent, and before
//! the program can see what they did. Any number of devices may share a file. They agree by locks
//! on single bytes of it, which the kernel lifts when a process dies.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::{SystemTime, UNIX_EPOCH};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use siphasher::sip::SipHasher13;
use softib_sim::pcap::{self, FILE_HEADER, RECORD_HEADER_LEN};
use softib_wire::{Envelope, Gid};

use crate::sys::fork::{self, Private};
use crate::{Config, Error, OutputPath, Result, diagnostics};

/// Whoever changes the file holds this byte.
const WRITING: i64 = 0;
/// From here on, each device holds a byte that follows from its address for as long as it is open.
const DEVICES: i64 = 1;
const PEERS_KEPT: usize = 4096;
const OWN_PACKETS_KEPT: usize = 4096;

pub(super) struct Capture {
    /// `None` once a write has failed.
    file: Option<Private<File>>,
    path: PathBuf,
    local: SocketAddr,
    /// The file is known to hold whole records up to here.
    checked: u64,
    records: Vec<u8>,
    /// Whether each peer writes to this file too.
    peers: HashMap<IpAddr, bool>,
    /// Whether another device on its address does. They come and go, so this lasts for one batch.
    neighbour_shares: Option<bool>,
    own_packets: OwnPackets,
}

/// The ICRCs of a device's latest packets to its own address, where others may send from too.
#[derive(Default)]
struct OwnPackets {
    newer: HashSet<[u8; 4]>,
    older: HashSet<[u8; 4]>,
}

impl OwnPackets {
    fn insert(&mut self, datagram: &[u8]) {
        if self.newer.len() == OWN_PACKETS_KEPT {
            std::mem::swap(&mut self.newer, &mut self.older);
            self.newer.clear();
        }
        self.newer.extend(datagram.last_chunk::<4>());
    }

    fn contains(&self, datagram: &[u8]) -> bool {
        let icrc = datagram.last_chunk::<4>();
        icrc.is_some_and(|icrc| self.newer.contains(icrc) || self.older.contains(icrc))
    }
}

/// Checks that captures can be written to `pattern`, and empties the file if it is not in use.
pub(crate) fn prepare(pattern: &OutputPath, append: bool) -> Result<()> {
    let path = pattern.expand();
    let prepare = || {
        pattern.check()?;
        let existed = path.exists();
        begin(&*open(&path)?, !append)?;
        // This process may never open a device.
        if pattern.is_per_process() && !existed { std::fs::remove_file(&path) } else { Ok(()) }
    };
    prepare().map_err(|cause| Error::Pcap { path, cause })
}

impl Capture {
    /// Starts the capture that `config` asks for, if any, for the device at `local`.
    pub(super) fn start(config: &Config, local: SocketAddr) -> Result<Option<Self>> {
        let Some(pattern) = &config.pcap else { return Ok(None) };
        let path = pattern.expand();
        let is_shared = config.pcap_append && !pattern.is_per_process();
        let start = || {
            pattern.check()?;
            let file = open(&path)?;
            begin(&file, is_first_use(&path) && !is_shared)?;
            lock(&file, libc::F_RDLCK, byte_of(local))?;
            lock(&file, libc::F_UNLCK, WRITING)?;
            Ok(file)
        };
        Ok(Some(Self {
            file: Some(start().map_err(|cause| Error::Pcap { path: path.clone(), cause })?),
            path,
            local,
            checked: FILE_HEADER.len() as u64,
            records: Vec::new(),
            peers: HashMap::new(),
            neighbour_shares: None,
            own_packets: OwnPackets::default(),
        }))
    }

    pub(super) fn sent(&mut self, envelope: &Envelope, datagram: &[u8]) {
        if envelope.dst() == self.local.ip() || envelope.dst().is_multicast() {
            self.own_packets.insert(datagram);
        }
        self.record(envelope, datagram);
    }

    fn record(&mut self, envelope: &Envelope, datagram: &[u8]) {
        if self.file.is_some() {
            let time = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
            pcap::append(&mut self.records, time, envelope, datagram);
        }
    }

    /// A packet that its sender has written to this file would look like a duplicate.
    pub(super) fn received(&mut self, envelope: &Envelope, datagram: &[u8]) {
        let Some(file) = &self.file else { return };
        if self.peers.len() > PEERS_KEPT {
            self.peers.retain(|_, shares| *shares);
        }
        let peer = SocketAddr::new(envelope.src(), self.local.port());
        let shares = || is_locked(file, byte_of(peer), 1).unwrap_or(false);
        let is_recorded = match peer == self.local {
            true => {
                self.own_packets.contains(datagram)
                    || *self.neighbour_shares.get_or_insert_with(shares)
            }
            false => *self.peers.entry(peer.ip()).or_insert_with(shares),
        };
        if !is_recorded {
            self.record(envelope, datagram);
        }
    }

    /// Writes what has been recorded. A full disk ends the capture, not the program.
    pub(super) fn flush(&mut self) {
        self.neighbour_shares = None;
        let Some(file) = self.file.as_ref().filter(|_| !self.records.is_empty()) else { return };
        match append(file, self.checked, &self.records) {
            Ok(end) => self.checked = end,
            Err(error) => {
                let path = self.path.display();
                diagnostics::enqueue(&format!("the capture {path} ends here: {error}"));
                self.file = None;
            }
        }
        self.records.clear();
    }
}

/// A forked child must not keep the locks alive.
fn open(path: &Path) -> io::Result<Private<File>> {
    let file = Private::open(|| {
        File::options().read(true).write(true).create(true).truncate(false).open(path)
    })?;
    match file.metadata()?.is_file() {
        true => Ok(file),
        false => Err(io::Error::other("it is not a regular file")),
    }
}

/// Takes the lock for writing, and sees to it that the file is a capture. It empties only a
/// capture, so that a forgotten file name does not cost the user their program.
fn begin(file: &File, afresh: bool) -> io::Result<()> {
    lock(file, libc::F_WRLCK, WRITING)?;
    let mut header = [0; FILE_HEADER.len()];
    let len = file.read_at(&mut header, 0)?;
    let refuse = |why| Err(io::Error::new(io::ErrorKind::AlreadyExists, why));
    match &header[..len] {
        [] => {}
        ours if *ours == FILE_HEADER && (!afresh || is_locked(file, DEVICES, 0)?) => return Ok(()),
        other if !is_capture(other) => return refuse("it exists, and is not a capture"),
        _ if !afresh => return refuse("softib can add only to a capture of its own"),
        _ => {}
    }
    file.set_len(0)?;
    file.write_all_at(&FILE_HEADER, 0)
}

fn is_capture(start: &[u8]) -> bool {
    /// pcap with microseconds and with nanoseconds, and pcapng.
    const MAGIC: [u32; 3] = [0xa1b2_c3d4, 0xa1b2_3c4d, 0x0a0d_0d0a];
    let Some(magic) = start.first_chunk().copied().map(u32::from_be_bytes) else { return false };
    MAGIC.contains(&magic) || MAGIC.contains(&magic.swap_bytes())
}

/// A device that is opened again goes on with its process's capture.
fn is_first_use(path: &Path) -> bool {
    static USED: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());
    let mut is_first = false;
    fork::postpone(|| {
        let mut used = USED.lock().unwrap_or_else(PoisonError::into_inner);
        is_first = !used.iter().any(|used| used == path);
        used.extend(is_first.then(|| path.to_owned()));
    });
    is_first
}

/// Adds `records` after the last whole record, and returns where they end.
fn append(file: &File, checked: u64, records: &[u8]) -> io::Result<u64> {
    lock(file, libc::F_WRLCK, WRITING)?;
    let start = cut_torn_record(file, checked)?;
    if let Err(error) = file.write_all_at(records, start) {
        file.set_len(start)?;
        return Err(error);
    }
    lock(file, libc::F_UNLCK, WRITING)?;
    Ok(start + records.len() as u64)
}

/// A process that is killed while it writes leaves part of a record. Returns the file's new length.
fn cut_torn_record(file: &File, checked: u64) -> io::Result<u64> {
    let len = file.metadata()?.len();
    if len < checked {
        return Err(io::Error::other("something else has truncated it"));
    }
    let (mut end, mut header) = (checked, [0; RECORD_HEADER_LEN]);
    while end + RECORD_HEADER_LEN as u64 <= len {
        file.read_exact_at(&mut header, end)?;
        match end + pcap::record_len(header) {
            next if next <= len => end = next,
            _ => break,
        }
    }
    if end < len {
        file.set_len(end)?;
    }
    Ok(end)
}

/// Programs from different compilers must agree on this, so the hash is not the standard library's.
fn byte_of(device: SocketAddr) -> i64 {
    let hash = SipHasher13::new_with_keys(device.port().into(), 0).hash(&Gid::from(device.ip()).0);
    DEVICES + (hash >> 2) as i64
}

/// These locks belong to the open file, so they also keep apart the devices of one process.
fn lock(file: &File, kind: libc::c_int, byte: i64) -> io::Result<()> {
    loop {
        match fcntl(file, FcntlArg::F_OFD_SETLKW(&range(kind, byte, 1))) {
            Err(Errno::EINTR) => {}
            result => return Ok(result.map(drop)?),
        }
    }
}

/// Whether another device holds any of `len` bytes, or with 0 any byte, from `start` on.
fn is_locked(file: &File, start: i64, len: i64) -> io::Result<bool> {
    let mut probe = range(libc::F_WRLCK, start, len);
    fcntl(file, FcntlArg::F_OFD_GETLK(&mut probe))?;
    Ok(probe.l_type != libc::F_UNLCK as libc::c_short)
}

fn range(kind: libc::c_int, l_start: i64, l_len: i64) -> libc::flock {
    libc::flock { l_type: kind as _, l_whence: libc::SEEK_SET as _, l_start, l_len, l_pid: 0 }
}
