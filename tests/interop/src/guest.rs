//! Keeps one test's programs in the guest from reaching the next test.
//!
//! A kill takes a while to get there, and until then rxe goes on resending to softib's address.

use std::process::{Command, Stdio};
use std::sync::{Mutex, PoisonError};

const UNTIL_NO_QPS: &str = "while qps=$(rdma resource show qp) || exit; echo \"$qps\" | grep -qE 'type (RC|UC|UD)'; do sleep 0.05; done";

static PROGRAMS: Mutex<Programs> = Mutex::new(Programs { running: 0, any_killed: false });

struct Programs {
    running: usize,
    any_killed: bool,
}

/// A program in the guest. If any was killed, the last to go waits until rxe has no queue pair left.
pub(crate) struct Visit {
    pub(crate) killed: bool,
}

impl Visit {
    pub(crate) fn of(command: &Command) -> Option<Self> {
        (command.get_program() == "guest").then(|| {
            PROGRAMS.lock().unwrap_or_else(PoisonError::into_inner).running += 1;
            Self { killed: false }
        })
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        let mut programs = PROGRAMS.lock().unwrap_or_else(PoisonError::into_inner);
        programs.running -= 1;
        programs.any_killed |= self.killed;
        if programs.running == 0 && std::mem::take(&mut programs.any_killed) {
            let mut wait = Command::new("timeout");
            wait.arg(crate::PATIENCE.as_secs().to_string());
            wait.args(["guest", "sh", "-c", UNTIL_NO_QPS]).stdin(Stdio::null());
            let is_quiet = wait.status().is_ok_and(|status| status.success());
            assert!(is_quiet || std::thread::panicking(), "the guest's queue pairs do not go");
        }
    }
}
