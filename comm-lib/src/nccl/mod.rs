//! The NCCL backend: cudarc for the driver, streams and events, and our own table of NCCL's
//! functions, because cudarc's can neither poll for errors nor do without a symbol.

mod buffers;
mod cuda;
mod engine;
mod enqueue;
mod events;
mod handle;
mod library;
mod nan;

use std::path::Path;
use std::sync::Arc;

use cudarc::driver::{CudaSlice, CudaStream, CudaView, CudaViewMut, DeviceSlice};
use rankwarden_protocol::Op;

use self::engine::NcclEngine;
use self::handle::Handle;
use self::library::Library;
use crate::backend::{Keep, Sealed};
use crate::setup::GroupSetup;
use crate::watch::Tracker;
use crate::{Backend, Call, Communicator, Config, Element, Error};

/// The backend for GPU memory.
///
/// ```no_run
/// use rankwarden_comm::{Communicator, Config, Nccl, ReduceOp};
///
/// let stream = Nccl::stream(0)?;
/// let mut comm = Communicator::connect_nccl(&Config::from_env()?, stream.clone())?;
/// let mut gradient = stream.alloc_zeros::<f32>(1 << 20)?;
/// comm.all_reduce(&mut gradient, ReduceOp::Average)?;
/// comm.synchronize()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub enum Nccl {}

impl Nccl {
    /// Opens GPU `ordinal` and makes a stream on it. Where cudarc would panic for want of a driver,
    /// this returns [`Error::Unsupported`].
    pub fn stream(ordinal: usize) -> Result<Arc<CudaStream>, Error> {
        cuda::open(ordinal)?.new_stream().map_err(cuda::failed("making a stream"))
    }

    /// Loads NCCL, from `library` as for [`Config::nccl_library`], and returns its version.
    pub fn version(library: Option<&Path>) -> Result<String, Error> {
        Ok(Library::get(library)?.version.to_string())
    }
}

impl Communicator<Nccl> {
    /// Waits for all ranks to arrive, and builds an NCCL communicator that works on `stream`.
    ///
    /// Buffers may belong to other streams of the same `CudaContext`; cudarc's events order the work. So a
    /// stream of its own lets communication overlap with computing.
    ///
    /// Calls can be captured into a CUDA graph. Its replays have no deadline and no flight record,
    /// and only the plugin sees them.
    pub fn connect_nccl(config: &Config, stream: Arc<CudaStream>) -> Result<Self, Error> {
        let library = Library::get(config.nccl_library.as_deref())?;
        Self::create(config, Some(library.version.to_string()), |setup| {
            build(library, stream, setup)
        })
    }

    /// The stream on which it works, as do those that are split off from it.
    pub fn stream(&self) -> &Arc<CudaStream> {
        &self.engine.stream
    }
}

fn build(
    library: &'static Library,
    stream: Arc<CudaStream>,
    setup: &mut GroupSetup,
) -> Result<NcclEngine, Error> {
    let handle = Handle::build(library, stream.context(), setup)?;
    NcclEngine::new(stream, handle, setup)
}

impl Backend for Nccl {
    type Array<T: Element> = CudaSlice<T>;

    fn upload<T: Element>(engine: &NcclEngine, values: &[T]) -> Result<CudaSlice<T>, Error> {
        engine.stream.clone_htod(values).map_err(cuda::failed("copying to the GPU"))
    }
}

impl Sealed for Nccl {
    type Bytes<'a> = CudaView<'a, u8>;
    type BytesMut<'a> = CudaViewMut<'a, u8>;
    type Engine = NcclEngine;

    fn split(parent: &NcclEngine, setup: &mut GroupSetup) -> Result<NcclEngine, Error> {
        build(parent.handle.library, parent.stream.clone(), setup)
    }

    fn shrink(
        parent: &NcclEngine,
        lost: &[u32],
        setup: &mut GroupSetup,
    ) -> Result<NcclEngine, Error> {
        let votes = setup.share(u8::from(!lost.is_empty() && parent.handle.can_shrink()))?;
        let shrunk = match votes.contains(&0) {
            true => None,
            false => Some(parent.handle.shrink(lost, parent.stream.context(), setup)?),
        };
        setup.parent.as_ref().inspect(|parent| parent.close(false));
        match shrunk {
            Some(handle) => NcclEngine::new(parent.stream.clone(), handle, setup),
            None => Self::split(parent, setup),
        }
    }

    #[inline]
    fn admit(engine: &NcclEngine, calls: &[Call<'_, Self>]) -> Result<bool, Error> {
        let context = engine.stream.context();
        context.bind_to_thread().map_err(cuda::failed("binding the context"))?;
        let is_captured = cuda::is_capturing(&engine.stream)?;
        for Call { op, input, output, .. } in calls {
            enqueue::admit(engine.handle.library, op)?;
            let streams =
                [input.as_ref().map(DeviceSlice::stream), output.as_ref().map(DeviceSlice::stream)];
            // Two `CudaContext`s of one GPU are equal, but do not order each other's work.
            if streams.into_iter().flatten().any(|stream| !Arc::ptr_eq(stream.context(), context)) {
                return Err(Error::Invalid(format!(
                    "{}: a buffer does not belong to the `CudaContext` of the communicator's \
                     stream",
                    op.kind
                )));
            } else if is_captured && op.kind == Op::Barrier {
                return Err(Error::Invalid("a barrier cannot be captured into a graph".into()));
            }
        }
        Ok(!is_captured)
    }

    #[inline]
    fn run(
        engine: &NcclEngine,
        tracker: &Arc<Tracker>,
        calls: &mut [Call<'_, Self>],
    ) -> Result<(), Error> {
        engine.launch(tracker, calls)
    }

    fn start(
        engine: &Arc<NcclEngine>,
        tracker: &Arc<Tracker>,
        mut calls: Vec<Call<'static, Self>>,
        _: Keep,
    ) -> Result<(), Error> {
        engine.launch(tracker, &mut calls)
    }

    fn download<T: Element>(engine: &NcclEngine, bytes: CudaView<'_, u8>) -> Result<Vec<T>, Error> {
        let mut values = vec![T::zeroed(); bytes.len() / size_of::<T>()];
        let into: &mut [u8] = bytemuck::cast_slice_mut(&mut values);
        let copied =
            engine.stream.memcpy_dtoh(&bytes, into).and_then(|()| engine.stream.synchronize());
        copied.map(|()| values).map_err(cuda::failed("copying from the GPU"))
    }
}
