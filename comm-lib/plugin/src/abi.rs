//! NCCL's profiler interface, versions 4 (NCCL 2.27) to 7 (2.31).
//!
//! NCCL takes the highest `ncclProfiler_vN` that it knows. Versions 6 and 7 only append to
//! version 5, and version 4 differs in the order of `init`'s arguments and the width of an event's
//! type. The structs here are the prefixes that all four share.

use std::ffi::{CStr, c_char, c_int, c_void};

use rankwarden_page::CommInfo;

use crate::recorder::{Handle, Recorder, event, signature};

/// `ncclSuccess`. Any other result can break the job, so there is none.
const SUCCESS: c_int = 0;

type Text = *const c_char;
/// A `void *` that holds a [`Handle`].
type Opaque = usize;

type InitV4 = unsafe extern "C" fn(
    *mut Opaque,
    *mut c_int,
    Text,
    u64,
    c_int,
    c_int,
    c_int,
    *const c_void,
) -> c_int;
type InitV5 = unsafe extern "C" fn(
    *mut Opaque,
    u64,
    *mut c_int,
    Text,
    c_int,
    c_int,
    c_int,
    *const c_void,
) -> c_int;

#[repr(C)]
struct Profiler<Init, Type> {
    name: &'static u8,
    init: Init,
    start_event: unsafe extern "C" fn(Opaque, *mut Opaque, *const Descriptor<Type>) -> c_int,
    stop_event: extern "C" fn(Opaque) -> c_int,
    record_event_state: extern "C" fn(Opaque, c_int, *const c_void) -> c_int,
    finalize: extern "C" fn(Opaque) -> c_int,
}

#[repr(C)]
struct Descriptor<Type> {
    event: Type,
    parent: Opaque,
    rank: c_int,
    details: Details,
}

#[repr(C)]
union Details {
    coll: Coll,
    p2p: P2p,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Coll {
    seq: u64,
    function: Text,
    send_buffer: *const c_void,
    receive_buffer: *const c_void,
    count: usize,
    root: c_int,
    data_type: Text,
    channels: u8,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct P2p {
    function: Text,
    buffer: *const c_void,
    data_type: Text,
    count: usize,
    peer: c_int,
    channels: u8,
}

const fn profiler<Init, Type: Copy + Into<u64>>(init: Init) -> Profiler<Init, Type> {
    let name = &c"rankwarden".to_bytes_with_nul()[0];
    Profiler { name, init, start_event, stop_event, record_event_state, finalize }
}

#[unsafe(export_name = "ncclProfiler_v4")]
static V4: Profiler<InitV4, u8> = profiler(init_v4);
#[unsafe(export_name = "ncclProfiler_v5")]
static V5: Profiler<InitV5, u64> = profiler(init::<true>);
#[unsafe(export_name = "ncclProfiler_v6")]
static V6: Profiler<InitV5, u64> = profiler(init::<true>);
/// Kernel events cost up to 13 % of a small all-reduce on NCCL 2.31 (NVIDIA/nccl#2355).
#[unsafe(export_name = "ncclProfiler_v7")]
static V7: Profiler<InitV5, u64> = profiler(init::<false>);

/// Kernel events can fail a job on NCCL 2.27 (NVIDIA/nccl#2039).
unsafe extern "C" fn init_v4(
    context: *mut Opaque,
    mask: *mut c_int,
    name: Text,
    id: u64,
    nodes: c_int,
    size: c_int,
    rank: c_int,
    log: *const c_void,
) -> c_int {
    // SAFETY: the same arguments, in the order of version 5.
    unsafe { init::<false>(context, id, mask, name, nodes, size, rank, log) }
}

unsafe extern "C" fn init<const KERNELS_BY_DEFAULT: bool>(
    context: *mut Opaque,
    id: u64,
    mask: *mut c_int,
    name: Text,
    _nodes: c_int,
    size: c_int,
    rank: c_int,
    _log: *const c_void,
) -> c_int {
    // SAFETY: NCCL passes null or a C string that outlives the call.
    let name = unsafe { bytes(name) };
    let opened = std::panic::catch_unwind(|| {
        let recorder = Recorder::get_or_create(KERNELS_BY_DEFAULT)?;
        let name = &String::from_utf8_lossy(name);
        Some((
            recorder.open(CommInfo { id, name, size: size as u32, rank: rank as u32 }),
            recorder.mask(),
        ))
    });
    let (handle, events) = opened.ok().flatten().unwrap_or((Handle::IGNORED, 0));
    // SAFETY: both point to NCCL's own variables. Other threads read the mask while we write it.
    unsafe {
        context.write(handle.0 as Opaque);
        std::sync::atomic::AtomicI32::from_ptr(mask)
            .store(events as c_int, std::sync::atomic::Ordering::Relaxed);
    }
    SUCCESS
}

unsafe extern "C" fn start_event<Type: Copy + Into<u64>>(
    context: Opaque,
    handle: *mut Opaque,
    descriptor: *const Descriptor<Type>,
) -> c_int {
    let context = Handle(context as u64);
    // SAFETY: NCCL passes a whole descriptor, whose type says which member of the union is set,
    // and a place for the handle. Its strings are null or static.
    unsafe {
        let descriptor = &*descriptor;
        let started =
            Recorder::get().map_or(Handle::IGNORED, |recorder| match descriptor.event.into() {
                event::COLL => {
                    let coll = &descriptor.details.coll;
                    let signature = signature(
                        bytes(coll.function),
                        bytes(coll.data_type),
                        coll.count,
                        coll.root,
                    );
                    recorder.enqueue(context, coll.seq, signature, coll.channels)
                }
                event::P2P => {
                    let p2p = &descriptor.details.p2p;
                    let signature =
                        signature(bytes(p2p.function), bytes(p2p.data_type), p2p.count, p2p.peer);
                    recorder.enqueue(context, 0, signature, p2p.channels)
                }
                event::KERNEL_CHANNEL => recorder.start_kernel(Handle(descriptor.parent as u64)),
                _ => Handle::IGNORED,
            });
        handle.write(started.0 as Opaque);
    }
    SUCCESS
}

extern "C" fn stop_event(handle: Opaque) -> c_int {
    if let Some(recorder) = Recorder::get() {
        recorder.stop(Handle(handle as u64));
    }
    SUCCESS
}

extern "C" fn record_event_state(_handle: Opaque, _state: c_int, _details: *const c_void) -> c_int {
    SUCCESS
}

extern "C" fn finalize(context: Opaque) -> c_int {
    if let Some(recorder) = Recorder::get() {
        recorder.close(Handle(context as u64));
    }
    SUCCESS
}

/// # Safety
///
/// `text` is null, or a C string that outlives the result.
unsafe fn bytes<'a>(text: Text) -> &'a [u8] {
    // SAFETY: the caller's promise.
    if text.is_null() { b"" } else { unsafe { CStr::from_ptr(text) }.to_bytes() }
}
