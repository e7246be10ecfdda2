//! The counters of devices and queue pairs, as a JSON file at exit.
//!
//! Every string in it is a constant or an address, so nothing needs escaping.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind, Read};
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::PoisonError;

use softib_transport::Adapter;

use super::{console, process};
use crate::{Counters, Error, OutputPath, Qpn, Result};

/// A program may make queue pairs and devices for ever, so only so many are listed.
const MAX_QPS: usize = 1 << 16;
const MAX_FILE_LEN: usize = 64 << 20;

/// What one device will add to its file.
pub(super) struct Stats {
    path: PathBuf,
    qps: Vec<String>,
    qps_omitted: u64,
}

impl Stats {
    pub(super) fn new(path: &OutputPath) -> Result<Self> {
        Ok(Self { path: check(path)?.expand(), qps: Vec::new(), qps_omitted: 0 })
    }

    pub(super) fn add_qp(&mut self, qpn: Qpn, adapter: &Adapter) {
        let (Ok(info), Ok(counters)) = (adapter.query_qp(qpn), adapter.qp_counters(qpn)) else {
            return;
        };
        if self.qps.len() == MAX_QPS {
            self.qps_omitted += 1;
            return;
        }
        let (peer, dest_qp) = match info.attributes.address.dgid.ip() {
            peer if peer.is_unspecified() => ("null".into(), "null".into()),
            peer => (format!("\"{peer}\""), info.attributes.dest_qp.get().to_string()),
        };
        self.qps.push(format!(
            r#"{{"qpn": {}, "qp_type": "{}", "state": "{}", "peer": {peer}, "dest_qp": {dest_qp}, {}}}"#,
            qpn.get(),
            info.spec.qp_type,
            info.state,
            members(counters),
        ));
    }

    pub(super) fn finish(self, addr: IpAddr, counters: &Counters) {
        let device = format!(
            r#"{{"addr": "{addr}", {}, "qps_omitted": {}, "qps": {}}}"#,
            members(counters),
            self.qps_omitted,
            array(&self.qps, "    "),
        );
        let mut files = process::current().stats.lock().unwrap_or_else(PoisonError::into_inner);
        let file = files.0.entry(self.path).or_default();
        if file.len < MAX_FILE_LEN {
            file.len += device.len();
            file.devices.push(device);
        } else {
            file.devices_omitted += 1;
        }
    }
}

/// Refuses at the start a path that could not be written at exit, and makes it absolute.
pub(crate) fn check(path: &OutputPath) -> Result<OutputPath> {
    use nix::unistd::{AccessFlags, access};
    let failed = |cause| Error::Stats { path: path.pattern().into(), cause };
    path.check().map_err(failed)?;
    let absolute = path.absolute().map_err(failed)?;
    let file = absolute.expand();
    if file.is_dir() {
        return Err(failed(ErrorKind::IsADirectory.into()));
    }
    if holds_something_else(&file) {
        return Err(failed(io::Error::new(ErrorKind::AlreadyExists, "it exists, and is not JSON")));
    }
    let target = file.parent().filter(|_| !file.exists()).unwrap_or(&file);
    access(target, AccessFlags::W_OK).map_err(|errno| failed(errno.into()))?;
    Ok(absolute)
}

/// A forgotten file name must not cost the user their program.
fn holds_something_else(path: &Path) -> bool {
    let mut first = [0];
    path.is_file()
        && std::fs::File::open(path).and_then(|mut file| file.read_exact(&mut first)).is_ok()
        && first != *b"{"
}

/// The devices that have finished, by the file that they go in.
#[derive(Default)]
pub(super) struct Files(BTreeMap<PathBuf, File>);

#[derive(Default)]
struct File {
    devices: Vec<String>,
    len: usize,
    devices_omitted: u64,
}

impl Files {
    pub(super) fn write(&self) {
        for (path, File { devices, devices_omitted, .. }) in &self.0 {
            let (pid, devices) = (std::process::id(), array(devices, "  "));
            let json = format!(
                r#"{{"format": 1, "pid": {pid}, "devices_omitted": {devices_omitted}, "devices": {devices}}}"#
            );
            if let Err(cause) = std::fs::write(path, json + "\n") {
                console::enqueue(&Error::Stats { path: path.clone(), cause }.to_string());
            }
        }
    }
}

fn members(counters: &Counters) -> String {
    let (drops, faults) = (pairs(counters.drops.clone()), pairs(counters.faults.clone()));
    format!(r#"{}, "drops": {{{drops}}}, "faults": {{{faults}}}"#, pairs(counters.totals()))
}

fn pairs(counts: impl IntoIterator<Item = (&'static str, u64)>) -> String {
    let pairs = counts.into_iter().map(|(name, count)| format!(r#""{name}": {count}"#));
    pairs.collect::<Vec<_>>().join(", ")
}

fn array(items: &[String], indent: &str) -> String {
    let lines: Vec<_> = items.iter().map(|item| format!("\n{indent}{item}")).collect();
    format!("[{}]", lines.join(","))
}
