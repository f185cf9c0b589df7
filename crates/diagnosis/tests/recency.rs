//! Hardware events of a running job, by their age. Times are in seconds.

use std::time::Duration;

use rankwarden_diagnosis::diagnose;
use rankwarden_protocol::{
    Action, Age, Cause, Clue, Collective, CommState, Exit, Fact, Failure, Lane, Op, Position,
    Process, RankEvidence, Signature, Symptom, Unfinished, XidClass,
};

const HOUR: u64 = 3600;
const NVLINK: Fact = Fact::Gpu { xid: Some(74), class: XidClass::Nvlink };
const PORT: Fact = Fact::PortDown { times: 1 };

/// Four ranks on a node each, all in one all-reduce.
#[derive(Clone)]
struct Job(Vec<RankEvidence>);

impl Job {
    fn quiet_for(quiet: u64) -> Self {
        let signature = Signature { op: Op::AllReduce, ..Signature::default() };
        let position = Position {
            lanes: vec![Lane { op: Some(Op::AllReduce), issued: 6, ..Lane::default() }],
            unfinished: Unfinished::Oldest(Collective { seq: 5, signature }),
            ..Position::default()
        };
        let rank = |rank| RankEvidence {
            rank,
            node: Some(format!("n{rank}")),
            process: Process::Running,
            quiet: Duration::from_secs(quiet),
            operations: 6,
            comms: vec![CommState {
                id: "world".into(),
                size: 4,
                local_rank: rank,
                position: Some(position.clone()),
                ..CommState::default()
            }],
            ..RankEvidence::default()
        };
        Self((0..4).map(rank).collect())
    }

    fn unwatched(quiet: u64) -> Self {
        let blind = |rank| RankEvidence { operations: 0, comms: Vec::new(), ..rank };
        Self(Self::quiet_for(quiet).0.into_iter().map(blind).collect())
    }

    fn but_quiet(mut self, rank: usize, quiet: u64) -> Self {
        self.0[rank].quiet = Duration::from_secs(quiet);
        self
    }

    fn failed(mut self, rank: usize, cause: Option<Cause>, symptom: Option<Symptom>) -> Self {
        self.0[rank].process = Process::Exited { exit: Exit::Code(1), since: Duration::ZERO };
        self.0[rank].failure = Some(Failure { cause, symptom, ..Failure::default() });
        self
    }

    fn timed_out(self, rank: usize) -> Self {
        self.failed(rank, None, Some(Symptom::Timeout))
    }

    fn cuda_error(self) -> Self {
        self.failed(2, Some(Cause::CudaError), None)
    }

    fn rdma_error(mut self) -> Self {
        let fact = Fact::Error { cause: Cause::Link };
        self.0[2].clues.push(Clue { fact, ranks: vec![2], ..Clue::default() });
        self.failed(2, Some(Cause::Link), Some(Symptom::LostPeer))
    }

    /// The answer if rank 2 has had this event, from `first` to `latest` ago.
    fn answer(&self, fact: Fact, first: u64, latest: u64) -> (Cause, Action) {
        let age = Age { first: Duration::from_secs(first), latest: Duration::from_secs(latest) };
        let mut ranks = self.0.clone();
        ranks[2].clues.push(Clue { fact, ranks: vec![2], age: Some(age), ..Clue::default() });
        let verdict = diagnose(4, &ranks).verdict;
        (verdict.cause, verdict.action)
    }

    fn quarantines<const N: usize>(&self, fact: Fact, ages: [u64; N]) -> [bool; N] {
        ages.map(|age| self.answer(fact.clone(), age, age).1 == Action::Quarantine)
    }
}

#[test]
fn an_event_that_the_job_trained_on_after_explains_no_failure() {
    let ages = [1, 45, 200, HOUR];
    let want = [true, true, false, false];
    assert_eq!(Job::quiet_for(1).cuda_error().quarantines(NVLINK, ages), want);
    assert_eq!(Job::quiet_for(30).rdma_error().quarantines(PORT, ages), want);
}

#[test]
fn only_an_event_from_the_start_of_a_stall_explains_it_however_long_it_lasts() {
    let stalled = Job::quiet_for(3 * HOUR);
    let ages = [4 * HOUR, 3 * HOUR + 5, 3 * HOUR - 5, HOUR, 5];
    for job in [
        stalled.clone(),
        (0..4).fold(stalled.clone(), Job::timed_out),
        // Aborting its operations has ended them.
        stalled.timed_out(2).but_quiet(2, 0),
    ] {
        assert_eq!(job.quarantines(NVLINK, ages), [false, true, true, false, false]);
    }
}

#[test]
fn an_event_that_repeats_counts_by_any_of_its_repeats() {
    let stalled = Job::quiet_for(3 * HOUR);
    assert_eq!(stalled.answer(NVLINK, 9 * HOUR, 0), (Cause::Link, Action::Quarantine));
    assert_eq!(stalled.answer(NVLINK, 2 * HOUR, 0), (Cause::Unknown, Action::Restart));
}

#[test]
fn a_rank_that_idles_does_not_keep_an_old_event_in_force() {
    let job = Job::quiet_for(0).but_quiet(2, HOUR).cuda_error();
    assert_eq!(job.quarantines(NVLINK, [HOUR, HOUR / 2, 1]), [false, false, true]);
}

#[test]
fn a_rank_that_goes_on_clears_its_own_hardware() {
    let job = Job::quiet_for(HOUR).but_quiet(2, 0).timed_out(0);
    assert_eq!(job.quarantines(NVLINK, [HOUR]), [false]);
}

#[test]
fn where_no_operations_are_near_an_event_counts_only_shortly_before_a_failure() {
    for job in [Job::unwatched(HOUR), Job::quiet_for(2 * HOUR)] {
        let ages = [HOUR - 5, HOUR / 2, 100];
        assert_eq!(job.cuda_error().quarantines(NVLINK, ages), [false, false, true]);
    }
}

#[test]
fn a_fatal_xid_never_grows_old_and_a_lesser_one_does() {
    let (job, of) = (Job::quiet_for(1).cuda_error(), |class| Fact::Gpu { xid: None, class });
    assert_eq!(job.quarantines(of(XidClass::NodeFault), [HOUR]), [true]);
    let causes = [1, HOUR].map(|age| job.answer(of(XidClass::Restart), age, age).0);
    assert_eq!(causes, [Cause::GpuFault, Cause::CudaError]);
}
