//! Remote control of one end of an RC connection, so that one test drives rxe and softib alike.
//!
//! `c/verbs_puppet.c` obeys on libibverbs and `bin/softib_puppet.rs` on the Rust API. Each has one
//! region with every right, and answers each command with one line. Numbers are decimal, and
//! opcodes and statuses are those of libibverbs.
//!
//! | Command | Effect | Answer |
//! | --- | --- | --- |
//! | `create` | Replaces the QP and its CQ | `QPN ADDR RKEY` |
//! | `connect GID QPN PSN MTU TIMEOUT RETRY RNR_RETRY` | Takes the QP to RTS | |
//! | `fill SEED` | Sets the region to [`pattern`] | |
//! | `hash OFFSET LENGTH` | | The [`hash`] of that range |
//! | `recv ID OFFSET LENGTH` | Posts a receive | |
//! | `post ID OFFSET LENGTH OPCODE ADDR RKEY A B` | Posts a request; `A` is any immediate | |
//! | `poll` | Waits for a completion | `ID STATUS LENGTH [IMMEDIATE]` |

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};

use crate::{Family, Host, PATIENCE, Process, staged};

/// The size of a puppet's region.
pub const MEMORY_SIZE: usize = 2 << 20;

/// A running puppet.
pub struct Puppet {
    line: BufReader<TcpStream>,
    _process: Process,
}

impl Puppet {
    /// Starts the puppet that suits `host`, one of the lab's.
    pub fn start(host: Host) -> Self {
        let listener = TcpListener::bind((Host::Softib(Family::V4).addr(), 0)).expect("a port");
        listener.set_nonblocking(true).expect("a socket");
        let here = listener.local_addr().expect("a bound socket");

        let (mut shell, program, argument) = match host {
            Host::Rxe(_) => (host.command("bash"), "verbs_puppet", host.gid_index().to_string()),
            _ => (host.unprivileged("bash"), "softib_puppet", host.addr().to_string()),
        };
        shell.args(["-c", r#"exec "$@" <>"$0" >&0"#]);
        shell.arg(format!("/dev/tcp/{}/{}", here.ip(), here.port()));
        let mut process = Process::spawn(shell.arg(staged(program)).arg(argument));

        let mut stream = None;
        process.wait_until("a call from the puppet", |_| {
            stream = listener.accept().ok();
            stream.is_some()
        });
        let (stream, _) = stream.expect("an accepted call");
        stream.set_read_timeout(Some(PATIENCE)).expect("a socket");
        Self { line: BufReader::new(stream), _process: process }
    }

    /// Sends one command and returns the numbers of its answer.
    #[track_caller]
    pub fn ask(&mut self, command: &str) -> Vec<u64> {
        let mut answer = String::new();
        let sent = self.line.get_mut().write_all(format!("{command}\n").as_bytes());
        match sent.and_then(|()| self.line.read_line(&mut answer)) {
            Ok(1..) => answer.split_whitespace().map(|n| n.parse().expect("a number")).collect(),
            failure => panic!("no answer to `{command}`: {failure:?}"),
        }
    }
}

/// A region's contents after `fill`. No word occurs twice, so misplaced data shows.
pub fn pattern(mut seed: u32) -> Vec<u8> {
    let words = std::iter::repeat_with(|| {
        seed = seed.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        seed.to_ne_bytes()
    });
    words.take(MEMORY_SIZE / 4).collect::<Vec<_>>().into_flattened()
}

/// FNV-1a, started from zero.
pub fn hash(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0, |sum, &byte| (sum ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3))
}
