//! Keeps a GPU's cores busy for a moment, times that, and checks every result against the host's.

use std::time::Instant;

use rankwarden_comm::cudarc::driver::sys::CUresult::*;
use rankwarden_comm::cudarc::driver::{CudaContext, DriverError, LaunchConfig, PushKernelArg};
use rankwarden_comm::cudarc::nvrtc::Ptx;
use serde::{Deserialize, Serialize};

use super::Error;

const GRID: LaunchConfig =
    LaunchConfig { grid_dim: (4096, 1, 1), block_dim: (256, 1, 1), shared_mem_bytes: 0 };
const THREADS: usize = (GRID.grid_dim.0 * GRID.block_dim.0) as usize;
const LANES: u32 = 32;
const STEPS: u32 = 1 << 16;
const LAUNCHES: u32 = 40;
/// With these the values neither settle nor overflow.
const FACTOR: f32 = -1.000_01;
const TERM: f32 = 0.1;

#[derive(Debug, Serialize, Deserialize)]
pub enum Computed {
    Checked {
        /// Floating-point operations a second, in the median launch.
        speed: f64,
        wrong: usize,
    },
    /// The GPU could not be used, for a reason that is no fault of its own.
    Unavailable(String),
}

/// The driver must be known to load.
pub fn run(gpu: usize) -> Result<Computed, Error> {
    match measure(gpu) {
        Err(Error::Cuda(DriverError(
            code @ (CUDA_ERROR_OUT_OF_MEMORY
            | CUDA_ERROR_DEVICE_UNAVAILABLE
            | CUDA_ERROR_JIT_COMPILER_NOT_FOUND
            | CUDA_ERROR_JIT_COMPILATION_DISABLED
            | CUDA_ERROR_INVALID_PTX
            | CUDA_ERROR_UNSUPPORTED_PTX_VERSION),
        ))) => Ok(Computed::Unavailable(format!("CUDA reports {code:?}"))),
        result => result,
    }
}

fn measure(gpu: usize) -> Result<Computed, Error> {
    let stream = CudaContext::new(gpu)?.new_stream()?;
    let module = stream.context().load_module(Ptx::from_src(include_str!("compute.ptx")))?;
    let (kernel, mut sums) = (module.load_function("chain")?, stream.alloc_zeros::<u32>(THREADS)?);
    let mut times = Vec::new();
    for _ in 0..LAUNCHES {
        let began = Instant::now();
        let mut launch = stream.launch_builder(&kernel);
        launch.arg(&mut sums).arg(&STEPS).arg(&FACTOR).arg(&TERM);
        // SAFETY: these are the kernel's parameters, and each thread touches one word of `sums`.
        unsafe { launch.launch(GRID) }?;
        stream.synchronize()?;
        times.push(began.elapsed());
    }
    times.sort_unstable();
    let sums = stream.clone_dtoh(&sums)?;
    stream.synchronize()?;
    let speed = 2. * THREADS as f64 * f64::from(STEPS) / times[times.len() / 2].as_secs_f64();
    Ok(Computed::Checked { speed, wrong: count_wrong(&sums) })
}

fn count_wrong(sums: &[u32]) -> usize {
    let right: Vec<_> = (0..LANES).map(|lane| hash(lane).wrapping_mul(LAUNCHES)).collect();
    sums.iter().zip(right.iter().cycle()).filter(|(sum, right)| sum != right).count()
}

/// What one thread of the kernel works out.
fn hash(lane: u32) -> u32 {
    let values = std::iter::successors(Some(lane as f32), |it| Some(it.mul_add(FACTOR, TERM)));
    let bits = values.skip(1).take(STEPS as usize).map(f32::to_bits);
    bits.fold(0, |hash, bits| hash.wrapping_mul(31).wrapping_add(bits))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_word_that_is_untouched_or_another_lanes_is_wrong() {
        let mut sums: Vec<_> = (0..64).map(|it| hash(it % LANES).wrapping_mul(LAUNCHES)).collect();
        assert_eq!((count_wrong(&sums), count_wrong(&[0; 64])), (0, 64));
        sums.rotate_left(1);
        assert_eq!(count_wrong(&sums), 64);
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn a_healthy_gpu_computes_what_the_host_does() {
        let computed = run(0).unwrap();
        assert!(matches!(computed, Computed::Checked { wrong: 0, .. }), "{computed:?}");
    }
}
