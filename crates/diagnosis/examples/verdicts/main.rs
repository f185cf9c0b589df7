//! Times one verdict on a 3-D parallel job, for each kind of fault or for those that are named as
//! arguments. See docs/performance.md.

mod mesh;

use std::time::{Duration, Instant};

use rankwarden_diagnosis::diagnose;
use rankwarden_protocol::{Cause, Wants};

use crate::mesh::{Fault, Mesh, NODE};

const SIZES: [u32; 2] = [13_107, 131_072];
const TURNS: usize = 3;
const CASES: [(Fault, Cause); 9] = [
    (Fault::None, Cause::None),
    (Fault::Straggler, Cause::Straggler),
    (Fault::Crashed, Cause::Crashed),
    (Fault::Absent, Cause::Absent),
    (Fault::Frozen, Cause::Frozen),
    (Fault::Mismatch, Cause::Mismatch),
    (Fault::PastMismatch, Cause::Mismatch),
    (Fault::GpuStuck, Cause::GpuStuck),
    (Fault::Link, Cause::Link),
];

fn main() {
    println!("{:<14}{:>24}{:>24}  growth", "ranks", SIZES[0], SIZES[1]);
    let named: Vec<_> = std::env::args().skip(1).collect();
    let is_wanted = |fault| named.is_empty() || named.contains(&format!("{fault:?}"));
    for (fault, cause) in CASES.into_iter().filter(|(fault, _)| is_wanted(*fault)) {
        let [small, large] = SIZES.map(|size| measure(size, fault, cause));
        let show = |(wall, cpu): (Duration, Duration)| {
            format!("{} ms ({} of CPU)", wall.as_millis(), cpu.as_millis())
        };
        let (name, growth) = (format!("{fault:?}"), large.1.div_duration_f64(small.1));
        println!("{name:<14}{:>24}{:>24}  {growth:.1}", show(small), show(large));
    }
}

/// The median time, and the mean CPU time. The verdict must be right.
fn measure(size: u32, fault: Fault, cause: Cause) -> (Duration, Duration) {
    let moves = matches!(fault, Fault::None | Fault::Straggler);
    let since = Duration::from_secs(if moves { 0 } else { 10 });
    let mesh = Mesh { size, step: 43_210, fault, culprit: Mesh::pick(size, 3), since };
    let wants = Wants { times: fault == Fault::Straggler, ..Wants::default() };
    // The nodes of a job that moves are read at different steps.
    let lead = |rank| if fault == Fault::None { u64::from(rank / NODE % 4) } else { 0 };
    let rank = |rank| Mesh { step: mesh.step + lead(rank), ..mesh }.rank(rank, &wants);
    let ranks: Vec<_> = (0..size).map(rank).collect();

    let before = cpu_time();
    let mut times = [(); TURNS].map(|()| {
        let began = Instant::now();
        let verdict = diagnose(size, &ranks).verdict;
        let took = began.elapsed();
        let named = [verdict.culprit_ranks.as_slice(), &verdict.suspect_ranks].concat();
        if fault == Fault::None {
            assert!(verdict.culprit_ranks.is_empty(), "{}", verdict.summary);
        } else {
            let ends = 1 + u32::from(fault == Fault::Link);
            let want: Vec<_> = (mesh.culprit..mesh.culprit + ends).collect();
            assert!((verdict.cause, named) == (cause, want), "{fault:?}: {}", verdict.summary);
        }
        took
    });
    times.sort();
    (times[TURNS / 2], (cpu_time() - before) / TURNS as u32)
}

fn cpu_time() -> Duration {
    // The kernel brings the figure up to date when the thread leaves its core.
    std::thread::sleep(Duration::from_millis(1));
    let stat = std::fs::read_to_string("/proc/thread-self/schedstat").unwrap_or_default();
    Duration::from_nanos(stat.split(' ').next().and_then(|it| it.parse().ok()).unwrap_or(0))
}
