//! Stand-ins for the C library's functions that take a path. They send the device's paths to
//! [`super::softib_sysfs_locate`] and pass every other call straight on.
//!
//! These go into a library of their own, libsoftib-shim, because only a symbol without a version can stand
//! in for one of the C library's. They run in every program under `softib run`, inside signal
//! handlers and allocators too, so for other paths they neither allocate nor lock.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::atomic::{AtomicPtr, Ordering};

use crate::entry::set_errno;

/// Where a redirected path leads.
#[repr(C)]
pub struct Location {
    pub(super) path: [u8; libc::PATH_MAX as usize],
    /// A descriptor that `path` goes through, to be closed after use; or -1.
    pub(super) fd: c_int,
}

/// Whether a call is after a file's contents, or only its entry.
#[repr(C)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Read,
    Inspect,
}

type Locate = unsafe extern "C" fn(*const c_char, Purpose, &mut Location) -> c_int;
type Path = *const c_char;
type Pointer = *mut c_void;

macro_rules! redirect {
    ($(fn $name:ident($($arg:ident: $type:ty),*) -> $return:ty = $purpose:ident($path:ident);)*) => {
        $(mod $name {
            use super::*;

            pub(super) static NEXT: Next = Next::new(concat!(stringify!($name), "\0"));

            // Many of these are cancellation points, which unwind.
            #[unsafe(export_name = concat!("softib_redirect_", stringify!($name)))]
            unsafe extern "C-unwind" fn redirect($($arg: $type),*) -> $return {
                type Function = unsafe extern "C-unwind" fn($($type),*) -> $return;
                // SAFETY: this is the signature of the C library's function of that name.
                let next = unsafe { std::mem::transmute::<Pointer, Option<Function>>(NEXT.get()) };
                let Some(next) = next else { return Failure::with(libc::ENOSYS) };
                // SAFETY: the arguments are the caller's own, but for an equally valid path.
                unsafe { with_path($path, Purpose::$purpose, |$path| next($($arg),*)) }
            }
        })*

        /// Runs as the library loads, so that `dlsym`, which locks and clears `dlerror`, is not
        /// left to a call at a bad moment.
        #[unsafe(no_mangle)]
        extern "C" fn softib_redirect_init() {
            $($name::NEXT.get();)*
            // SAFETY: dlerror takes no arguments. This forgets any lookup that failed.
            unsafe { libc::dlerror() };
        }
    };
}

// The mode of the `open` family is variadic, which Linux passes like any other argument.
redirect! {
    fn open(path: Path, flags: c_int, mode: c_uint) -> c_int = Read(path);
    fn open64(path: Path, flags: c_int, mode: c_uint) -> c_int = Read(path);
    fn __open_2(path: Path, flags: c_int) -> c_int = Read(path);
    fn __open64_2(path: Path, flags: c_int) -> c_int = Read(path);
    fn openat(dir: c_int, path: Path, flags: c_int, mode: c_uint) -> c_int = Read(path);
    fn openat64(dir: c_int, path: Path, flags: c_int, mode: c_uint) -> c_int = Read(path);
    fn __openat_2(dir: c_int, path: Path, flags: c_int) -> c_int = Read(path);
    fn __openat64_2(dir: c_int, path: Path, flags: c_int) -> c_int = Read(path);
    fn fopen(path: Path, mode: Pointer) -> Pointer = Read(path);
    fn fopen64(path: Path, mode: Pointer) -> Pointer = Read(path);
    fn opendir(path: Path) -> Pointer = Inspect(path);
    fn scandir(path: Path, list: Pointer, filter: Pointer, compare: Pointer) -> c_int = Inspect(path);
    fn scandir64(path: Path, list: Pointer, filter: Pointer, compare: Pointer) -> c_int = Inspect(path);
    fn chdir(path: Path) -> c_int = Inspect(path);
    fn stat(path: Path, stat: Pointer) -> c_int = Inspect(path);
    fn stat64(path: Path, stat: Pointer) -> c_int = Inspect(path);
    fn lstat(path: Path, stat: Pointer) -> c_int = Inspect(path);
    fn lstat64(path: Path, stat: Pointer) -> c_int = Inspect(path);
    fn fstatat(dir: c_int, path: Path, stat: Pointer, flags: c_int) -> c_int = Inspect(path);
    fn fstatat64(dir: c_int, path: Path, stat: Pointer, flags: c_int) -> c_int = Inspect(path);
    fn statx(dir: c_int, path: Path, flags: c_int, mask: c_uint, stat: Pointer) -> c_int = Inspect(path);
    fn __xstat(version: c_int, path: Path, stat: Pointer) -> c_int = Inspect(path);
    fn __xstat64(version: c_int, path: Path, stat: Pointer) -> c_int = Inspect(path);
    fn __lxstat(version: c_int, path: Path, stat: Pointer) -> c_int = Inspect(path);
    fn __lxstat64(version: c_int, path: Path, stat: Pointer) -> c_int = Inspect(path);
    fn access(path: Path, mode: c_int) -> c_int = Inspect(path);
    fn eaccess(path: Path, mode: c_int) -> c_int = Inspect(path);
    fn euidaccess(path: Path, mode: c_int) -> c_int = Inspect(path);
    fn faccessat(dir: c_int, path: Path, mode: c_int, flags: c_int) -> c_int = Inspect(path);
    fn realpath(path: Path, buffer: Pointer) -> Pointer = Inspect(path);
    fn __realpath_chk(path: Path, buffer: Pointer, len: usize) -> Pointer = Inspect(path);
    fn readlink(path: Path, buffer: Pointer, len: usize) -> isize = Inspect(path);
    fn readlinkat(dir: c_int, path: Path, buffer: Pointer, len: usize) -> isize = Inspect(path);
    fn getxattr(path: Path, name: Pointer, value: Pointer, len: usize) -> isize = Inspect(path);
    fn lgetxattr(path: Path, name: Pointer, value: Pointer, len: usize) -> isize = Inspect(path);
    fn listxattr(path: Path, list: Pointer, len: usize) -> isize = Inspect(path);
    fn llistxattr(path: Path, list: Pointer, len: usize) -> isize = Inspect(path);
}

/// Calls `function` with `path`, or with the place that it is redirected to.
///
/// # Safety
///
/// `path` is null or a C string.
#[inline]
unsafe fn with_path<R: Failure>(
    path: Path,
    purpose: Purpose,
    function: impl FnOnce(Path) -> R + Copy,
) -> R {
    // SAFETY: by the caller's promise.
    if path.is_null() || !is_ours(unsafe { CStr::from_ptr(path) }.to_bytes()) {
        return function(path);
    }
    // SAFETY: as above.
    unsafe { with_location(path, purpose, function) }
}

/// Whether `path` is in one of the folders that softib supplies.
pub(super) fn is_ours(path: &[u8]) -> bool {
    ["/sys/class/infiniband", "/sys/class/infiniband_verbs", "/dev/infiniband"]
        .iter()
        .filter_map(|folder| path.strip_prefix(folder.as_bytes()))
        .any(|rest| matches!(rest, [] | [b'/', ..]))
}

/// Out of line, to keep the buffer off the stack of other calls.
#[inline(never)]
unsafe fn with_location<R: Failure>(
    path: Path,
    purpose: Purpose,
    function: impl FnOnce(Path) -> R + Copy,
) -> R {
    // SAFETY: the name is a C string, and the function of that name has this signature.
    let locate: Option<Locate> = unsafe {
        std::mem::transmute(libc::dlsym(libc::RTLD_DEFAULT, c"softib_sysfs_locate".as_ptr()))
    };
    let Some(locate) = locate else { return function(path) };
    let mut location = Location { path: [0; libc::PATH_MAX as usize], fd: -1 };
    // SAFETY: `path` is a C string.
    let errno = unsafe { locate(path, purpose, &mut location) };
    if errno != 0 {
        return R::with(errno);
    }
    let result = function(location.path.as_ptr().cast());
    if location.fd >= 0 {
        // SAFETY: `locate` gave us the descriptor. Unlike `close`, this is no cancellation point.
        unsafe { libc::syscall(libc::SYS_close, location.fd) };
    }
    result
}

/// The function that a stand-in hides.
struct Next {
    /// Ends in a zero byte.
    name: &'static str,
    address: AtomicPtr<c_void>,
}

impl Next {
    const fn new(name: &'static str) -> Self {
        Self { name, address: AtomicPtr::new(std::ptr::null_mut()) }
    }

    #[inline]
    fn get(&self) -> Pointer {
        let address = self.address.load(Ordering::Relaxed);
        if address.is_null() { self.look_up() } else { address }
    }

    #[cold]
    fn look_up(&self) -> Pointer {
        // Plain `dlsym` finds an obsolete `realpath` before glibc 2.36, and no `__xstat` in 2.33.
        let versions: &[Option<&CStr>] = match self.name {
            "realpath\0" => &[Some(c"GLIBC_2.3"), None],
            _ => &[None, Some(c"GLIBC_2.2.5"), Some(c"GLIBC_2.17")],
        };
        let name = self.name.as_ptr().cast();
        // SAFETY: the name and the versions are C strings.
        let mut found = versions.iter().map(|version| unsafe {
            match version {
                Some(version) => libc::dlvsym(libc::RTLD_NEXT, name, version.as_ptr()),
                None => libc::dlsym(libc::RTLD_NEXT, name),
            }
        });
        let address = found.find(|address| !address.is_null()).unwrap_or_default();
        self.address.store(address, Ordering::Relaxed);
        address
    }
}

trait Failure: Sized {
    const VALUE: Self;

    fn with(errno: c_int) -> Self {
        set_errno(errno);
        Self::VALUE
    }
}

impl Failure for c_int {
    const VALUE: Self = -1;
}

impl Failure for isize {
    const VALUE: Self = -1;
}

impl Failure for Pointer {
    const VALUE: Self = std::ptr::null_mut();
}
