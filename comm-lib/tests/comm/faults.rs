//! Injected faults, on both backends. Each scenario also checks that its fault fired.

use rankwarden_comm::{Backend, Config, Error, ReduceOp};

use crate::support::{Job, count};

pub fn with(fault: &str) -> impl FnOnce(&mut Config) {
    move |config| config.faults = vec![fault.parse().unwrap()]
}

pub fn a_delay_fires_as_often_as_asked_and_changes_no_result<B: Backend>(job: &Job<B>) {
    let mut comm = job.connect(with("delay=20ms:rank=1,times=2"));
    assert_eq!([(); 3].map(|()| count(&mut comm).unwrap()), [4; 3]);
    assert_eq!(comm.faults_fired(), if job.rank == 1 { 2 } else { 0 });
}

pub fn a_stall_times_out_with_every_rank_joined<B: Backend>(job: &Job<B>) {
    let mut comm = job.impatient(with("stall:rank=3,op=2"));
    assert_eq!(comm.faults_fired(), 0);
    let error = count(&mut comm).unwrap_err();
    assert!(error.to_string().ends_with(": ranks 0-3 joined"), "{error}");
    assert_eq!(matches!(error, Error::Timeout { .. }), job.rank == 0);
    assert_eq!(comm.faults_fired(), u64::from(job.rank == 3));
}

pub fn a_skipped_call_does_nothing<B: Backend>(job: &Job<B>) {
    let mut comm = job.connect(with("skip:op=2"));
    assert_eq!([(); 3].map(|()| count(&mut comm).unwrap()), [4, 1, 4]);
    assert_eq!(comm.faults_fired(), 1);
}

pub fn an_injected_nan_travels_and_leaves_the_input_alone<B: Backend>(job: &Job<B>) {
    let mut comm = job.connect(with("nan:rank=1,times=2"));
    assert_eq!(count(&mut comm).unwrap(), 4, "integers have no NaN");
    let (input, mut all) = (comm.upload(&[1f32; 2]).unwrap(), comm.upload(&[0f32; 8]).unwrap());
    let mut sum = comm.upload(&[1f64; 2]).unwrap();
    comm.all_gather(&input, &mut all).unwrap();
    comm.all_reduce(&mut sum, ReduceOp::Sum).unwrap();
    assert_eq!(
        format!("{:?}", comm.download(&all).unwrap()),
        "[1.0, 1.0, NaN, 1.0, 1.0, 1.0, 1.0, 1.0]"
    );
    assert_eq!(format!("{:?}", comm.download(&sum).unwrap()), "[NaN, 4.0]");
    assert_eq!(comm.download(&input).unwrap(), [1.; 2]);
    assert_eq!(comm.faults_fired(), if job.rank == 1 { 2 } else { 0 });
}
