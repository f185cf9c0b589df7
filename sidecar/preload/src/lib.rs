//! Puts the shim's folder first on `PYTHONPATH`, in a process that is about to become Python.
//!
//! A webhook cannot do that: it does not know the image's own value, which it would replace, and
//! start-up scripts often set the variable anew. So `/etc/ld.so.preload` names this library. Every
//! process of the container loads it, so it has no standard library, and needs only symbols that
//! every glibc has.

#![cfg_attr(panic = "abort", no_std)]
#![allow(unsafe_code)]

use core::ffi::{CStr, c_char, c_int, c_void};

const SHIM: &CStr = c"RANKWARDEN_SHIM";
const LIBRARY: &[u8] = b"librankwarden-preload.so";

/// The start of glibc's `dl_phdr_info`.
#[repr(C)]
struct LoadedObject {
    _address: usize,
    name: *const c_char,
}

#[link(name = "c")]
unsafe extern "C" {
    fn getenv(name: *const c_char) -> *const c_char;
    fn setenv(name: *const c_char, value: *const c_char, overwrite: c_int) -> c_int;
    fn asprintf(text: *mut *mut c_char, format: *const c_char, ...) -> c_int;
    fn free(text: *mut c_void);
    fn dl_iterate_phdr(
        each: unsafe extern "C" fn(*const LoadedObject, usize, *mut c_void) -> c_int,
        data: *mut c_void,
    ) -> c_int;
}

#[used]
#[unsafe(link_section = ".init_array")]
static START: unsafe extern "C" fn(c_int, *const *const c_char) = start;

/// glibc calls this before `main`, with the program's arguments.
unsafe extern "C" fn start(count: c_int, arguments: *const *const c_char) {
    // SAFETY: There are `count` arguments, each a C string, as are the variables' values. No other
    // thread runs yet.
    unsafe {
        // Shells bring their own getenv and setenv, which do not work this early.
        if count < 1 || !is_python(CStr::from_ptr(*arguments).to_bytes()) {
            return;
        }
        if getenv(SHIM.as_ptr()).is_null() {
            dl_iterate_phdr(set_shim_beside_library, core::ptr::null_mut());
        }
        let (shim, theirs) = (getenv(SHIM.as_ptr()), getenv(c"PYTHONPATH".as_ptr()));
        if shim.is_null() || *shim == 0 {
            return;
        }
        // An empty entry would put the current folder on the path.
        let format = if theirs.is_null() || *theirs == 0 { c"%s" } else { c"%s:%s" };
        let mut path = core::ptr::null_mut();
        if asprintf(&mut path, format.as_ptr(), shim, theirs) >= 0 {
            setenv(c"PYTHONPATH".as_ptr(), path, 1);
            free(path.cast());
        }
    }
}

/// sshd clears the environment, as in an MPIJob's workers. The shim's folder is beside this library.
unsafe extern "C" fn set_shim_beside_library(
    object: *const LoadedObject,
    _: usize,
    _: *mut c_void,
) -> c_int {
    // SAFETY: glibc passes a whole entry, whose name is a C string. `asprintf` reads as much of the
    // name as it is told to.
    unsafe {
        let name = (*object).name;
        let Some(folder) = CStr::from_ptr(name).to_bytes().strip_suffix(LIBRARY) else { return 0 };
        let mut shim = core::ptr::null_mut();
        if asprintf(&mut shim, c"%.*spython".as_ptr(), folder.len() as c_int, name) >= 0 {
            setenv(SHIM.as_ptr(), shim, 1);
            free(shim.cast());
        }
    }
    1
}

fn is_python(program: &[u8]) -> bool {
    program.rsplit(|byte| *byte == b'/').next().is_some_and(|name| name.starts_with(b"python"))
}

#[cfg(panic = "abort")]
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    unsafe extern "C" {
        safe fn abort() -> !;
    }
    abort()
}
