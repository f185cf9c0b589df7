//! Puts the shim's folder first on `PYTHONPATH`, in a process that is about to become Python.
//!
//! A webhook cannot do that: it does not know the image's own value, which it would replace, and
//! start-up scripts often set the variable anew. So `/etc/ld.so.preload` names this library. Every
//! process of the container loads it, so it has no standard library, and needs only symbols that
//! every glibc has.

#![cfg_attr(panic = "abort", no_std)]
#![allow(unsafe_code)]

use core::ffi::{CStr, c_char, c_int};

#[link(name = "c")]
unsafe extern "C" {
    fn getenv(name: *const c_char) -> *const c_char;
    fn setenv(name: *const c_char, value: *const c_char, overwrite: c_int) -> c_int;
    fn asprintf(text: *mut *mut c_char, format: *const c_char, ...) -> c_int;
    fn free(text: *mut core::ffi::c_void);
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
        let (shim, theirs) = (getenv(c"RANKWARDEN_SHIM".as_ptr()), getenv(c"PYTHONPATH".as_ptr()));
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
