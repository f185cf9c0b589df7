//! The entry points. NCCL takes the highest `ncclProfiler_vN` that it knows; each callback goes to
//! the recorder and to the chained plugin, if there is one.

use std::ffi::{CStr, c_int, c_void};
use std::sync::OnceLock;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;

use rankwarden_page::CommInfo;

use crate::abi::{Comm, Descriptor, InitV4, InitV5, Logger, NAME, Profiler, SUCCESS, Text, event};
use crate::chain::Chained;
use crate::handle::Handle;
use crate::level::Nccl;
use crate::pairs::{self, Pair};
use crate::recorder::{KernelLaunch, Recorder, signature, step_of};

const fn profiler<Init, const VERSION: u8>(init: Init) -> Profiler<Init> {
    let name = NAME.to_bytes_with_nul().first();
    Profiler {
        name,
        init,
        start_event: start_event::<VERSION>,
        stop_event,
        record_event_state,
        finalize,
    }
}

#[unsafe(export_name = "ncclProfiler_v4")]
static V4: Profiler<InitV4> = profiler::<InitV4, 4>(init_v4);
#[unsafe(export_name = "ncclProfiler_v5")]
static V5: Profiler<InitV5> = profiler::<InitV5, 5>(init::<5>);
#[unsafe(export_name = "ncclProfiler_v6")]
static V6: Profiler<InitV5> = profiler::<InitV5, 6>(init::<6>);
#[unsafe(export_name = "ncclProfiler_v7")]
static V7: Profiler<InitV5> = profiler::<InitV5, 7>(init::<7>);

/// NCCL's one event mask, and what we last made it. RAS can change it too, which we leave be.
static MASK: OnceLock<&'static AtomicI32> = OnceLock::new();
static ASKED: AtomicI32 = AtomicI32::new(0);

unsafe extern "C" fn init_v4(
    context: *mut Handle,
    mask: *mut c_int,
    name: Text,
    id: u64,
    nodes: c_int,
    size: c_int,
    rank: c_int,
    logger: Logger,
) -> c_int {
    // SAFETY: the same arguments, in the order of version 5.
    unsafe { init::<4>(context, id, mask, name, nodes, size, rank, logger) }
}

unsafe extern "C" fn init<const VERSION: u8>(
    context: *mut Handle,
    id: u64,
    mask: *mut c_int,
    name: Text,
    nodes: c_int,
    size: c_int,
    rank: c_int,
    logger: Logger,
) -> c_int {
    // SAFETY: these are NCCL's arguments. Its mask is a global, which other threads read.
    unsafe {
        let opened = std::panic::catch_unwind(|| {
            open(VERSION, Comm { id, name, nodes, size, rank, logger })
        });
        context.write(opened.unwrap_or(Handle::IGNORED));
        let mask = AtomicI32::from_ptr(mask);
        MASK.get_or_init(|| mask);
        ASKED.store(wanted_events(), Relaxed);
        mask.store(wanted_events(), Relaxed);
    }
    SUCCESS
}

/// # Safety
///
/// `comm` holds what NCCL passed to `init`.
unsafe fn open(version: u8, comm: Comm) -> Handle {
    let nccl = || Nccl { interface: version, release: crate::release::of_caller(comm.logger) };
    // SAFETY: the caller's promise.
    unsafe {
        let name = &String::from_utf8_lossy(bytes(comm.name));
        let info = CommInfo { id: comm.id, name, size: comm.size as u32, rank: comm.rank as u32 };
        let recorder = Recorder::get_or_create(&info, nccl);
        let ours = recorder.map_or(Handle::IGNORED, |recorder| recorder.open(info));
        let Some(chained) = Chained::get_or_load(version) else { return ours };
        let Some(theirs) = chained.init(comm) else { return ours };
        pairs::join_context(Pair { ours, theirs }).unwrap_or_else(|| {
            chained.finalize(theirs);
            ours
        })
    }
}

#[inline]
fn wanted_events() -> c_int {
    (Recorder::get().map_or(0, Recorder::mask) | Chained::get().map_or(0, Chained::mask)) as c_int
}

unsafe extern "C" fn start_event<const VERSION: u8>(
    context: Handle,
    handle: *mut Handle,
    descriptor: *const Descriptor,
) -> c_int {
    // SAFETY: NCCL passes a whole descriptor of this version, and a place for the handle. The
    // chained plugin gets only its own context.
    unsafe {
        let event =
            if VERSION == 4 { (*descriptor).event.v4.into() } else { (*descriptor).event.v5 };
        let Some((chained, contexts)) = Chained::get().zip(pairs::split_context(context)) else {
            handle.write(record([context; 2], event, descriptor));
            return SUCCESS;
        };
        let wanted = wanted_events();
        if ASKED.load(Relaxed) != wanted {
            ASKED.store(wanted, Relaxed);
            MASK.get().inspect(|mask| mask.store(wanted, Relaxed));
        }
        let ours = record([contexts.ours, context], event, descriptor);
        let theirs = chained.start_event(contexts.theirs, event, descriptor, VERSION);
        handle.write(pairs::join_event(Pair { ours, theirs }));
    }
    SUCCESS
}

/// `context` is our side of the context that NCCL has `given`.
///
/// # Safety
///
/// `descriptor` is NCCL's for `event`.
#[inline]
unsafe fn record(
    [context, given]: [Handle; 2],
    event: u64,
    descriptor: *const Descriptor,
) -> Handle {
    let Some(recorder) = Recorder::get() else { return Handle::IGNORED };
    // SAFETY: `event` says which member of the union is set, and only fields that every version
    // with that event has are read. NCCL's strings are null or static.
    unsafe {
        let (details, parent) = (&raw const (*descriptor).details, (*descriptor).parent);
        let own_parent = || pairs::split_event(parent).ours;
        match event {
            event::COLL_API => {
                let call = (*details).coll_api;
                let signature = || {
                    signature(bytes(call.function), bytes(call.data_type), call.count, call.root)
                };
                recorder.call_collective(context, call.is_captured != 0, signature)
            }
            event::P2P_API => recorder.call((*details).p2p_api.is_captured != 0),
            event::COLL => {
                let coll = &raw const (*details).coll;
                let signature = signature(
                    bytes((*coll).function),
                    bytes((*coll).data_type),
                    (*coll).count,
                    (*coll).root,
                );
                let launch =
                    KernelLaunch::of_collective(bytes((*coll).algorithm), (*coll).channels);
                recorder.enqueue(context, own_parent(), (*coll).seq, signature, launch)
            }
            event::P2P => {
                let p2p = &raw const (*details).p2p;
                let signature = signature(
                    bytes((*p2p).function),
                    bytes((*p2p).data_type),
                    (*p2p).count,
                    (*p2p).peer,
                );
                let launch = KernelLaunch { channels: (*p2p).channels, ends_early: false };
                recorder.enqueue(context, own_parent(), 0, signature, launch)
            }
            event::KERNEL_CHANNEL => recorder.start_kernel(own_parent()),
            event::PROXY_OP if recorder.is_relayed((*details).proxy_op) => {
                recorder.begin_relay(given, parent, (*descriptor).rank, (*details).proxy_op)
            }
            event::PROXY_OP => recorder.begin_transfer(own_parent(), (*details).proxy_op),
            event::PROXY_STEP => step_of(own_parent(), (*details).step),
            _ => Handle::IGNORED,
        }
    }
}

unsafe extern "C" fn stop_event(handle: Handle) -> c_int {
    let Pair { ours, theirs } = pairs::split_event(handle);
    Recorder::get().inspect(|recorder| recorder.stop(ours));
    if let Some(chained) = Chained::get().filter(|_| theirs != Handle::NULL) {
        // SAFETY: it made this handle.
        unsafe { chained.stop_event(theirs) };
    }
    SUCCESS
}

unsafe extern "C" fn record_event_state(
    handle: Handle,
    state: c_int,
    details: *const c_void,
) -> c_int {
    let Pair { ours, theirs } = pairs::split_event(handle);
    if let Some(recorder) = Recorder::get() {
        // SAFETY: this is called only for a step, whose details are null or its size.
        let bytes = || unsafe { details.cast::<usize>().as_ref() }.map_or(0, |size| *size as u64);
        recorder.enter_state(ours, state, bytes);
    }
    if let Some(chained) = Chained::get().filter(|_| theirs != Handle::NULL) {
        // SAFETY: it made this handle, and the rest is NCCL's.
        unsafe { chained.record_event_state(theirs, state, details) };
    }
    SUCCESS
}

unsafe extern "C" fn finalize(context: Handle) -> c_int {
    let contexts = pairs::split_context(context);
    pairs::release(context);
    Recorder::get().inspect(|recorder| recorder.close(contexts.map_or(context, |pair| pair.ours)));
    if let Some((chained, contexts)) = Chained::get().zip(contexts) {
        // SAFETY: it made this context, which nothing can reach any more.
        unsafe { chained.finalize(contexts.theirs) };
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
