//! NCCL loads one profiler plugin. This runs the one that ours displaced, as NCCL would have: it
//! gets the events that it asked for, with its own contexts, handles and version of the interface.

use std::ffi::{CStr, c_int, c_void};
use std::sync::OnceLock;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;

use crate::abi::event::{self, COLL, P2P};
use crate::abi::{self, Comm, Descriptor, InitV4, InitV5, Profiler, SUCCESS};
use crate::displaced::{self, Displaced};
use crate::handle::Handle;
use crate::pairs::split_event;

/// NCCL delivers an event to a plugin that asked for any of its descendants. Children come first.
const ANCESTORS: [(u64, u64); 8] = {
    use event::*;
    [
        (NET_PLUGIN, PROXY_STEP),
        (PROXY_STEP, PROXY_OP),
        (PROXY_OP | KERNEL_CHANNEL, COLL | P2P),
        (COLL | P2P, GROUP),
        (COLL | COPY_ENGINE, COLL_API),
        (P2P, P2P_API),
        (COLL_API | P2P_API | KERNEL_LAUNCH, GROUP_API),
        (GROUP, GROUP_API),
    ]
};

/// The events that NCCL may deliver only because we asked for them.
const OURS: u64 = {
    use event::*;
    GROUP | COLL | P2P | PROXY_OP | PROXY_STEP | KERNEL_CHANNEL | GROUP_API | COLL_API | P2P_API
};

pub struct Chained {
    version: u8,
    /// In version 4, `init` has the type [`InitV4`].
    profiler: &'static Profiler<InitV5>,
    /// The plugin may keep the address of this, and change it at any time.
    mask: AtomicI32,
}

static CHAINED: OnceLock<Option<Chained>> = OnceLock::new();

impl Chained {
    /// The displaced plugin, loaded on first use by an NCCL that speaks `version`.
    pub fn get_or_load(version: u8) -> Option<&'static Self> {
        CHAINED.get_or_init(|| Self::load(version)).as_ref()
    }

    #[inline]
    pub fn get() -> Option<&'static Self> {
        CHAINED.get()?.as_ref()
    }

    fn load(newest: u8) -> Option<Self> {
        let Displaced { library, name } = displaced::open()?;
        let library = Box::leak(Box::new(library));
        let found = (4..=newest).rev().find_map(|version| {
            // SAFETY: the symbol has this type by NCCL's interface, and the library is never closed.
            let profiler = unsafe {
                library
                    .get::<*const Profiler<InitV5>>(format!("ncclProfiler_v{version}"))
                    .ok()?
                    .as_ref()?
            };
            Some(Self { version, profiler, mask: AtomicI32::new(0) })
        });
        if let (None, Some(name)) = (&found, &name) {
            displaced::warn(name, &format!("it has no interface of version 4 to {newest}"));
        }
        let found = found?;
        // SAFETY: the name is a C string.
        let name = found
            .profiler
            .name
            .map(|name| unsafe { CStr::from_ptr(std::ptr::from_ref(name).cast()) });
        // Under nested launchers the displaced plugin is a copy of this one.
        (name != Some(abi::NAME)).then_some(found)
    }

    /// The events that it asks for at present.
    #[inline]
    pub fn mask(&self) -> u64 {
        self.mask.load(Relaxed) as u64 & abi::version(self.version).events
    }

    /// Returns its context, unless it failed.
    ///
    /// # Safety
    ///
    /// `comm` holds what NCCL passed to `init`.
    pub unsafe fn init(&self, comm: Comm) -> Option<Handle> {
        let Comm { id, name, nodes, size, rank, logger } = comm;
        let (mut context, mask) = (Handle::NULL, self.mask.as_ptr());
        // SAFETY: each version is called with its own type, and `mask` is static.
        let result = unsafe {
            if self.version == 4 {
                std::mem::transmute::<InitV5, InitV4>(self.profiler.init)(
                    &mut context,
                    mask,
                    name,
                    id,
                    nodes,
                    size,
                    rank,
                    logger,
                )
            } else {
                (self.profiler.init)(&mut context, id, mask, name, nodes, size, rank, logger)
            }
        };
        (result == SUCCESS).then_some(context)
    }

    /// Returns its handle, or null.
    ///
    /// # Safety
    ///
    /// `context` is its own, and `descriptor` is NCCL's for `event`, in version `from`.
    pub unsafe fn start_event(
        &self,
        context: Handle,
        event: u64,
        descriptor: *const Descriptor,
        from: u8,
    ) -> Handle {
        let asked = ANCESTORS.iter().fold(self.mask(), |mask, (children, parents)| {
            if mask & children == 0 { mask } else { mask | parents }
        });
        let mut handle = Handle::NULL;
        if event & (asked | !OURS) & abi::version(self.version).events == 0 {
            return handle;
        }
        // SAFETY: the copy is zeroed and at least as large as the original; `event` says which
        // member of the union is set, and from version 5 those two have a `parent_group`.
        unsafe {
            let mut copy: Descriptor = std::mem::zeroed();
            (&raw mut copy)
                .cast::<u8>()
                .copy_from_nonoverlapping(descriptor.cast(), abi::version(from).descriptor_bytes);
            copy.parent = split_event(copy.parent).theirs;
            if from > 4 && matches!(event, COLL | P2P) {
                let group = if event == COLL {
                    &mut copy.details.coll.parent_group
                } else {
                    &mut copy.details.p2p.parent_group
                };
                *group = split_event(*group).theirs;
                if self.version == 4 {
                    copy.parent = *group;
                }
            }
            if self.version == 4 {
                copy.event.v4 = event as u8;
            }
            (self.profiler.start_event)(context, &mut handle, &copy);
        }
        handle
    }

    /// # Safety
    ///
    /// `handle` is its own.
    pub unsafe fn stop_event(&self, handle: Handle) {
        // SAFETY: the caller's promise.
        unsafe { (self.profiler.stop_event)(handle) };
    }

    /// # Safety
    ///
    /// `handle` is its own, and the rest is what NCCL passed for it.
    pub unsafe fn record_event_state(&self, handle: Handle, state: c_int, details: *const c_void) {
        if state <= abi::version(self.version).last_state {
            // SAFETY: the caller's promise.
            unsafe { (self.profiler.record_event_state)(handle, state, details) };
        }
    }

    /// # Safety
    ///
    /// `context` is its own, and is not used again.
    pub unsafe fn finalize(&self, context: Handle) {
        // SAFETY: the caller's promise.
        unsafe { (self.profiler.finalize)(context) };
    }
}
