//! comm-lib's side of `benchmarks/comm.py`, which runs PyTorch's side beside it.
//!
//! Each line of output is a name and a median in microseconds.

use std::error::Error;
use std::time::Instant;

use rankwarden_comm::{Communicator, Config, ReduceOp};

type Outcome<T = ()> = Result<T, Box<dyn Error>>;

fn main() -> Outcome {
    match std::env::args().nth(1).as_deref() {
        Some("tcp") => tcp(),
        #[cfg(feature = "nccl")]
        Some("nan") => gpu::nan_check(),
        #[cfg(feature = "nccl")]
        Some("host") => gpu::host_time(),
        _ => Err("run this through benchmarks/comm.py".into()),
    }
}

fn tcp() -> Outcome {
    let mut comm = Communicator::connect(&Config::from_env()?)?;
    for (name, bytes, rounds) in [("4KiB", 4 << 10, 2000), ("64MiB", 64 << 20, 15)] {
        let mut buffer = vec![0f32; bytes / 4];
        let times =
            (0..rounds).map(|_| micros(|| Ok(comm.all_reduce(&mut buffer, ReduceOp::Sum)?)));
        let time = median(times.collect::<Outcome<_>>()?);
        if comm.rank() == 0 {
            println!("{name} {time}");
        }
    }
    Ok(())
}

fn micros(body: impl FnOnce() -> Outcome) -> Outcome<f64> {
    let began = Instant::now();
    body()?;
    Ok(began.elapsed().as_secs_f64() * 1e6)
}

fn median(mut times: Vec<f64>) -> f64 {
    times.sort_by(f64::total_cmp);
    times[times.len() / 2]
}

#[cfg(feature = "nccl")]
#[allow(unsafe_code)]
mod gpu {
    use std::ffi::{c_int, c_void};

    use rankwarden_comm::cudarc::driver::DevicePtrMut;
    use rankwarden_comm::{Element, F8E4M3, Nccl, bf16, f16};

    use super::*;

    /// One rank's all-reduce in place moves no data, so what the check adds to it is the check.
    pub fn nan_check() -> Outcome {
        fn measure<T: Element>(name: &str, bytes: usize, calls: u32) -> Outcome {
            let (stream, mut config) = (Nccl::stream(0)?, Config::from_env()?);
            let mut buffer = stream.alloc_zeros::<T>(bytes / size_of::<T>())?;
            let mut time = |nan_check| {
                config.nan_check = nan_check;
                let mut comm = Communicator::connect_nccl(&config, stream.clone())?;
                let mut batch = || {
                    (0..calls).try_for_each(|_| comm.all_reduce(&mut buffer, ReduceOp::Sum))?;
                    Ok(stream.synchronize()?)
                };
                let times = (0..21).map(|_| micros(&mut batch)).collect::<Outcome<_>>()?;
                Outcome::Ok(median(times) / f64::from(calls))
            };
            println!("{name} {}", time(true)? - time(false)?);
            Ok(())
        }
        measure::<f32>("f32-4KiB", 4 << 10, 500)?;
        measure::<f32>("f32-1GiB", 1 << 30, 20)?;
        measure::<f64>("f64-1GiB", 1 << 30, 20)?;
        measure::<f16>("f16-1GiB", 1 << 30, 20)?;
        measure::<bf16>("bf16-1GiB", 1 << 30, 20)?;
        measure::<F8E4M3>("f8-1GiB", 1 << 30, 20)
    }

    #[repr(C)]
    struct UniqueId([u8; 128]);
    type AllReduce =
        unsafe extern "C" fn(u64, u64, usize, c_int, c_int, usize, *mut c_void) -> c_int;

    /// The calling thread's time for one all-reduce: ours, a bare one as cudarc's `Comm` makes it, and
    /// a bare one with an event behind it, in turns. Batches are short enough that no queue fills.
    pub fn host_time() -> Outcome {
        const CALLS: u32 = 16;
        let (stream, config) = (Nccl::stream(0)?, Config::from_env()?);
        let mut comm = Communicator::connect_nccl(&config, stream.clone())?;
        let mut buffer = stream.alloc_zeros::<f32>(1024)?;
        // SAFETY: the functions have these types in nccl.h.
        let (bare, all_reduce, _library) = unsafe {
            let library = libloading::Library::new("libnccl.so.2")?;
            let (mut id, mut bare) = (UniqueId([0; 128]), 0usize);
            library.get::<unsafe extern "C" fn(*mut UniqueId) -> c_int>("ncclGetUniqueId")?(
                &mut id,
            );
            let mut shared = comm.upload(&id.0)?;
            comm.broadcast(&mut shared, 0)?;
            id.0.copy_from_slice(&comm.download(&shared)?);
            let init = library
                .get::<unsafe extern "C" fn(*mut usize, u32, UniqueId, u32) -> c_int>(
                    "ncclCommInitRank",
                )?;
            assert_eq!(init(&mut bare, comm.size(), id, comm.rank()), 0);
            (bare, *library.get::<AllReduce>("ncclAllReduce")?, library)
        };
        // The recorder's ring is full in a job that has run for a while.
        let mut nothing = stream.alloc_zeros::<f32>(0)?;
        (0..config.recorder_size).try_for_each(|_| comm.all_reduce(&mut nothing, ReduceOp::Sum))?;
        let event = stream.context().new_event(None)?;
        let mut times = [("watched", Vec::new()), ("bare", Vec::new()), ("bare+event", Vec::new())];
        for _ in 0..if comm.size() == 1 { 2000 } else { 60 } {
            for (side, times) in &mut times {
                let mut call = || {
                    if *side == "watched" {
                        return Ok(comm.all_reduce(&mut buffer, ReduceOp::Sum)?);
                    }
                    let (at, _in_use) = buffer.device_ptr_mut(&stream);
                    // SAFETY: the buffer holds that many f32, and both it and the communicator live.
                    let code =
                        unsafe { all_reduce(at, at, 1024, 7, 0, bare, stream.cu_stream().cast()) };
                    assert_eq!(code, 0);
                    Ok(if *side == "bare" { Ok(()) } else { event.record(&stream) }?)
                };
                times.push(micros(|| (0..CALLS).try_for_each(|_| call()))? / f64::from(CALLS));
                stream.synchronize()?;
            }
        }
        for (side, times) in times.into_iter().filter(|_| comm.rank() == 0) {
            println!("{side} {}", median(times));
        }
        Ok(comm.barrier()?)
    }
}
