//! What TCP and NCCL each supply: their buffers, and an engine that runs calls on them.

use std::sync::Arc;

use crate::setup::GroupSetup;
use crate::watch::{Tracker, Watched};
use crate::{Call, Element, Error};

/// The way that data travels: [`Tcp`](crate::Tcp) or `Nccl`. Code that is generic over it runs on both.
pub trait Backend: Sealed {
    /// An owned buffer: a `Vec` on TCP, a `CudaSlice` on NCCL.
    type Array<T: Element>: BufferMut<Self, Element = T> + Send + 'static;

    #[doc(hidden)]
    fn upload<T: Element>(engine: &Self::Engine, values: &[T]) -> Result<Self::Array<T>, Error>;
}

/// Memory that backend `B` can send: slices, arrays and `Vec`s on TCP; `CudaSlice`s and their views
/// on NCCL.
pub trait Buffer<B: Backend>: Readable<B> {
    /// What it holds.
    type Element: Element;
}

/// Memory that backend `B` can also receive into.
pub trait BufferMut<B: Backend>: Buffer<B> + Writable<B> {}

pub trait Readable<B: Sealed> {
    /// The bytes, and how many elements they are.
    fn as_input(&self) -> (B::Bytes<'_>, usize);
}

pub trait Writable<B: Sealed> {
    fn as_output(&mut self) -> (B::BytesMut<'_>, usize);
}

/// Keeps the buffers of started calls alive.
pub type Keep = Arc<dyn Send + Sync>;

pub trait Sealed: Sized + 'static {
    type Bytes<'a>;
    type BytesMut<'a>;
    type Engine: Watched;

    /// Makes the engine of a group that is split off from `parent`'s.
    fn split(parent: &Self::Engine, setup: &mut GroupSetup) -> Result<Self::Engine, Error>;

    /// Makes the engine of what is left of `parent`'s group without the ranks `lost`.
    fn shrink(
        parent: &Self::Engine,
        lost: &[u32],
        setup: &mut GroupSetup,
    ) -> Result<Self::Engine, Error>;

    /// Refuses calls that the engine cannot run. Returns whether their ends can be watched.
    fn admit(engine: &Self::Engine, calls: &[Call<'_, Self>]) -> Result<bool, Error>
    where
        Self: Backend;

    /// Runs calls far enough that their buffers can be given back.
    fn run(
        engine: &Self::Engine,
        tracker: &Arc<Tracker>,
        calls: &mut [Call<'_, Self>],
    ) -> Result<(), Error>
    where
        Self: Backend;

    /// Begins calls without waiting. `keep` is dropped before they count as finished.
    fn start(
        engine: &Arc<Self::Engine>,
        tracker: &Arc<Tracker>,
        calls: Vec<Call<'static, Self>>,
        keep: Keep,
    ) -> Result<(), Error>
    where
        Self: Backend;

    fn download<T: Element>(engine: &Self::Engine, bytes: Self::Bytes<'_>)
    -> Result<Vec<T>, Error>;
}
