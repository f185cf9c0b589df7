//! Ends the process, after the dump. Each step has a thread and a deadline of its own, so one that
//! blocks costs only itself.

use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;
use std::{fs, thread};

use crate::sync::{Deadline, within};
use crate::{Config, log};

const LOGGING: Duration = Duration::from_secs(1);
const ALL_STACKS: Duration = Duration::from_secs(5);
const ONE_STACK: Duration = Duration::from_millis(200);

/// The frames of the thread that was last asked, and their number plus one once they are complete.
static FRAMES: [AtomicUsize; 64] = [const { AtomicUsize::new(0) }; 64];
static CAPTURED: AtomicUsize = AtomicUsize::new(0);
static ASKED: AtomicUsize = AtomicUsize::new(0);

pub fn end_process(config: &Config, reason: String) -> ! {
    static ENDING: AtomicBool = AtomicBool::new(false);
    if ENDING.swap(true, Relaxed) {
        thread::sleep(LOGGING + ALL_STACKS);
    }
    within(LOGGING, "log", move || log::print(&format!("Error: {reason}; ending the process")));
    if config.native_stacks {
        within(ALL_STACKS, "stacks", print_stacks);
    }
    // SAFETY: it has no preconditions. Exit handlers are left out because CUDA's wait for the GPU.
    unsafe { libc::_exit(1) }
}

/// Has each thread walk its own stack in a signal handler. That can deadlock or crash, which is why
/// it comes last.
fn print_stacks() {
    let signal = libc::SIGRTMAX();
    // SAFETY: the handler has this type, and the process is about to end, so it may displace another.
    unsafe { libc::signal(signal, capture as extern "C" fn(c_int) as libc::sighandler_t) };
    for task in fs::read_dir("/proc/self/task").into_iter().flatten().flatten() {
        let Ok(id) = task.file_name().to_string_lossy().parse::<usize>() else { continue };
        let name = fs::read_to_string(task.path().join("comm")).unwrap_or_default();
        CAPTURED.store(0, Relaxed);
        ASKED.store(id, Release);
        // SAFETY: this signals a thread of our own process, for which there is a handler.
        unsafe { libc::syscall(libc::SYS_tgkill, std::process::id(), id, signal) };
        let deadline = Deadline::after(ONE_STACK);
        while CAPTURED.load(Acquire) == 0 && deadline.left().is_ok() {
            thread::sleep(Duration::from_millis(1));
        }
        let frames = FRAMES.iter().take(CAPTURED.load(Acquire).saturating_sub(1)).enumerate();
        let lines = frames.map(|(at, frame)| {
            format!(
                "frame #{at} of thread {id} ({}): {}",
                name.trim(),
                name_of(frame.load(Relaxed))
            )
        });
        log::print(&lines.collect::<Vec<_>>().join("\n"));
    }
}

extern "C" fn capture(_: c_int) {
    // A thread that answers late must not overwrite the next one's frames.
    if rustix::thread::gettid().as_raw_nonzero().get() as usize != ASKED.load(Acquire) {
        return;
    }
    let mut count = 0;
    // SAFETY: the system's unwinder needs no lock of ours, and threads are asked one at a time.
    unsafe {
        backtrace::trace_unsynchronized(|frame| {
            FRAMES[count].store(frame.ip() as usize, Relaxed);
            count += 1;
            count < FRAMES.len()
        });
    }
    CAPTURED.store(count + 1, Release);
}

fn name_of(address: usize) -> String {
    let mut name = None;
    backtrace::resolve(address as *mut c_void, |symbol| {
        name = symbol.name().map(|n| format!("{n:#}"))
    });
    name.unwrap_or_else(|| format!("{address:#x}"))
}
