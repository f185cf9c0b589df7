//! What we give NCCL as contexts and event handles.
//!
//! They are numbers, never pointers: NCCL can hand back one that another process made (with PXN) or
//! one whose communicator is gone.

use rankwarden_page::Token;

/// A `void *` that holds a [`HandleKind`] above a number. Ours are never null, because NCCL drops the
/// children of an event with a null handle.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct Handle(pub u64);

const _: () = assert!(size_of::<Handle>() == size_of::<usize>());

#[derive(Clone, Copy)]
pub enum HandleKind {
    /// The chained plugin's own pointer, as it is.
    Foreign,
    Ignored,
    /// A call that a CUDA graph captures.
    CapturedCall,
    /// These six hold a token of the page.
    Comm,
    Operation,
    /// An operation that is left out of the counts.
    Uncounted,
    Kernel,
    Transfer,
    Step,
    /// These two hold a key to one handle of ours and one of the chained plugin's.
    PairedContext,
    PairedEvent,
}

impl Handle {
    pub const NULL: Self = Self(0);
    pub const IGNORED: Self = Self::new(HandleKind::Ignored, 0);

    #[inline]
    pub const fn new(kind: HandleKind, number: u64) -> Self {
        Self((kind as u64) << Token::BITS | number)
    }

    #[inline]
    pub fn number(self, kind: HandleKind) -> Option<u64> {
        (self.0 >> Token::BITS == kind as u64).then_some(self.0 % (1 << Token::BITS))
    }
}
