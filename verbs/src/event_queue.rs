//! Queues of events behind descriptors that programs can poll, block on and make non-blocking.

use std::collections::VecDeque;
use std::ffi::{c_int, c_void};
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::sync::{Condvar, Mutex, PoisonError};

use crate::entry::{CReturn, MinusOne, guard};
use crate::process::lock;
use crate::refusal::Result;

/// Events, and an eventfd that holds one token for each.
///
/// A consumer reads a token and then takes an event. Reading leaves O_NONBLOCK, SA_RESTART and
/// thread cancellation to the kernel and the C library, as it is with a real device.
pub(crate) struct EventQueue<T> {
    tokens: OwnedFd,
    events: Mutex<VecDeque<T>>,
}

impl<T> EventQueue<T> {
    pub(crate) fn new() -> io::Result<Self> {
        // SAFETY: eventfd takes no pointers.
        let fd = unsafe { libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_SEMAPHORE) };
        if fd < 0 {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: the descriptor is new, so nothing else owns it.
        Ok(Self { tokens: unsafe { OwnedFd::from_raw_fd(fd) }, events: Mutex::default() })
    }

    pub(crate) fn fd(&self) -> RawFd {
        self.tokens.as_raw_fd()
    }

    /// Adds an event. It never blocks, so the device's callbacks may call it.
    pub(crate) fn push(&self, event: T) {
        let mut events = lock(&self.events);
        events.push_back(event);
        // SAFETY: eventfd_write takes no pointers. It could block only after 2^64 events.
        unsafe { libc::eventfd_write(self.fd(), 1) };
    }

    /// Hands the oldest event to `deliver`, for a caller that has read a token. There is none if
    /// it was withdrawn meanwhile; [`Self::withdraw`] waits for `deliver` to return.
    pub(crate) fn take<R>(&self, deliver: impl FnOnce(T) -> R) -> Option<R> {
        let mut events = lock(&self.events);
        events.pop_front().map(deliver)
    }

    /// Removes and returns the undelivered events that `select` picks.
    pub(crate) fn withdraw(&self, select: impl FnMut(&T) -> bool) -> VecDeque<T> {
        let mut events = lock(&self.events);
        let (withdrawn, kept): (VecDeque<T>, _) = events.drain(..).partition(select);
        *events = kept;
        for _ in &withdrawn {
            let mut token = 0u64;
            let buffer = libc::iovec { iov_base: (&raw mut token).cast(), iov_len: 8 };
            // This fails if a consumer has the token already, and then `take` finds no event.
            // SAFETY: the buffer is `token`, which outlives the call.
            unsafe { libc::preadv2(self.fd(), &buffer, 1, -1, libc::RWF_NOWAIT) };
        }
        withdrawn
    }
}

/// The body of a `"C-unwind"` entry point that waits for an event: reads a token from the queue
/// whose descriptor `fd` gives, then has `take` deliver the event, until it finds one.
///
/// Programs such as `rping` cancel a thread that waits here, which unwinds these frames. So
/// the read is outside every guard, and the closures are `Copy`: there is nothing to drop.
pub(crate) fn wait_for_event(
    verb: &'static str,
    fd: impl Fn() -> Result<RawFd> + Copy,
    take: impl Fn() -> Result<Option<()>> + Copy,
) -> MinusOne {
    unsafe extern "C-unwind" {
        fn read(fd: c_int, buffer: *mut c_void, len: usize) -> isize;
    }
    loop {
        let fd = match guard(verb, fd) {
            Ok(fd) => fd,
            Err(errno) => return MinusOne::failure(errno),
        };
        let mut token = 0u64;
        // SAFETY: `token` has room for the eight bytes.
        if unsafe { read(fd, (&raw mut token).cast(), 8) } < 0 {
            // EAGAIN and EINTR are answers rather than refusals, and errno has them already.
            return MinusOne(-1);
        }
        match guard(verb, take) {
            Ok(Some(())) => return MinusOne::success(()),
            Ok(None) => {}
            Err(errno) => return MinusOne::failure(errno),
        }
    }
}

/// Counts an object's events that were delivered and not yet acknowledged. Destroying the object
/// waits for them, so that an event never points at freed memory.
#[derive(Default)]
pub(crate) struct Unacknowledged {
    count: Mutex<u32>,
    none: Condvar,
}

impl Unacknowledged {
    pub(crate) fn add(&self) {
        *lock(&self.count) += 1;
    }

    pub(crate) fn acknowledge(&self, events: u32) {
        let mut count = lock(&self.count);
        *count = count.saturating_sub(events);
        if *count == 0 {
            self.none.notify_all();
        }
    }

    pub(crate) fn wait(&self) {
        let count = self.none.wait_while(lock(&self.count), |count| *count > 0);
        drop(count.unwrap_or_else(PoisonError::into_inner));
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    fn readable(queue: &EventQueue<u32>) -> bool {
        let mut fd = libc::pollfd { fd: queue.fd(), events: libc::POLLIN, revents: 0 };
        // SAFETY: `fd` is one valid entry.
        unsafe { libc::poll(&mut fd, 1, 0) == 1 }
    }

    fn next(queue: &EventQueue<u32>) -> u32 {
        let event = Cell::new(0);
        let take = || Ok(queue.take(|taken| event.set(taken)));
        assert_eq!(wait_for_event("verb", || Ok(queue.fd()), take), MinusOne(0));
        event.get()
    }

    #[test]
    fn the_descriptor_is_readable_while_events_wait() {
        let queue = EventQueue::new().unwrap();
        assert!(!readable(&queue));
        (1..=4).for_each(|event| queue.push(event));
        assert_eq!(queue.withdraw(|event| event % 2 == 1), [1, 3]);
        assert_eq!(next(&queue), 2);
        assert!(readable(&queue));
        assert_eq!(next(&queue), 4);
        assert!(!readable(&queue));
    }
}
