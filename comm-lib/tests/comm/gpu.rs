//! What only real NCCL on a real GPU can show. `tests/gpu/comm.py` runs these.
#![allow(unsafe_code)]

use std::time::Duration;

use rankwarden_comm::cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use rankwarden_comm::{Communicator, Config, Error, F8E4M3, F8E5M2, Nccl, ReduceOp, bf16, f16};

use crate::conformance::Number;
use crate::support::{Job, configs};

/// All ranks share GPU 0.
pub fn job() -> Job<Nccl> {
    let stream = Nccl::stream(0).unwrap();
    let connect = move |config: &Config| Communicator::connect_nccl(config, stream.clone());
    Job::new(Config::from_env().unwrap(), Duration::from_secs(4), Box::new(connect))
}

#[test]
#[ignore = "needs a GPU and a launcher"]
fn the_kernel_finds_the_first_nan_at_any_alignment_and_none_outside_the_buffer() {
    fn check<T: Number>(nan: T) {
        let (stream, mut config) = (Nccl::stream(0).unwrap(), configs(1).remove(0));
        config.nan_check = true;
        let connect = || Communicator::connect_nccl(&config, stream.clone()).unwrap();
        // The buffer is a view between NaNs.
        let run = |comm: &mut Communicator<Nccl>, offset, length, nans: &[usize]| {
            let mut values = vec![nan; offset + length + 16];
            values[offset..][..length].fill(T::of(-1.));
            nans.iter().for_each(|at| values[offset + at] = nan);
            let mut whole = stream.clone_htod(&values).unwrap();
            comm.all_reduce(&mut whole.slice_mut(offset..offset + length), ReduceOp::Sum)?;
            comm.synchronize()
        };
        let mut comm = connect();
        for (offset, length) in (0..17).flat_map(|offset| [1, 2, 15, 33, 5000].map(|n| (offset, n)))
        {
            run(&mut comm, offset, length, &[]).unwrap();
        }
        const LONG: usize = 40_000_003;
        for (offset, length, first) in [
            (1, 1, 0),
            (3, 99, 0),
            (0, 99, 98),
            (1, 99, 41),
            (5, LONG, 7_654_321),
            (0, LONG, LONG - 2),
        ] {
            let found =
                run(&mut connect(), offset, length, &[first, length - 1, first.midpoint(length)]);
            assert!(
                matches!(found, Err(Error::Nan { index, .. }) if index == first as u64),
                "{found:?}"
            );
        }
    }
    // Each rank takes its part of the types.
    match Config::from_env().unwrap().rank {
        0 => check(f32::NAN),
        1 => check(f64::NAN),
        2 => (check(f16::NAN), check(bf16::NAN)).1,
        _ => (check(F8E4M3::NAN), check(F8E5M2::NAN)).1,
    }
}

#[test]
#[ignore = "needs a GPU and a launcher"]
fn a_buffer_of_another_stream_is_ordered_by_its_events() {
    let mut comm = job().connect(|_| ());
    let computing = comm.stream().context().new_stream().unwrap();
    let mut buffer = computing.alloc_zeros::<f32>(1 << 22).unwrap();
    for round in 1..5 {
        computing.memcpy_htod(&vec![round as f32; 1 << 22], &mut buffer).unwrap();
        comm.all_reduce(&mut buffer, ReduceOp::Sum).unwrap();
        assert!(computing.clone_dtoh(&buffer).unwrap().iter().all(|sum| *sum == 4. * round as f32));
    }
}

#[test]
#[ignore = "needs a GPU and a launcher"]
fn calls_can_be_captured_into_a_graph_while_the_watchdog_polls() {
    let job = job();
    let mut comm = job.connect(|config| config.nan_check = true);
    let stream = comm.stream().clone();
    // SAFETY: all buffers are used on one stream. cudarc's events cannot be captured.
    unsafe { stream.context().disable_event_tracking() };
    let mut buffer = comm.upload(&[1f32; 8]).unwrap();
    comm.all_reduce(&mut buffer, ReduceOp::Sum).unwrap();
    stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
    comm.all_reduce(&mut buffer, ReduceOp::Sum).unwrap();
    assert!(matches!(comm.barrier(), Err(Error::Invalid(_))));
    // This polls the events of the first all-reduce, as the watchdog does.
    comm.synchronize().unwrap();
    let flags = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
    let graph = stream.end_capture(flags).unwrap().unwrap();
    (0..2).for_each(|_| graph.launch().unwrap());
    assert_eq!(comm.download(&buffer).unwrap(), [64.; 8]);
    // NCCL's abort waits for the graph, which its owner can only drop once the abort has returned.
    job.meet();
    comm.abort();
    drop(graph);
}
