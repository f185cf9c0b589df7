//! The types of NCCL's profiler interface, versions 4 (NCCL 2.27) to 7 (2.31 and later).
//!
//! Versions 6 and 7 only append to version 5. Version 4 has another order of `init`'s arguments, a
//! narrower event type and no `parent_group`.

use std::ffi::{CStr, c_char, c_int, c_void};

use crate::handle::Handle;

/// What the plugin calls itself.
pub const NAME: &CStr = c"rankwarden";

/// `ncclSuccess`. Any other result can break the job, so we give no other.
pub const SUCCESS: c_int = 0;

/// The bits of the event types.
pub mod event {
    pub const GROUP: u64 = 1 << 0;
    pub const COLL: u64 = 1 << 1;
    pub const P2P: u64 = 1 << 2;
    pub const PROXY_OP: u64 = 1 << 3;
    pub const PROXY_STEP: u64 = 1 << 4;
    pub const KERNEL_CHANNEL: u64 = 1 << 6;
    pub const NET_PLUGIN: u64 = 1 << 7;
    pub const GROUP_API: u64 = 1 << 8;
    pub const COLL_API: u64 = 1 << 9;
    pub const P2P_API: u64 = 1 << 10;
    pub const KERNEL_LAUNCH: u64 = 1 << 11;
    pub const COPY_ENGINE: u64 = 0b111 << 12;
}

/// The states of a network step.
pub mod state {
    pub const SEND_GPU_WAIT: i32 = 8;
    pub const SEND_WAIT: i32 = 9;
    pub const RECV_WAIT: i32 = 10;
    pub const RECV_FLUSH_WAIT: i32 = 11;
    pub const RECV_GPU_WAIT: i32 = 12;
    /// Comes again at every poll.
    pub const SEND_PEER_WAIT: i32 = 20;
}

/// What sets one version apart.
pub struct Version {
    pub descriptor_bytes: usize,
    /// The event types that it has.
    pub events: u64,
    /// Its highest event state.
    pub last_state: c_int,
}

pub const fn version(number: u8) -> Version {
    let (descriptor_bytes, types, last_state) = match number {
        4 => (104, 8, 22),
        5 => (112, 12, 24),
        6 => (112, 15, 30),
        _ => (136, 16, 31),
    };
    Version { descriptor_bytes, events: (1 << types) - 1, last_state }
}

pub type Text = *const c_char;
pub type Logger = *const c_void;

pub type InitV4 =
    unsafe extern "C" fn(*mut Handle, *mut c_int, Text, u64, c_int, c_int, c_int, Logger) -> c_int;
pub type InitV5 =
    unsafe extern "C" fn(*mut Handle, u64, *mut c_int, Text, c_int, c_int, c_int, Logger) -> c_int;

/// The arguments of `init` that describe a communicator.
#[derive(Clone, Copy)]
pub struct Comm {
    pub id: u64,
    pub name: Text,
    pub nodes: c_int,
    pub size: c_int,
    pub rank: c_int,
    pub logger: Logger,
}

/// The symbol `ncclProfiler_vN`.
#[repr(C)]
pub struct Profiler<Init> {
    /// The start of a C string.
    pub name: Option<&'static u8>,
    pub init: Init,
    pub start_event: unsafe extern "C" fn(Handle, *mut Handle, *const Descriptor) -> c_int,
    pub stop_event: unsafe extern "C" fn(Handle) -> c_int,
    pub record_event_state: unsafe extern "C" fn(Handle, c_int, *const c_void) -> c_int,
    pub finalize: unsafe extern "C" fn(Handle) -> c_int,
}

/// The largest of the versions' descriptors. NCCL's may be shorter, so no reference is made to one.
#[repr(C)]
pub struct Descriptor {
    pub event: EventType,
    pub parent: Handle,
    pub rank: c_int,
    pub details: Details,
}

#[repr(C)]
pub union EventType {
    pub v4: u8,
    pub v5: u64,
}

#[repr(C)]
pub union Details {
    pub coll: Coll,
    pub p2p: P2p,
    pub coll_api: CollApi,
    pub p2p_api: P2pApi,
    pub proxy_op: ProxyOp,
    pub step: c_int,
    room: [u64; 14],
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Coll {
    pub seq: u64,
    pub function: Text,
    buffers: [*const c_void; 2],
    pub count: usize,
    pub root: c_int,
    pub data_type: Text,
    pub channels: u8,
    warps: u8,
    pub algorithm: Text,
    protocol: Text,
    pub parent_group: Handle,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct P2p {
    pub function: Text,
    buffer: *const c_void,
    pub data_type: Text,
    pub count: usize,
    pub peer: c_int,
    pub channels: u8,
    pub parent_group: Handle,
}

/// The program's call of a collective, from version 5.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct CollApi {
    pub function: Text,
    pub count: usize,
    pub data_type: Text,
    pub root: c_int,
    stream: *const c_void,
    pub is_captured: u8,
}

/// Likewise, of a send or a receive.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct P2pApi {
    function: Text,
    count: usize,
    data_type: Text,
    stream: *const c_void,
    pub is_captured: u8,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct ProxyOp {
    pub pid: c_int,
    pub channel: u8,
    pub peer: c_int,
    pub steps: c_int,
    chunk_size: c_int,
    pub is_send: c_int,
}

const _: () = assert!(size_of::<Descriptor>() == version(7).descriptor_bytes);
