//! Times copies within a GPU's memory, and from the host to it.

use rankwarden_comm::Nccl;
use rankwarden_comm::cudarc::driver::sys::CUevent_flags::CU_EVENT_DEFAULT;
use rankwarden_comm::cudarc::driver::{CudaStream, DriverError};
use serde::{Deserialize, Serialize};

use super::Error;
use super::report::Test;

/// Several times the largest cache.
const MEMORY_BYTES: usize = 512 << 20;
/// Pinned, so it counts against a container's memory limit.
const HOST_BYTES: usize = 64 << 20;
const COPIES: usize = 50;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Path {
    Memory,
    Host,
}

impl Path {
    pub fn test(self) -> Test {
        match self {
            Self::Memory => Test::MemoryBandwidth,
            Self::Host => Test::HostBandwidth,
        }
    }
}

/// In GB/s. Within the GPU, bytes count once as read and once as written.
pub fn measure(gpu: usize, path: Path) -> Result<f64, Error> {
    let stream = Nccl::stream(gpu)?;
    match path {
        Path::Memory => {
            let from = stream.alloc_zeros::<u8>(MEMORY_BYTES)?;
            let mut to = stream.alloc_zeros::<u8>(MEMORY_BYTES)?;
            fastest(&stream, 2 * MEMORY_BYTES, || stream.memcpy_dtod(&from, &mut to))
        }
        Path::Host => {
            // SAFETY: only the GPU reads it, and any bytes will do.
            let from = unsafe { stream.context().alloc_pinned::<u8>(HOST_BYTES) }?;
            let mut to = stream.alloc_zeros::<u8>(HOST_BYTES)?;
            fastest(&stream, HOST_BYTES, || stream.memcpy_htod(&from, &mut to))
        }
    }
}

/// The best of many, since idle clocks and other processes slow some copies of a healthy GPU down.
fn fastest(
    stream: &CudaStream,
    bytes: usize,
    mut copy: impl FnMut() -> Result<(), DriverError>,
) -> Result<f64, Error> {
    let mut marks = vec![stream.record_event(Some(CU_EVENT_DEFAULT))?];
    for _ in 0..COPIES {
        copy()?;
        marks.push(stream.record_event(Some(CU_EVENT_DEFAULT))?);
    }
    stream.synchronize()?;
    let mut least = f32::INFINITY;
    for pair in marks.windows(2) {
        least = least.min(pair[0].elapsed_ms(&pair[1])?);
    }
    Ok(bytes as f64 / f64::from(least) / 1e6)
}
