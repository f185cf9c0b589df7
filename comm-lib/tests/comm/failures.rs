//! How both backends fail, and go on afterwards.

use std::panic::{AssertUnwindSafe, catch_unwind};

use rankwarden_comm::{
    Backend, Call, Communicator, Error, F8E4M3, F8E5M2, OnFailure, ReduceOp, bf16, f16,
};

use crate::conformance::{Number, check_all};
use crate::support::{Job, count, wait_for};

/// All ranks but `absent` join an all-reduce, the impatient rank 0 last. Returns their error.
fn without<B: Backend>(job: &Job<B>, comm: &mut Communicator<B>, absent: u32) -> Option<Error> {
    let ones = comm.upload(&[1u32]).unwrap();
    if job.rank == 0 {
        job.meet();
    }
    let call = |ones| comm.start(ones, |ones| vec![Call::all_reduce(ones, ReduceOp::Sum)]);
    let work = Some(ones).filter(|_| job.rank != absent).map(call);
    if job.rank != 0 {
        job.meet();
    }
    let error = work.map(|work| work.unwrap().wait().err().expect("it fails"));
    job.meet();
    error
}

pub fn a_timeout_says_who_joined_and_all_ranks_dump<B: Backend>(job: &Job<B>) {
    let mut comm = job.impatient(|_| ());
    let error = without(job, &mut comm, 2);
    assert_eq!(job.dumps.all().len(), 1, "every rank has dumped before any has its error");
    let error = error.unwrap_or_else(|| count(&mut comm).unwrap_err());
    let report = "all-reduce #2 of group world did not finish within";
    assert!(error.to_string().contains(report), "{error}");
    assert!(error.to_string().ends_with("ranks 0-1,3 joined; rank 2 did not join"), "{error}");
    match (job.rank, &error) {
        (0, Error::Timeout { desync: Some(desync), .. }) => assert_eq!(desync.not_joined, [2]),
        (1.., Error::PeerFailed { peer: 0, .. }) => {}
        _ => panic!("{error:?}"),
    }
    assert_eq!(comm.barrier().unwrap_err().to_string(), error.to_string());

    let dump = job.dumps.last();
    let entries = dump["entries"].as_array().unwrap();
    let retired: Vec<_> = entries.iter().map(|entry| entry["retired"] == true).collect();
    assert_eq!(retired, if job.rank == 2 { vec![true] } else { vec![true, false] });
    assert!(dump["rankwarden"]["reason"].as_str().unwrap().contains(report));
    check_all::<B, f32>(&mut job.connect(|_| ()), 9).unwrap();
}

/// NCCL connects in the first collective, and that call blocks.
pub fn a_rank_that_misses_the_first_collective_hangs_nobody<B: Backend>(job: &Job<B>) {
    for (nonblocking, mode) in
        [(false, OnFailure::Abort), (false, OnFailure::Return), (true, OnFailure::Return)]
    {
        let mut comm = job.connect(|config| {
            (config.timeout, config.nonblocking, config.on_failure) =
                (Some(job.short), nonblocking, mode);
        });
        if job.rank != 1 {
            let error = count(&mut comm).unwrap_err().to_string();
            assert!(error.contains("rank 1 did not join"), "{error}");
        }
        job.meet();
    }
    assert_eq!(count(&mut job.connect(|config| config.nonblocking = true)).unwrap(), 4);
}

pub fn a_receive_that_times_out_names_its_peer<B: Backend>(job: &Job<B>) {
    let mut comm = job.impatient(|_| ());
    let (mut first, mut second) = (comm.upload(&[0u8]).unwrap(), comm.upload(&[0u8]).unwrap());
    // The first round connects. In the second, rank 3 sends nothing.
    for round in [1, 2] {
        if job.rank == 0 {
            let received = comm.group([Call::recv(&mut first, 2), Call::recv(&mut second, 3)]);
            let error = received.and_then(|()| comm.synchronize()).err().map(|e| e.to_string());
            assert_eq!(error.is_some(), round == 2);
            let said =
                error.inspect(|error| assert!(error.starts_with("receive #2 from rank 2 of")));
            assert!(said.is_none_or(|error| error.ends_with("0,2 joined; rank 3 did not join")));
        } else if job.rank == 2 || (job.rank, round) == (3, 1) {
            comm.send(&first, 0).unwrap();
        }
        job.meet();
    }
}

pub fn a_failure_ends_only_its_own_group<B: Backend>(job: &Job<B>) {
    let mut world = job.impatient(|_| ());
    let mut pair = world.split(Some(job.rank / 2), 0).unwrap().unwrap();
    assert_eq!(count(&mut pair).unwrap(), 2);
    if job.rank == 0 {
        let error = count(&mut pair).unwrap_err().to_string();
        assert!(
            error.contains("of group world/1.0") && error.ends_with("rank 1 did not join"),
            "{error}"
        );
    }
    job.meet();
    assert_eq!(job.dumps.all().len(), 1);
    assert_eq!(count(&mut pair).ok(), (job.rank > 1).then_some(2));
    job.meet();
    assert_eq!(count(&mut world).unwrap(), 4);
}

pub fn the_survivors_shrink_after_an_abort<B: Backend>(job: &Job<B>) {
    shrink(job, OnFailure::Abort);
}

pub fn the_survivors_shrink_without_an_abort<B: Backend>(job: &Job<B>) {
    shrink(job, OnFailure::Return);
}

fn shrink<B: Backend>(job: &Job<B>, mode: OnFailure) {
    let mut comm = job.impatient(|config| config.on_failure = mode);
    if without(job, &mut comm, 1).is_some() {
        let mut rest = comm.shrink(&[1]).unwrap();
        assert_eq!(rest.members(), [0, 2, 3]);
        check_all::<B, f32>(&mut rest, 9).unwrap();
        // A healthy one can do without its first rank too.
        if job.rank > 0 {
            assert_eq!(count(&mut rest.shrink(&[0]).unwrap()).unwrap(), 2);
            assert!(matches!(count(&mut rest), Err(Error::Aborted)));
        }
    }
    job.meet();
}

pub fn an_abort_frees_the_other_ranks<B: Backend>(job: &Job<B>) {
    let mut comm = job.connect(|config| config.timeout = None);
    count(&mut comm).unwrap();
    job.meet();
    if job.rank == 3 {
        comm.abort();
    }
    match (job.rank, count(&mut comm)) {
        (3, Err(Error::Aborted)) | (..3, Err(Error::PeerFailed { peer: 3, .. })) => {}
        other => panic!("{other:?}"),
    }
}

pub fn a_panic_frees_the_other_ranks<B: Backend>(job: &Job<B>) {
    let mut comm = job.connect(|config| config.timeout = None);
    count(&mut comm).unwrap();
    job.meet();
    if job.rank == 0 {
        let bug = AssertUnwindSafe(move || {
            let owned = comm;
            panic!("a planted bug in {owned:?}")
        });
        assert!(catch_unwind::<_, ()>(bug).is_err());
    } else {
        assert!(matches!(count(&mut comm), Err(Error::PeerFailed { peer: 0, .. })));
    }
}

pub fn a_nan_is_named_and_reaches_nobody<B: Backend>(job: &Job<B>) {
    fn check<B: Backend, T: Number>(job: &Job<B>, nan: T) {
        let mut comm = job.connect(|config| config.nan_check = true);
        let mut values = vec![T::of(0.); 70_001];
        let mut clean = comm.upload(&values).unwrap();
        comm.all_reduce(&mut clean, ReduceOp::Sum).and_then(|()| comm.synchronize()).unwrap();
        job.meet();
        if job.rank == 2 {
            (values[4099], values[70_000]) = (nan, nan);
        }
        let mut buffer = comm.upload(&values).unwrap();
        // A rank that had received the NaN would find it in the second, and blame itself.
        let twice = (0..2).try_for_each(|_| comm.all_reduce(&mut buffer, ReduceOp::Sum));
        let error = twice.and_then(|()| comm.synchronize()).unwrap_err();
        let said = "rank 2 has NaN at index 4099 of the buffer that it sends in all-reduce #2 of";
        assert!(error.to_string().contains(said), "{error}");
        assert_eq!(matches!(error, Error::Nan { rank: 2, index: 4099, .. }), job.rank == 2);
        job.meet();
    }
    check(job, f32::NAN);
    check(job, -f64::NAN);
    check(job, f16::NAN);
    check(job, bf16::NAN);
    check(job, F8E4M3::NAN);
    check(job, F8E5M2::NAN);
    wait_for(|| job.dumps.all().len() == 6);
}

pub fn only_what_is_sent_is_checked_for_nan<B: Backend>(job: &Job<B>) {
    let (rank, mut comm) = (job.rank, job.connect(|config| config.nan_check = true));
    let filled = |comm: &Communicator<B>, is_clean, length| {
        comm.upload(&vec![if is_clean { f32::INFINITY } else { f32::NAN }; length]).unwrap()
    };
    let [mut broadcast, scattered] = [1, 4].map(|length| filled(&comm, rank == 0, length));
    let [mut block, mut received, mut all] = [1, 1, 4].map(|length| filled(&comm, false, length));
    let clean = filled(&comm, true, 1);
    comm.broadcast(&mut broadcast, 0).unwrap();
    comm.scatter(&scattered, &mut block, 0).unwrap();
    comm.all_gather(&clean, &mut all).unwrap();
    comm.group([Call::send(&clean, rank ^ 1), Call::recv(&mut received, rank ^ 1)]).unwrap();
    comm.all_reduce(&mut comm.upload(&[u32::MAX]).unwrap(), ReduceOp::Max).unwrap();
    comm.synchronize().unwrap();
    job.meet();

    let scattered = filled(&comm, false, 4);
    let error = comm.scatter(&scattered, &mut block, 3).and_then(|()| comm.synchronize());
    assert!(error.unwrap_err().to_string().contains("rank 3 has NaN at index 0"));
}
