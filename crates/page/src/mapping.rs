//! Views a file as a page, for its writer. This is all of the crate's `unsafe`.
//!
//! If the file is truncated, the writer's next store past its end raises SIGBUS. Readers never map
//! a page, so that harms no other process.

use std::fs::File;
use std::io;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

use bytemuck::{Pod, Zeroable};
use memmap2::{MmapOptions, MmapRaw};

use crate::layout::{self, CommSlot, Header, MAX_SLOTS, file_len};

/// A mapping with room for every slot, of a file that grows one slot at a time.
pub struct Mapping {
    file: File,
    map: MmapRaw,
    /// Slots that the file was given room for. Touching any other would raise SIGBUS.
    backed: AtomicUsize,
}

impl Mapping {
    /// Maps a file that is open for reading and writing, and gives it room for the header.
    pub fn writable(file: File) -> io::Result<Self> {
        allocate(&file, 0)?;
        let map = MmapOptions::new().len(file_len(MAX_SLOTS)).map_raw(&file)?;
        Ok(Self { file, map, backed: AtomicUsize::new(0) })
    }

    /// Makes the file hold `slots` slots.
    pub fn grow(&self, slots: usize) -> io::Result<()> {
        allocate(&self.file, slots)?;
        self.backed.store(slots.min(MAX_SLOTS), Ordering::Release);
        Ok(())
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    #[inline]
    pub fn header(&self) -> &Header {
        // SAFETY: the mapping is page-aligned, lives as long as `self`, and the file was given
        // room for a header. A header is all atomics, so any bytes are valid and other processes
        // may change them.
        unsafe { &*self.map.as_ptr().cast() }
    }

    #[inline]
    pub fn slots(&self) -> &[CommSlot] {
        let backed = self.backed.load(Ordering::Acquire);
        // SAFETY: as in `header`; `backed` slots lie within both the file and the mapping.
        unsafe { std::slice::from_raw_parts(self.map.as_ptr().add(file_len(0)).cast(), backed) }
    }
}

impl CommSlot {
    /// Every word after `generation`, for clearing.
    pub fn body(&self) -> &[AtomicU64] {
        let words = size_of::<Self>() / size_of::<AtomicU64>();
        // SAFETY: a slot is `repr(C)` and made of nothing but `AtomicU64`, so it has no padding.
        unsafe { &std::slice::from_raw_parts((self as *const Self).cast(), words)[1..] }
    }
}

/// Lets a reader fill its copies of these records with any bytes.
macro_rules! plain_words {
    ($($record:ident),*) => {$(
        // SAFETY: the record is `repr(C)` and made of nothing but `u64`, so it has no padding and
        // any bytes are valid.
        unsafe impl Pod for layout::$record<u64> {}
        // SAFETY: likewise.
        unsafe impl Zeroable for layout::$record<u64> {}
    )*};
}

plain_words!(Header, SlotHead, LaneRecord, Peer, Entry, TransferRecord, TrafficRecord);

/// Reserves the memory now, so that a full file system is an error here and not a SIGBUS later.
fn allocate(file: &File, slots: usize) -> io::Result<()> {
    let len = file_len(slots) as u64;
    // Going past the limit would raise SIGXFSZ, which ends the process.
    if rustix::process::getrlimit(rustix::process::Resource::Fsize).current.is_some_and(|l| l < len)
    {
        return Err(io::ErrorKind::FileTooLarge.into());
    }
    match rustix::fs::fallocate(file, rustix::fs::FallocateFlags::empty(), 0, len) {
        Err(rustix::io::Errno::OPNOTSUPP) => {
            let have = file.metadata()?.len();
            let zeros = vec![0; len.saturating_sub(have) as usize];
            std::os::unix::fs::FileExt::write_all_at(file, &zeros, have)
        }
        result => Ok(result?),
    }
}
