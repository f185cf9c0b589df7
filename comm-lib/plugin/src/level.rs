//! Chooses what to ask of the NCCL that has loaded the plugin.

use std::ffi::OsStr;

/// `ncclGetVersion`'s numbers for the first release that fuses broadcasts, and for the first after
/// 2.31, whose kernel events are slow (NVIDIA/nccl#2355).
const FUSES_BROADCASTS: i32 = 22902;
const HAS_CHEAP_KERNEL_EVENTS: i32 = 23200;

#[derive(Clone, Copy)]
pub struct Nccl {
    /// The version of the profiler interface.
    pub interface: u8,
    /// Unknown where NCCL is linked in and hides its symbols.
    pub release: Option<i32>,
}

impl Nccl {
    /// Whether level `full` is the default. Kernel events can fail a job on 2.27 (NVIDIA/nccl#2039).
    pub fn suits_kernel_events(self) -> bool {
        matches!(self.interface, 5 | 6)
            || self.release.is_some_and(|release| release >= HAS_CHEAP_KERNEL_EVENTS)
    }

    /// Whether broadcasts show only as calls, with no Coll event, given `NCCL_ALLGATHERV_ENABLE`.
    pub fn hides_broadcasts(self, fusion: Option<&OsStr>) -> bool {
        let can_fuse = self.release.map_or(self.interface >= 6, |it| it >= FUSES_BROADCASTS);
        can_fuse && fusion.is_none_or(|value| value != "0")
    }

    /// Whether a communicator reports no kernel's start or end once it has run a hidden broadcast, as
    /// on 2.32.3. Its collectives would then all look unfinished.
    pub fn loses_kernel_events(self, fusion: Option<&OsStr>) -> bool {
        self.interface >= 7 && self.hides_broadcasts(fusion)
    }
}
