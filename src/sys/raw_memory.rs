//! Registered memory that the program owns.

use std::ptr;
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64, Ordering};

use softib_transport::{Atomic, Memory, MemoryFault};

/// A range of the process's address space, as [`Memory`] to register.
///
/// The device reads and writes it while the program runs, as a NIC would. Nothing is pinned.
#[derive(Clone, Copy, Debug)]
pub struct RawMemory {
    start: usize,
    len: usize,
    on_demand: bool,
}

impl RawMemory {
    /// The `len` bytes at `start`.
    ///
    /// # Safety
    ///
    /// Until every region made from it is dropped, and whenever it or a copy is used as
    /// [`Memory`], the range must be mapped and readable, and writable if anything may write to it.
    /// No Rust reference may cover bytes that are being changed through it, nor a mutable one
    /// bytes that are being read.
    pub unsafe fn new(start: *mut u8, len: usize) -> Self {
        Self { start: start.expose_provenance(), len, on_demand: false }
    }

    /// Like [`new`](Self::new), for a range that need not be mapped. The kernel does each copy, and
    /// one that would fault fails its work request instead.
    ///
    /// # Safety
    ///
    /// As for [`new`](Self::new), except that parts of the range may be unmapped at any time
    /// but during an atomic on them.
    pub unsafe fn on_demand(start: *mut u8, len: usize) -> Self {
        Self { start: start.expose_provenance(), len, on_demand: true }
    }

    fn at(&self, offset: u64, len: usize) -> Result<*mut u8, MemoryFault> {
        match usize::try_from(offset) {
            Ok(offset) if offset <= self.len && len <= self.len - offset => {
                Ok(ptr::with_exposed_provenance_mut(self.start.wrapping_add(offset)))
            }
            _ => Err(MemoryFault),
        }
    }

    /// # Safety
    ///
    /// `to` and `from` are `len` bytes each that do not overlap: one in this range, one borrowed.
    unsafe fn copy(&self, to: *mut u8, from: *const u8, len: usize) -> Result<(), MemoryFault> {
        if !self.on_demand {
            // SAFETY: the caller's promise, and that of `new`.
            unsafe { ptr::copy_nonoverlapping(from, to, len) };
            return Ok(());
        }
        let to = libc::iovec { iov_base: to.cast(), iov_len: len };
        let from = libc::iovec { iov_base: from.cast_mut().cast(), iov_len: len };
        // SAFETY: the caller's promise; the kernel stops at a page that it cannot access.
        let copied = unsafe {
            // The process's own id names its main thread, which may have exited.
            let thread = libc::syscall(libc::SYS_gettid) as libc::pid_t;
            libc::process_vm_readv(thread, &to, 1, &from, 1, 0)
        };
        if usize::try_from(copied) == Ok(len) { Ok(()) } else { Err(MemoryFault) }
    }

    /// Checks that the word around `byte` can be written, by having the kernel add 0 to it.
    fn check_writable(&self, byte: *mut u8) -> Result<(), MemoryFault> {
        if !self.on_demand {
            return Ok(());
        }
        let (unwatched, word) = (0u32, byte.map_addr(|addr| addr & !3));
        let add_zero = libc::FUTEX_OP(libc::FUTEX_OP_ADD, 0, libc::FUTEX_OP_CMP_EQ, 0);
        let wake_op = libc::FUTEX_WAKE_OP | libc::FUTEX_PRIVATE_FLAG;
        // SAFETY: the word keeps its value, and an address that cannot be written is an error.
        let result = unsafe {
            libc::syscall(libc::SYS_futex, &raw const unwatched, wake_op, 0, 0usize, word, add_zero)
        };
        if result < 0 { Err(MemoryFault) } else { Ok(()) }
    }
}

impl Memory for RawMemory {
    fn read(&self, offset: u64, into: &mut [u8]) -> Result<(), MemoryFault> {
        let from = self.at(offset, into.len())?;
        // SAFETY: `from` is in the range, which the mutable reference `into` cannot cover.
        unsafe { self.copy(into.as_mut_ptr(), from, into.len()) }
    }

    /// Programs poll on the last byte or the last word, so that goes last and in one piece.
    fn write(&self, offset: u64, from: &[u8]) -> Result<(), MemoryFault> {
        let to = self.at(offset, from.len())?;
        let end = to.addr().wrapping_add(from.len());
        let fits = |width: &usize| *width <= from.len() && end.is_multiple_of(*width);
        let Some(width) = [8, 4, 1].into_iter().find(fits) else { return Ok(()) };
        let (body, tail) = from.split_at(from.len() - width);
        let last = to.wrapping_add(body.len());
        // SAFETY: both pieces are in the range, which the reference `from` cannot cover, and
        // `last` is aligned to the width of the store.
        unsafe {
            self.copy(to, body.as_ptr(), body.len())?;
            match *tail {
                _ if self.on_demand => self.copy(last, tail.as_ptr(), width)?,
                [a, b, c, d, e, f, g, h] => AtomicU64::from_ptr(last.cast())
                    .store(u64::from_ne_bytes([a, b, c, d, e, f, g, h]), Ordering::Release),
                [a, b, c, d] => AtomicU32::from_ptr(last.cast())
                    .store(u32::from_ne_bytes([a, b, c, d]), Ordering::Release),
                _ => AtomicU8::from_ptr(last).store(tail[0], Ordering::Release),
            }
        }
        Ok(())
    }

    fn atomic(&self, offset: u64, operation: Atomic) -> Result<u64, MemoryFault> {
        let word = self.at(offset, 8)?;
        if !word.addr().is_multiple_of(8) {
            return Err(MemoryFault);
        }
        self.check_writable(word)?;
        // SAFETY: the word is aligned, in the range, and writable.
        let word = unsafe { AtomicU64::from_ptr(word.cast()) };
        let apply = |old| Some(operation.apply(old));
        word.fetch_update(Ordering::SeqCst, Ordering::SeqCst, apply).map_err(|_| MemoryFault)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn writes_of_every_length_and_alignment_land_exactly() {
        for on_demand in [false, true] {
            for (offset, len) in (0..16).flat_map(|offset| (0..24).map(move |len| (offset, len))) {
                let mut bytes = [0u8; 48];
                let memory =
                    RawMemory { start: bytes.as_mut_ptr().expose_provenance(), len: 48, on_demand };
                let data: Vec<u8> = (1..=len as u8).collect();
                memory.write(offset as u64, &data).unwrap();
                let mut seen = [0xff; 48];
                memory.read(0, &mut seen).unwrap();
                assert_eq!(
                    seen[..],
                    [&vec![0; offset][..], &data, &vec![0; 48 - offset - len]].concat()
                );
                assert_eq!(memory.write(47, &[1, 2]), Err(MemoryFault));
            }
        }
    }

    #[test]
    fn on_demand_memory_fails_where_it_would_fault() {
        static READ_ONLY: u64 = 7;
        // SAFETY: nothing writable is accessed.
        let everything = unsafe { RawMemory::on_demand(ptr::null_mut(), usize::MAX) };
        let constant = (&raw const READ_ONLY).expose_provenance() as u64;
        let mut word = [0; 8];
        assert_eq!(everything.read(8, &mut word), Err(MemoryFault));
        assert_eq!(everything.read(constant, &mut word), Ok(()));
        assert_eq!(u64::from_ne_bytes(word), 7);
        assert_eq!(everything.write(constant, &word), Err(MemoryFault));
        assert_eq!(everything.atomic(constant, Atomic::FetchAdd(1)), Err(MemoryFault));
    }
}
