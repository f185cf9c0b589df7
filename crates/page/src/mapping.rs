//! Views a file as a page. This is all of the crate's `unsafe`.

use std::fs::File;
use std::io;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

use memmap2::{MmapOptions, MmapRaw};

use crate::layout::{Header, MAX_SLOTS, Slot, file_len};

/// A mapping with room for every slot, of a file that grows one slot at a time.
pub struct Mapping {
    file: File,
    map: MmapRaw,
    /// Slots that the file is known to hold. Touching any other would raise SIGBUS.
    backed: AtomicUsize,
}

impl Mapping {
    /// Maps a file that is open for reading and writing, and gives it room for the header.
    pub fn writable(file: File) -> io::Result<Self> {
        allocate(&file, 0)?;
        let map = MmapOptions::new().len(file_len(MAX_SLOTS)).map_raw(&file)?;
        Ok(Self { file, map, backed: AtomicUsize::new(0) })
    }

    /// Maps a file for loads only. Returns `None` if it is too short to hold a header.
    pub fn read_only(file: File) -> io::Result<Option<Self>> {
        if file.metadata()?.len() < file_len(0) as u64 {
            return Ok(None);
        }
        let map = MmapOptions::new().len(file_len(MAX_SLOTS)).map_raw_read_only(&file)?;
        Ok(Some(Self { file, map, backed: AtomicUsize::new(0) }))
    }

    /// Makes the file hold `slots` slots.
    pub fn grow(&self, slots: usize) -> io::Result<()> {
        allocate(&self.file, slots)?;
        self.notice_growth()
    }

    /// Makes the slots that the file holds by now available.
    pub fn notice_growth(&self) -> io::Result<()> {
        let room = (self.file.metadata()?.len() as usize).saturating_sub(file_len(0));
        self.backed.store((room / size_of::<Slot>()).min(MAX_SLOTS), Ordering::Release);
        Ok(())
    }

    #[inline]
    pub fn header(&self) -> &Header {
        // SAFETY: the mapping is page-aligned, lives as long as `self`, and both constructors saw
        // to it that the file holds a header. A header is all atomics, so any bytes are valid and
        // other processes may change them.
        unsafe { &*self.map.as_ptr().cast() }
    }

    #[inline]
    pub fn slots(&self) -> &[Slot] {
        let backed = self.backed.load(Ordering::Acquire);
        // SAFETY: as in `header`; `backed` slots lie within both the file and the mapping.
        unsafe { std::slice::from_raw_parts(self.map.as_ptr().add(file_len(0)).cast(), backed) }
    }
}

impl Slot {
    /// Every word after `generation`, for clearing.
    pub fn body(&self) -> &[AtomicU64] {
        let words = size_of::<Self>() / size_of::<AtomicU64>();
        // SAFETY: a slot is `repr(C)` and made of nothing but `AtomicU64`, so it has no padding.
        unsafe { &std::slice::from_raw_parts((self as *const Self).cast(), words)[1..] }
    }
}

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
