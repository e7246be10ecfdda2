//! What can be learned about this host's addresses and sockets without sending a packet.

use std::net::IpAddr;

use crate::host::{interfaces, udp_sockets};

/// Whether `ip` is one of this host's own addresses.
pub(super) fn owns(ip: IpAddr) -> crate::Result<bool> {
    let ip = ip.to_canonical();
    Ok(ip.is_loopback() || interfaces()?.iter().any(|interface| interface.has(ip)))
}

/// Whether a UDP socket is bound to exactly this address.
///
/// Trying to bind it would tell too, but could take it from a program that is just starting.
pub(super) fn has_udp_socket(ip: IpAddr, port: u16) -> bool {
    udp_sockets(port).iter().any(|socket| socket.addr == ip)
}

/// Whether a Unix socket listens on an abstract name that begins with `prefix`.
pub(super) fn has_unix_listener(prefix: &str) -> bool {
    const ACCEPTING: &str = "00010000";
    // Other programs' names need not be UTF-8.
    let table = std::fs::read("/proc/thread-self/net/unix").unwrap_or_default();
    String::from_utf8_lossy(&table).lines().any(|row| {
        let columns: Vec<_> = row.split_whitespace().collect();
        matches!(columns[..], [_, _, _, ACCEPTING, _, _, _, name]
            if name.strip_prefix('@').is_some_and(|name| name.starts_with(prefix)))
    })
}
