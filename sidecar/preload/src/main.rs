//! Adds the image's own `/etc/ld.so.preload` to ours, which is mounted over it in the trainer's container.
//!
//! It runs in an init container with the trainer's image, and must never keep the pod from starting.
//! So it is static, needs nothing of that image, and always exits with 0.

#![cfg_attr(panic = "abort", no_std, no_main)]
#![allow(unsafe_code)]

use core::arch::asm;
use core::ffi::CStr;

const THEIRS: &CStr = c"/etc/ld.so.preload";
/// In the working directory.
const OURS: &CStr = c"ld.so.preload";
const AT_FDCWD: isize = -100;
const READ_ONLY: isize = 0;
const APPEND: isize = 0o2001;

#[cfg(target_arch = "x86_64")]
const CALLS: [isize; 4] = [257, 0, 1, 231];
#[cfg(target_arch = "aarch64")]
const CALLS: [isize; 4] = [56, 63, 64, 94];
const OPENAT: isize = CALLS[0];
const READ: isize = CALLS[1];
const WRITE: isize = CALLS[2];
const EXIT_GROUP: isize = CALLS[3];

/// # Safety
///
/// The arguments are valid for that system call.
unsafe fn call(number: isize, a: isize, b: isize, c: isize) -> isize {
    let result;
    // SAFETY: the caller's promise, and the kernel's calling convention.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("syscall", inlateout("rax") number => result, in("rdi") a, in("rsi") b, in("rdx") c,
            out("rcx") _, out("r11") _, options(nostack));
        #[cfg(target_arch = "aarch64")]
        asm!("svc 0", in("x8") number, inlateout("x0") a => result, in("x1") b, in("x2") c,
            options(nostack));
    }
    result
}

#[cfg_attr(panic = "abort", unsafe(export_name = "_start"))]
fn main() -> ! {
    let mut buffer = core::mem::MaybeUninit::<[u8; 4096]>::uninit();
    let buffer = buffer.as_mut_ptr() as isize;
    // SAFETY: the names are C strings, and only what was read into the buffer is written. A call on a
    // file that did not open just fails.
    unsafe {
        let from = call(OPENAT, AT_FDCWD, THEIRS.as_ptr() as isize, READ_ONLY);
        let to = call(OPENAT, AT_FDCWD, OURS.as_ptr() as isize, APPEND);
        while let length @ 1.. = call(READ, from, buffer, 4096) {
            call(WRITE, to, buffer, length);
        }
    }
    exit()
}

fn exit() -> ! {
    loop {
        // SAFETY: it takes no pointer.
        unsafe { call(EXIT_GROUP, 0, 0, 0) };
    }
}

#[cfg(panic = "abort")]
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    exit()
}
