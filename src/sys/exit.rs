//! Work to do when the process exits with objects still alive.

use std::sync::{Arc, Mutex, PoisonError, Weak};

use super::fork::{self, Process};

/// Something with a last word.
pub(crate) trait Farewell: Send + Sync {
    /// Runs in `exit`, perhaps inside a signal handler: it must not wait long for anything.
    fn say(&self);
}

static FAREWELLS: Mutex<Vec<(Process, Weak<dyn Farewell>)>> = Mutex::new(Vec::new());

// Unlike an `atexit` handler, this runs after all of the program's own, which may still use RDMA.
// SAFETY: the loader calls each entry of this section as a function without arguments.
#[unsafe(link_section = ".fini_array")]
#[used]
static AT_EXIT: extern "C" fn() = say_farewells;

/// Has `farewell` said when this process exits, if it is alive by then.
pub(crate) fn register(farewell: &Arc<impl Farewell + 'static>) {
    // A linker takes from a static library only what is referred to.
    std::hint::black_box(&AT_EXIT);
    fork::postpone(|| {
        let mut farewells = FAREWELLS.lock().unwrap_or_else(PoisonError::into_inner);
        farewells.retain(|(_, farewell)| farewell.strong_count() > 0);
        farewells.push((Process::current(), Arc::downgrade(farewell) as _));
    });
}

extern "C" fn say_farewells() {
    let Ok(farewells) = FAREWELLS.try_lock() else { return };
    // Latest first: what was built on a device speaks before the device does.
    let ours = farewells.iter().rev().filter(|(process, _)| *process == Process::current());
    ours.filter_map(|(_, farewell)| farewell.upgrade()).for_each(|farewell| farewell.say());
}
