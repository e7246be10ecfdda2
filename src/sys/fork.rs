//! What a forked child keeps of its parent's devices: nothing.
//!
//! A bound socket is the claim to an address, so a child that held it would keep the address
//! taken after the parent has gone. The child also lacks the progress thread, and may have
//! inherited the device's lock while it was held.

use std::cell::Cell;
use std::io;
use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

static DESCRIPTORS: Mutex<Vec<RawFd>> = Mutex::new(Vec::new());
static FORKS: AtomicU32 = AtomicU32::new(0);

thread_local! {
    static HELD_OVER_FORK: Cell<Option<MutexGuard<'static, Vec<RawFd>>>> = const { Cell::new(None) };
}

/// Tells a process from the children that it forks later.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Process(u32);

impl Process {
    pub(crate) fn current() -> Self {
        Self(FORKS.load(Ordering::Relaxed))
    }
}

/// A descriptor that a forked child does not inherit.
pub(crate) struct Private<T: AsRawFd>(Option<T>);

impl<T: AsRawFd> Private<T> {
    /// No fork comes between the descriptor's creation and its being listed.
    pub(crate) fn open(open: impl FnOnce() -> io::Result<T>) -> io::Result<Self> {
        watch();
        let mut descriptors = descriptors();
        let inner = open()?;
        descriptors.push(inner.as_raw_fd());
        Ok(Self(Some(inner)))
    }
}

impl<T: AsRawFd> Deref for Private<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("the descriptor is taken only when it is dropped")
    }
}

impl<T: AsRawFd + AsFd> AsFd for Private<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        (**self).as_fd()
    }
}

impl<T: AsRawFd> Drop for Private<T> {
    fn drop(&mut self) {
        let mut descriptors = descriptors();
        if let Some(inner) = self.0.take() {
            descriptors.retain(|&fd| fd != inner.as_raw_fd());
        }
    }
}

/// Sees to it that [`Process::current`] changes in every child that is forked from now on.
pub(crate) fn watch() {
    static HANDLERS: Once = Once::new();
    HANDLERS.call_once(|| {
        // SAFETY: the handlers are functions of this library, which is never unloaded.
        unsafe { libc::pthread_atfork(Some(prepare), Some(in_parent), Some(in_child)) };
    });
}

/// Runs `act` while no thread forks, so that no child inherits the locks that it takes.
pub(crate) fn postpone(act: impl FnOnce()) {
    let _held = descriptors();
    act();
}

fn descriptors() -> MutexGuard<'static, Vec<RawFd>> {
    DESCRIPTORS.lock().unwrap_or_else(PoisonError::into_inner)
}

extern "C" fn prepare() {
    let _ = HELD_OVER_FORK.try_with(|held| held.set(Some(descriptors())));
}

extern "C" fn in_parent() {
    let _ = HELD_OVER_FORK.try_with(Cell::take);
}

extern "C" fn in_child() {
    FORKS.fetch_add(1, Ordering::Relaxed);
    let Ok(Some(mut descriptors)) = HELD_OVER_FORK.try_with(Cell::take) else { return };
    for fd in descriptors.drain(..) {
        // SAFETY: the child has one thread, and `fd` is open. Its owner will still close it, so an
        // inert descriptor takes over the number. Closing first makes room even at the limit.
        unsafe {
            libc::close(fd);
            let inert = libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK);
            if inert != fd {
                libc::dup3(inert, fd, libc::O_CLOEXEC);
                libc::close(inert);
            }
        }
    }
}
