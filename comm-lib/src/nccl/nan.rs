//! The NaN check on the GPU. Its kernel runs before the operation, on the same stream, and reports
//! into host memory that the watchdog reads. So the host never waits, and nothing traps.
//!
//! A kernel that has found one holds the stream until the other ranks have been told. Otherwise they
//! would receive the NaN, find it in their own next buffers, and be blamed too.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex};

use cudarc::driver::sys::{self, CUdevice_attribute, CUdeviceptr};
use cudarc::driver::{CudaFunction, CudaSlice, CudaStream, DevicePtr, DriverError, result};
use cudarc::nvrtc::Ptx;

use crate::nan::Pattern;
use crate::sync::lock;

const THREADS: u32 = 256;
/// Enough to fill a multiprocessor.
const BLOCKS_EACH: u32 = 8;

/// Freeing a module or pinned memory waits for the whole GPU, which may be stuck. So a check is
/// never freed: after a clean end it serves the next communicator.
static SPARE: Mutex<Vec<&NanCheck>> = Mutex::new(Vec::new());

pub struct NanCheck {
    kernel: CudaFunction,
    most_blocks: u32,
    state: CudaSlice<u64>,
    state_at: CUdeviceptr,
    report: &'static NanReport,
    report_at: CUdeviceptr,
}

#[derive(Default)]
#[repr(C)]
struct NanReport {
    found: AtomicU64,
    operation: AtomicU64,
    index: AtomicU64,
    released: AtomicU64,
}

impl NanCheck {
    pub fn get(stream: &Arc<CudaStream>) -> Result<&'static Self, DriverError> {
        let fits = |check: &mut &Self| check.state.context() == stream.context();
        let spare = lock(&SPARE).extract_if(.., fits).next();
        spare.map_or_else(|| Self::new(stream).map(|check| &*Box::leak(Box::new(check))), Ok)
    }

    /// All of its kernels have finished.
    pub fn give_back(&'static self) {
        if self.found().is_none() {
            self.report.released.store(0, Release);
            lock(&SPARE).push(self);
        }
    }

    fn new(stream: &Arc<CudaStream>) -> Result<Self, DriverError> {
        let context = stream.context();
        let module = context.load_module(Ptx::from_src(include_str!("nan.ptx")))?;
        let processors =
            context.attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
        let state = stream.clone_htod(&[u64::MAX, 0])?;
        let state_at = state.device_ptr(stream).0;
        let mut report_at = 0;
        // SAFETY: the memory is large and aligned enough, written before it is read, and never freed.
        let report = unsafe {
            let memory =
                result::malloc_host(size_of::<NanReport>(), sys::CU_MEMHOSTALLOC_DEVICEMAP)?;
            memory.cast::<NanReport>().write(NanReport::default());
            sys::cuMemHostGetDevicePointer_v2(&mut report_at, memory, 0).result()?;
            &*memory.cast()
        };
        Ok(Self {
            kernel: module.load_function("find_nan")?,
            most_blocks: processors as u32 * BLOCKS_EACH,
            state,
            state_at,
            report,
            report_at,
        })
    }

    /// Enqueues the check of what `operation` sends.
    ///
    /// # Safety
    ///
    /// `count` elements lie at `start`, and stay there until the stream has passed this point. The
    /// stream's context is current.
    pub unsafe fn launch(
        &self,
        stream: &CudaStream,
        operation: u64,
        pattern: Pattern,
        start: CUdeviceptr,
        count: usize,
    ) -> Result<(), DriverError> {
        let (width, bytes) = (pattern.width as u64, (count * pattern.width) as u64);
        let blocks = bytes.div_ceil(u64::from(THREADS) * 64).min(self.most_blocks.into()) as u32;
        let Pattern { magnitude, addend, .. } = pattern;
        let mut words =
            [start, bytes, width, magnitude, addend, self.state_at, self.report_at, operation];
        let mut parameters = words.each_mut().map(|word| std::ptr::from_mut(word).cast());
        let (kernel, stream) = (self.kernel.cu_function(), stream.cu_stream());
        // SAFETY: these are the kernel's parameters, and it reads only the buffer.
        unsafe {
            result::launch_kernel(
                kernel,
                (blocks, 1, 1),
                (THREADS, 1, 1),
                0,
                stream,
                &mut parameters,
            )
        }
    }

    /// The operation and the index of the first NaN, once there is one.
    pub fn found(&self) -> Option<(u64, u64)> {
        let report = self.report;
        let found = report.found.load(Acquire) != 0;
        found.then(|| (report.operation.load(Relaxed), report.index.load(Relaxed)))
    }

    pub fn release(&self) {
        self.report.released.store(1, Release);
    }
}
