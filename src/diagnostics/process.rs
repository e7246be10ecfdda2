//! What all devices of a process share, and what happens to it at exit.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock};

use super::console::{self, Console};
use super::stats::Files;
use crate::sys::exit;
use crate::sys::fork::{self, Process};

/// The exit status of a process that would have succeeded, but has failed a strict check.
/// It is `EX_SOFTWARE`.
pub const STRICT_STATUS: i32 = 70;

pub(super) struct Shared {
    pub(super) console: Console,
    pub(super) stats: Mutex<Files>,
    violations: AtomicU64,
    owner: Process,
    /// A forked child starts afresh, and never touches the locks that it has inherited.
    child: OnceLock<Box<Shared>>,
}

static FIRST: OnceLock<Box<Shared>> = OnceLock::new();
static AT_EXIT: OnceLock<fn(i32)> = OnceLock::new();

pub(super) fn current() -> &'static Shared {
    let mut slot = &FIRST;
    loop {
        let shared = slot.get_or_init(|| {
            fork::watch();
            exit::link();
            Box::new(Shared {
                console: Console::default(),
                stats: Mutex::default(),
                violations: AtomicU64::new(0),
                owner: Process::current(),
                child: OnceLock::new(),
            })
        });
        if shared.owner == Process::current() {
            return shared;
        }
        slot = &shared.child;
    }
}

/// Has `last_words` called with the exit status, after the program's own exit handlers and
/// destructors. Only the first such function counts.
pub fn at_exit(last_words: fn(i32)) {
    exit::link();
    AT_EXIT.get_or_init(|| last_words);
}

pub(super) fn count_violation() {
    current().violations.fetch_add(1, Relaxed);
}

/// The process is exiting, and its devices have finished. Says whether [`last_status`] is needed.
pub(crate) fn finish_process() -> bool {
    let Some(shared) = FIRST.get().map(|_| current()) else { return AT_EXIT.get().is_some() };
    if let Ok(files) = shared.stats.try_lock() {
        files.write();
    }
    shared.console.close();
    AT_EXIT.get().is_some() || shared.violations.load(Relaxed) > 0
}

/// The status to exit with, given the program's own.
pub(crate) fn last_status(status: i32) -> i32 {
    AT_EXIT.get().inspect(|last_words| last_words(status));
    let violations = FIRST.get().map_or(0, |_| current().violations.load(Relaxed));
    if violations == 0 || status != 0 {
        return status;
    }
    let count = super::inventory([("violation", violations as usize)]);
    console::enqueue(&format!("strict: {count}, so the exit status is {STRICT_STATUS}"));
    current().console.close();
    STRICT_STATUS
}
