//! Fills most of a GPU's free memory with patterns, and reads them back.
//!
//! All of it is written before any is read, so the caches cannot answer in its place, and two
//! addresses that reach the same cell spoil each other's word.

use std::sync::Arc;

use rankwarden_comm::Nccl;
use rankwarden_comm::cudarc::driver::sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY;
use rankwarden_comm::cudarc::driver::{
    CudaFunction, CudaSlice, CudaStream, DriverError, LaunchConfig, PushKernelArg,
};
use rankwarden_comm::cudarc::nvrtc::Ptx;
use serde::{Deserialize, Serialize};

use super::Error;
use super::inventory::Gpu;

const CHUNK_BYTES: usize = 256 << 20;
const GRID: LaunchConfig =
    LaunchConfig { grid_dim: (1024, 1, 1), block_dim: (256, 1, 1), shared_mem_bytes: 0 };
/// Odd, so that no two addresses get the same word.
const SCATTER: u64 = 0x9e37_79b9_7f4a_7c15;
const STRIPES: u64 = 0x5555_5555_5555_5555;
/// Factors and masks. Each pattern is followed by its complement, so every bit holds both values.
const PATTERNS: [(u64, u64); 6] =
    [(0, 0), (0, !0), (0, STRIPES), (0, !STRIPES), (SCATTER, 0), (SCATTER, !0)];

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Scan {
    pub total_bytes: u64,
    pub tested_bytes: u64,
    pub patterns: u64,
    /// Counted by the GPU, over all patterns.
    pub words_read: u64,
    pub wrong_words: u64,
    /// The bits that were wrong in any of them.
    pub wrong_bits: u64,
}

pub fn scan(gpu: &Gpu) -> Result<Scan, Error> {
    let mut memory = Memory::take(gpu)?;
    for pattern in PATTERNS {
        memory.sweep(pattern, Access::Write)?;
        memory.sweep(pattern, Access::Verify)?;
    }
    memory.finish(PATTERNS.len())
}

#[derive(Clone, Copy)]
enum Access {
    Verify = 0,
    Write = 1,
}

struct Memory {
    stream: Arc<CudaStream>,
    kernel: CudaFunction,
    chunks: Vec<CudaSlice<u64>>,
    tally: CudaSlice<u64>,
}

impl Memory {
    fn take(gpu: &Gpu) -> Result<Self, Error> {
        let stream = Nccl::stream(gpu.index)?;
        let module = stream.context().load_module(Ptx::from_src(include_str!("memory.ptx")))?;
        let (kernel, tally) = (module.load_function("sweep")?, stream.alloc_zeros(3)?);
        let (free, _) = stream.context().mem_get_info()?;
        let wanted = free / 100 * if gpu.integrated { 25 } else { 98 };
        let mut chunks = Vec::new();
        for _ in 0..(wanted / CHUNK_BYTES).max(1) {
            match stream.alloc_zeros(CHUNK_BYTES / size_of::<u64>()) {
                // Another process has taken some since.
                Err(DriverError(CUDA_ERROR_OUT_OF_MEMORY)) if !chunks.is_empty() => break,
                chunk => chunks.push(chunk?),
            }
        }
        Ok(Self { stream, kernel, chunks, tally })
    }

    fn sweep(&mut self, (factor, mask): (u64, u64), access: Access) -> Result<(), Error> {
        for chunk in &mut self.chunks {
            let (words, writes) = (chunk.len() as u64, access as u64);
            let mut launch = self.stream.launch_builder(&self.kernel);
            launch.arg(chunk).arg(&words).arg(&factor).arg(&mask).arg(&writes).arg(&mut self.tally);
            // SAFETY: these are the kernel's parameters, and it touches only the chunk and the tally.
            unsafe { launch.launch(GRID) }?;
        }
        Ok(())
    }

    fn finish(self, patterns: usize) -> Result<Scan, Error> {
        let tally = self.stream.clone_dtoh(&self.tally)?;
        self.stream.synchronize()?;
        Ok(Scan {
            total_bytes: self.stream.context().total_mem()? as u64,
            tested_bytes: (self.chunks.len() * CHUNK_BYTES) as u64,
            patterns: patterns as u64,
            words_read: tally[0],
            wrong_words: tally[1],
            wrong_bits: tally[2],
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::check::judge;
    use crate::check::report::Status;

    #[test]
    #[ignore = "needs a GPU"]
    fn one_flipped_bit_is_found_under_each_pattern() {
        let mut memory = Memory::take(&Gpu::default()).unwrap();
        let stream = memory.stream.clone();
        let (chunks, words) = (memory.chunks.len(), memory.chunks[0].len());
        let places = [(0, 0), (chunks / 2, words / 3), (chunks - 1, words - 1)];
        for (round, pattern) in PATTERNS.into_iter().enumerate() {
            memory.sweep(pattern, Access::Write).unwrap();
            let (chunk, at) = places[round % places.len()];
            let mut word = memory.chunks[chunk].slice_mut(at..=at);
            let flipped = stream.clone_dtoh(&word).unwrap()[0] ^ (1 << (12 * round));
            stream.memcpy_htod(&[flipped], &mut word).unwrap();
            memory.sweep(pattern, Access::Verify).unwrap();
        }
        let scan = memory.finish(PATTERNS.len()).unwrap();
        assert_eq!((scan.wrong_words, scan.wrong_bits), (6, 0x1001_0010_0100_1001));
        assert_eq!(judge::memory(&scan).0, Status::Failed);
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn the_words_of_another_address_are_found() {
        let mut memory = Memory::take(&Gpu::default()).unwrap();
        memory.sweep((SCATTER, 0), Access::Write).unwrap();
        let [first, .., last] = &mut memory.chunks[..] else { panic!("too little free memory") };
        memory.stream.memcpy_dtod(first, last).unwrap();
        memory.sweep((SCATTER, 0), Access::Verify).unwrap();
        assert_eq!(memory.finish(1).unwrap().wrong_words, CHUNK_BYTES as u64 / 8);
    }
}
