//! What both backends must do alike. Expected values are worked out here, not by another collective.

use std::fmt::Debug;

use rankwarden_comm::{
    Backend, Call, Communicator, Element, Error, F8E4M3, F8E5M2, ReduceOp, bf16, f16,
};

use crate::support::{Job, count};

/// Made from small whole numbers, which every type holds exactly.
pub trait Number: Element + PartialEq + Debug {
    fn of(value: f32) -> Self;
}

macro_rules! numbers {
    ($($type:ty),*; $($narrow:ty),*) => {
        $(impl Number for $type { fn of(value: f32) -> Self { value as _ } })*
        $(impl Number for $narrow { fn of(value: f32) -> Self { Self::from_f32(value) } })*
    };
}
numbers!(i8, u8, i32, u32, i64, u64, f32, f64; f16, bf16, F8E4M3, F8E5M2);

/// 0, 1 or 2, without a period that could hide a misplaced block. Sums over four ranks stay below 9.
fn value(rank: u32, at: usize) -> f32 {
    (((at as u64 * 31 + u64::from(rank) + 7).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40) % 3) as f32
}

fn made<T: Number>(places: impl Iterator<Item = usize>, value: impl Fn(usize) -> f32) -> Vec<T> {
    places.map(|at| T::of(value(at))).collect()
}

pub fn check_all<B: Backend, T: Number>(
    comm: &mut Communicator<B>,
    length: usize,
) -> Result<(), Error> {
    let (rank, size) = (comm.rank(), comm.size());
    let (whole, root) = (length * size as usize, (size - 1).min(2));
    let own_block = || rank as usize * length..(rank as usize + 1) * length;
    let sum = |at| (0..size).map(|rank| value(rank, at)).sum::<f32>();
    let of_rank = |rank: u32, length| made::<T>(0..length, |at| value(rank, at));
    let gathered: Vec<T> = (0..size).flat_map(|rank| of_rank(rank, length)).collect();
    let blank = |length| vec![T::of(5.); length];
    let (small, large) =
        (comm.upload(&of_rank(rank, length))?, comm.upload(&of_rank(rank, whole))?);
    let expect = |comm: &mut Communicator<B>, name: &str, buffer: &B::Array<T>, wanted: &[T]| {
        let is_right = comm.download(buffer)? == wanted;
        assert!(is_right, "{name} of {length} {} on rank {rank}", std::any::type_name::<T>());
        Ok::<(), Error>(())
    };

    let mut buffer = comm.upload(&of_rank(rank, length))?;
    comm.all_reduce(&mut buffer, ReduceOp::Sum)?;
    expect(comm, "all-reduce", &buffer, &made(0..length, sum))?;

    let mut buffer = comm.upload(&of_rank(rank, length))?;
    comm.reduce(&mut buffer, ReduceOp::Sum, root)?;
    let wanted = if rank == root { made(0..length, sum) } else { of_rank(rank, length) };
    expect(comm, "reduce", &buffer, &wanted)?;

    let mut buffer = comm.upload(&of_rank(rank, length))?;
    comm.broadcast(&mut buffer, root)?;
    expect(comm, "broadcast", &buffer, &of_rank(root, length))?;

    let mut output = comm.upload(&blank(whole))?;
    comm.all_gather(&small, &mut output)?;
    expect(comm, "all-gather", &output, &gathered)?;

    let mut output = comm.upload(&blank(length))?;
    comm.reduce_scatter(&large, &mut output, ReduceOp::Sum)?;
    expect(comm, "reduce-scatter", &output, &made(own_block(), sum))?;

    let mut output = comm.upload(&blank(whole))?;
    comm.all_to_all(&large, &mut output)?;
    let blocks = (0..size).flat_map(|from| made(own_block(), |at| value(from, at)));
    expect(comm, "all-to-all", &output, &blocks.collect::<Vec<_>>())?;

    let mut output = comm.upload(&blank(if rank == root { whole } else { 1 }))?;
    comm.gather(&small, &mut output, root)?;
    expect(comm, "gather", &output, &if rank == root { gathered } else { blank(1) })?;

    let (mut output, nothing) = (comm.upload(&blank(length))?, comm.upload(&blank(0))?);
    comm.scatter(if rank == root { &large } else { &nothing }, &mut output, root)?;
    expect(comm, "scatter", &output, &made(own_block(), |at| value(root, at)))?;

    // Down the line, one rank after the other.
    let mut buffer = comm.upload(&of_rank(rank, length))?;
    if rank > 0 {
        comm.recv(&mut buffer, rank - 1)?;
    }
    if rank + 1 < size {
        comm.send(&buffer, rank + 1)?;
    }
    expect(comm, "send", &buffer, &of_rank(0, length))?;
    expect(comm, "the input", &large, &of_rank(rank, whole))?;
    comm.barrier()
}

pub fn every_collective_works_on_every_type<B: Backend>(job: &Job<B>) {
    let mut comm = job.connect(|config| config.nan_check = true);
    macro_rules! check {
        ($($type:ty),*) => { $(check_all::<B, $type>(&mut comm, 37).unwrap();)* };
    }
    check!(i8, u8, i32, u32, i64, u64, f32, f64, f16, bf16, F8E4M3, F8E5M2);
    assert!(job.dumps.all().is_empty());
}

pub fn every_collective_works_on_every_length<B: Backend>(job: &Job<B>) {
    let mut comm = job.connect(|config| config.nan_check = true);
    // The last is more than a piece for each rank.
    for length in [0, 1, 3, 1025, 270_001] {
        check_all::<B, f64>(&mut comm, length).unwrap();
    }
}

pub fn every_reduction_works<B: Backend>(job: &Job<B>) {
    fn check<B: Backend, T: Number>(comm: &mut Communicator<B>, op: ReduceOp, wanted: f32) {
        let (own, wanted) = (T::of([2., 1., 6., 3.][comm.rank() as usize]), T::of(wanted));
        let [mut all, mut one] = [(); 2].map(|()| comm.upload(&[own; 4]).unwrap());
        let (input, mut block) = (comm.upload(&[own; 4]).unwrap(), comm.upload(&[own]).unwrap());
        let scattered = Call::reduce_scatter(&input, &mut block, op);
        comm.group([Call::all_reduce(&mut all, op), Call::reduce(&mut one, op, 1), scattered])
            .unwrap();
        let results = [&all, &one, &block].map(|buffer| comm.download(buffer).unwrap()[0]);
        assert_eq!(
            results,
            [wanted, if comm.rank() == 1 { wanted } else { own }, wanted],
            "{op:?}"
        );
    }
    let comm = &mut job.connect(|_| ());
    use ReduceOp::{Average, Max, Min, Product, Sum};
    for (op, wanted) in [(Sum, 12.), (Product, 36.), (Min, 1.), (Max, 6.), (Average, 3.)] {
        check::<B, f32>(comm, op, wanted);
        check::<B, bf16>(comm, op, wanted);
        if op != Average {
            check::<B, i64>(comm, op, wanted);
        }
    }
    let mut large = comm.upload(&[f16::from_f32(20_000.)]).unwrap();
    comm.all_reduce(&mut large, Average).unwrap();
    assert_eq!(comm.download(&large).unwrap()[0].to_f32(), 20_000.);
    let mut wrapping = comm.upload(&[100u8]).unwrap();
    comm.all_reduce(&mut wrapping, Sum).unwrap();
    assert_eq!(comm.download(&wrapping).unwrap(), [144]);
}

pub fn a_group_sends_and_receives_at_once<B: Backend>(job: &Job<B>) {
    let (rank, mut comm) = (job.rank, job.connect(|_| ()));
    // An uneven all-to-all, too large for any socket's buffer, with a collective in its middle.
    let block = |from: u32, to: u32| vec![from * 10 + to; (1 + from + 2 * to) as usize * 200_000];
    let outgoing: Vec<_> = (0..4).map(|to| comm.upload(&block(rank, to)).unwrap()).collect();
    let blank = |from| comm.upload(&vec![0u32; block(from, rank).len()]).unwrap();
    let mut incoming: Vec<_> = (0..4).map(blank).collect();
    let mut ones = comm.upload(&[1u32]).unwrap();
    let sends = outgoing.iter().zip(0..).map(|(buffer, to)| Call::send(buffer, to));
    let receives = incoming.iter_mut().zip(0..).map(|(buffer, from)| Call::recv(buffer, from));
    comm.group(sends.chain([Call::all_reduce(&mut ones, ReduceOp::Sum)]).chain(receives)).unwrap();
    for (buffer, from) in incoming.iter().zip(0..) {
        assert!(comm.download(buffer).unwrap() == block(from, rank), "from rank {from}");
    }
    assert_eq!(comm.download(&ones).unwrap(), [4]);
}

pub fn started_calls_run_in_order_while_the_program_goes_on<B: Backend>(job: &Job<B>) {
    let mut comm = job.connect(|_| ());
    count(&mut comm).unwrap();
    let buffers = [1, 2, 3].map(|value| comm.upload(&[value; 3]).unwrap());
    if job.rank == 3 {
        job.meet();
    }
    let [first, dropped, last] = buffers.map(|buffer: B::Array<i32>| {
        comm.start(buffer, |buffer| vec![Call::all_reduce(buffer, ReduceOp::Sum)]).unwrap()
    });
    if job.rank != 3 {
        assert!(!first.is_done() && !last.is_done(), "rank 3 has not joined");
        job.meet();
    }
    drop(dropped);
    assert_eq!(count(&mut comm).unwrap(), 4);
    assert!(first.is_done() && last.is_done());
    let results = [last, first].map(|work| comm.download(&work.wait().unwrap()).unwrap());
    assert_eq!(results, [[12; 3], [4; 3]]);
}

pub fn splits_are_ordered_by_key_and_independent<B: Backend>(job: &Job<B>) {
    let (rank, mut world) = (job.rank, job.connect(|_| ()));
    let mut pair = world.split(Some(rank % 2), -(rank as i32)).unwrap().unwrap();
    assert_eq!((pair.rank(), pair.members()), (1 - rank / 2, &[rank % 2 + 2, rank % 2][..]));
    let three = world.split((rank != 1).then_some(7), 0).unwrap();
    assert_eq!(three.as_ref().map(Communicator::members), (rank != 1).then_some(&[0, 2, 3][..]));
    drop(world);
    check_all::<B, f32>(&mut pair, 5).unwrap();
    if let Some(mut three) = three {
        check_all::<B, f32>(&mut three, 5).unwrap();
    }
    let mut alone = pair.split(Some(rank), 0).unwrap().unwrap();
    assert_eq!(alone.members(), [rank]);
    check_all::<B, f32>(&mut alone, 5).unwrap();
}

pub fn bad_arguments_are_refused_and_nothing_is_lost<B: Backend>(job: &Job<B>) {
    let (rank, mut comm) = (job.rank, job.connect(|_| ()));
    let (input, mut output) = (comm.upload(&[1; 3]).unwrap(), comm.upload(&[0; 3]).unwrap());
    for (result, message) in [
        (comm.broadcast(&mut output, 4), "root 4 is not among 4 ranks"),
        (comm.send(&input, 9), "peer 9 is not among 4 ranks"),
        (comm.all_gather(&input, &mut output), "4 ranks with 3 each need 12"),
        (comm.gather(&input, &mut output, rank), "the output holds 3"),
        (comm.scatter(&input, &mut output, rank), "the input holds 3"),
        (comm.reduce_scatter(&input, &mut output, ReduceOp::Sum), "the input holds 3"),
        (comm.all_to_all(&input, &mut output), "the same multiple of 4"),
        (comm.all_reduce(&mut output, ReduceOp::Average), "no average of i32"),
        (comm.group([Call::barrier(), Call::send(&input, 4)]), "peer 4"),
        (comm.shrink(&[rank]).map(drop), "must be one of the 4 ranks"),
    ] {
        assert!(matches!(&result, Err(Error::Invalid(why)) if why.contains(message)), "{result:?}");
    }
    assert_eq!(count(&mut comm).unwrap(), 4);
}

pub fn the_recorder_keeps_the_latest_operations_with_their_times<B: Backend>(job: &Job<B>) {
    for timing in [false, true] {
        let mut comm = job.connect(|config| {
            (config.recorder_size, config.timing, config.blocking_wait) = (3, timing, true);
        });
        for length in 1..=5 {
            comm.broadcast(&mut comm.upload(&vec![f16::ONE; length]).unwrap(), 1).unwrap();
        }
        comm.dump().unwrap();
        let dump = job.dumps.last();
        assert_eq!(dump["pg_config"]["0"]["ranks"], "[0, 1, 2, 3]");
        assert_eq!(dump["pg_status"]["0"]["last_completed_collective"], "5");
        let entries = dump["entries"].as_array().unwrap();
        assert_eq!(entries.len(), 3);
        for (entry, number) in entries.iter().zip(3..) {
            assert_eq!(entry["collective_seq_id"], number);
            assert_eq!(entry["input_sizes"][0][0], number);
            assert_eq!(
                (&entry["state"], &entry["input_dtypes"][0]),
                (&"completed".into(), &"Half".into())
            );
            assert_eq!(entry["duration_ms"].as_f64().is_some_and(|time| time > 0.), timing);
        }
    }
}
