//! Whether a range of this process's memory can be read or written.
//!
//! Hardware finds out by pinning. Here a bad range would crash the program later and elsewhere.

use std::ffi::{c_int, c_void};
use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::ops::Range;

use crate::refusal::{Error, Result};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Need {
    Read,
    Write,
}

/// Up to this size, faulting a range in is quicker than reading the list of mappings.
const SMALL: usize = 256 << 10;

pub(crate) fn check(addr: usize, len: usize, need: Need) -> Result<()> {
    let fault = |problem| Error::Fault { addr, len, problem };
    let end = addr.checked_add(len).ok_or(Error::invalid("length", len))?;
    if len == 0 {
        return Ok(());
    }
    if len <= SMALL && populate(addr..end, need).is_ok() {
        return Ok(());
    }
    match first_problem(addr..end, need) {
        Ok(None) => Ok(()),
        Ok(Some(problem)) => Err(fault(problem)),
        // Without /proc, only holes can be seen.
        Err(_) if is_mapped(addr..end) => Ok(()),
        Err(_) => Err(fault("not mapped")),
    }
}

/// Faults the pages in as an access would, but fails where that would raise a signal. Kernels
/// before 5.14 always answer EINVAL.
pub(crate) fn populate(range: Range<usize>, need: Need) -> io::Result<()> {
    let advice: c_int = match need {
        Need::Read => libc::MADV_POPULATE_READ,
        Need::Write => libc::MADV_POPULATE_WRITE,
    };
    let (start, len) = pages(range);
    // SAFETY: this advice changes no contents and no mapping, whatever the range.
    match unsafe { libc::madvise(start, len, advice) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

fn first_problem(range: Range<usize>, need: Need) -> io::Result<Option<&'static str>> {
    let mut checked = range.start;
    // `/proc/self` is the main thread's, and shows nothing once that has exited.
    for line in BufReader::new(File::open("/proc/thread-self/maps")?).split(b'\n') {
        let mapping = Mapping::parse(&line?).ok_or(io::ErrorKind::InvalidData)?;
        if mapping.range.end <= checked {
            continue;
        }
        if mapping.range.start > checked {
            break;
        }
        checked = mapping.range.end.min(range.end);
        if !mapping.readable && !mapping.writable {
            return Ok(Some("not readable"));
        }
        if need == Need::Write && !mapping.writable {
            return Ok(Some("read-only"));
        }
        let faults = |error: io::Error| error.raw_os_error() == Some(libc::EFAULT);
        if mapping.of_file && populate(checked - 1..checked, Need::Read).is_err_and(faults) {
            return Ok(Some("past the end of the mapped file"));
        }
        if checked == range.end {
            return Ok(None);
        }
    }
    Ok(Some("not mapped"))
}

struct Mapping {
    range: Range<usize>,
    readable: bool,
    writable: bool,
    of_file: bool,
}

impl Mapping {
    /// A line is `start-end perms offset device inode path`; the path need not be UTF-8.
    fn parse(line: &[u8]) -> Option<Self> {
        let mut fields = line.split(|&byte| byte == b' ').map(|field| str::from_utf8(field).ok());
        let (start, end) = fields.next()??.split_once('-')?;
        let hex = |text| usize::from_str_radix(text, 16).ok();
        let permissions = fields.next()??;
        Some(Self {
            range: hex(start)?..hex(end)?,
            readable: permissions.contains('r'),
            writable: permissions.contains('w'),
            of_file: fields.nth(2)?? != "0",
        })
    }
}

fn is_mapped(range: Range<usize>) -> bool {
    let (start, len) = pages(range);
    // SAFETY: with MS_ASYNC, msync only looks the range up.
    unsafe { libc::msync(start, len, libc::MS_ASYNC) == 0 }
}

/// `range`, grown to start on a page.
fn pages(range: Range<usize>) -> (*mut c_void, usize) {
    let start = range.start - range.start % page_size();
    (std::ptr::without_provenance_mut(start), range.end - start)
}

pub(crate) fn page_size() -> usize {
    // SAFETY: sysconf takes no pointers.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

#[cfg(test)]
pub(crate) mod tests {
    use std::ptr::null;

    use softib::verbs::{Memory, RawMemory};

    use super::*;

    /// Whether `claim` holds in a forked child whose main thread has gone, as by `pthread_exit`.
    pub(crate) fn holds_without_main_thread(claim: fn() -> bool) -> bool {
        extern "C" fn survivor(claim: *mut c_void) -> *mut c_void {
            while std::fs::read_to_string("/proc/self/stat").is_ok_and(|it| !it.contains(") Z ")) {
                std::thread::yield_now();
            }
            // SAFETY: the argument is the function that was cast below.
            unsafe {
                libc::_exit((!std::mem::transmute::<*mut c_void, fn() -> bool>(claim)()).into())
            }
        }
        let (mut thread, mut status) = (0, 0);
        // SAFETY: the child never returns, and takes no lock but the allocator's, which `fork` resets.
        unsafe {
            let child = libc::fork();
            if child == 0 {
                libc::pthread_create(&mut thread, null(), survivor, claim as *mut c_void);
                libc::syscall(libc::SYS_exit, 1);
            }
            assert!(child > 0 && libc::waitpid(child, &mut status, 0) == child);
        }
        status == 0
    }

    #[test]
    fn a_large_range_is_found_after_the_main_thread_has_exited() {
        assert!(holds_without_main_thread(|| {
            let buffer = vec![0u8; 2 * SMALL];
            check(buffer.as_ptr().addr(), buffer.len(), Need::Write).is_ok()
        }));
    }

    #[test]
    fn on_demand_memory_is_reached_after_the_main_thread_has_exited() {
        assert!(holds_without_main_thread(|| {
            let (mut memory, mut seen) = ([7], [0]);
            // SAFETY: the byte outlives its use, and nothing else refers to it.
            let memory = unsafe { RawMemory::on_demand(memory.as_mut_ptr(), 1) };
            memory.read(0, &mut seen).is_ok() && seen == [7]
        }));
    }
}
