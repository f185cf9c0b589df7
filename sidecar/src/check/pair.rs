//! One slot's part in a test of two: compute on each GPU, then all-reduces across both slots.
//!
//! The launcher starts this in the trainer's container, as `check --pair`. The two slots first meet
//! over TCP and agree on what to run. Without GPUs or NCCL, the all-reduces run on that connection.

use std::io::{self, BufRead, Write};
use std::process::exit;

use rankwarden_comm::{Communicator, Config};
use rankwarden_protocol::TestResult::{GpuFailed, Measured, NetworkFailed, Skipped};
use rankwarden_protocol::{Measurement, PairTest, TestResult};
use serde::{Deserialize, Serialize};

use super::collective::{self, Member, Timed};
use super::compute::Computed;
use super::inventory::Gpu;
use super::report::Failure;
use super::trainer::TrainerSettings;
use super::worker::{Task, Workers};

/// The hidden flag of `check` that runs this.
pub const PAIR_FLAG: &str = "pair";
/// The length of the timed all-reduce on TCP, and how often it runs.
const TCP_TIMING: (usize, usize) = (1 << 20, 10);
const OFFER_BYTES: usize = 256;

/// The first line on standard input. The test ends when that is closed.
#[derive(Serialize, Deserialize)]
pub struct PairTask {
    pub test: PairTest,
    /// Keeps strangers out.
    pub key: String,
    pub trainer: TrainerSettings,
}

/// What a slot tells its partner.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Offer {
    /// Whether the job is known to use no NCCL.
    is_host_only: bool,
    /// `None` without a driver.
    gpus: Option<u32>,
    /// NCCL's version, if there are GPUs and it loads.
    nccl: Option<String>,
    /// Whether the trainer's settings are known, and whether they differ from its container's.
    knows_settings: bool,
    has_own_settings: bool,
}

/// Runs the task on standard input. The result is the last line of standard output.
pub fn work() -> io::Result<()> {
    let mut line = String::new();
    io::stdin().lock().read_line(&mut line)?;
    let task: PairTask = serde_json::from_str(&line)?;
    // Workers die with this process.
    std::thread::spawn(|| {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        exit(1);
    });
    let result = run(&task).map_or_else(|early| early, Measured);
    writeln!(io::stdout(), "\n{}", serde_json::to_string(&result)?)
}

fn run(task: &PairTask) -> Result<Measurement, TestResult> {
    let PairTask { test, trainer, .. } = task;
    if trainer.differs_by_rank {
        return Err(Skipped("the job's ranks have different NCCL settings".into()));
    }
    let workers = Workers::until(test.timeout);
    let gpus = find_gpus(&workers, task)?;
    let usable = gpus.as_deref().unwrap_or_default();
    let mut measurement = compute(&workers, usable)?;
    let library = (!usable.is_empty()).then(|| trainer.library()).flatten();
    let load = || workers.one::<Option<String>>(Task::LoadNccl(library.clone())).ok().flatten();
    let own = Offer {
        is_host_only: trainer.is_host_only,
        gpus: gpus.as_ref().map(|gpus| gpus.len() as u32),
        nccl: (!usable.is_empty()).then(load).flatten(),
        knows_settings: trainer.is_known,
        has_own_settings: trainer.differs_from_container,
    };
    let (mut comm, other) = match test.id.is_solo() {
        true => (None, own.clone()),
        false => meet(task, &own).map(|(comm, other)| (Some(comm), other)).map_err(failed)?,
    };
    let count = agree(&own, &other, test.gpus)?;
    let timed = match &mut comm {
        None if count < 2 => return Ok(measurement),
        Some(comm) if count == 0 => collective::time(comm, TCP_TIMING).map_err(failed)?,
        _ => {
            let gpus = &usable[..count as usize];
            let members = Member::of_test(test, &task.key, gpus, library);
            let all = workers.together::<Timed>(members.into_iter().map(Task::TimeNccl));
            measurement.on_nccl = true;
            Timed::merge(&all.map_err(|why| blame_or_skip(why, NetworkFailed))?)
        }
    };
    if timed.wrong > 0 {
        return Err(NetworkFailed(format!("the all-reduce gave {} wrong values", timed.wrong)));
    }
    Ok(Measurement { all_reduce: Some(timed.speed), ..measurement })
}

/// `None` if GPUs are no part of the test.
fn find_gpus(workers: &Workers, task: &PairTask) -> Result<Option<Vec<Gpu>>, TestResult> {
    if task.trainer.is_host_only {
        return Ok(None);
    }
    let found = workers.one::<Option<Vec<Gpu>>>(Task::InventoryIfDriver);
    let of_job = |gpus: Vec<Gpu>| gpus.into_iter().take(task.test.gpus as usize).collect();
    Ok(found.map_err(|why| blame_or_skip(why, GpuFailed))?.map(of_job))
}

fn compute(workers: &Workers, gpus: &[Gpu]) -> Result<Measurement, TestResult> {
    let results = workers.each::<Computed>(gpus.iter().map(|gpu| Task::Compute(gpu.index)));
    let mut speeds = Vec::new();
    for (Gpu { index, .. }, result) in gpus.iter().zip(results) {
        match result {
            Ok(Computed::Checked { speed, wrong: 0 }) => speeds.push(speed),
            Ok(Computed::Checked { wrong, .. }) => {
                return Err(GpuFailed(format!("GPU {index} computed {wrong} wrong values")));
            }
            Ok(Computed::Unavailable(why)) => {
                return Err(Skipped(format!("GPU {index} cannot be used: {why}")));
            }
            Err(why) => {
                return Err(blame_or_skip(why, |why| {
                    GpuFailed(format!("GPU {index} failed: {why}"))
                }));
            }
        }
    }
    // The speed of part of a card depends on its neighbours.
    let is_whole = gpus.iter().all(|gpu| !gpu.partial);
    Ok(Measurement {
        hardware: gpus.first().map(|it| format!("{} x{}", it.name, gpus.len())).unwrap_or_default(),
        compute: speeds.into_iter().reduce(f64::min).filter(|_| is_whole),
        ..Measurement::default()
    })
}

/// Connects to the other slot, and exchanges offers with it.
fn meet(task: &PairTask, own: &Offer) -> Result<(Communicator, Offer), rankwarden_comm::Error> {
    let PairTest { index, master, timeout, .. } = task.test;
    let mut config = Config::new(index, 2, master.ip().to_string(), master.port());
    (config.job_key, config.dump_on_failure) = (Some(task.key.clone()), false);
    (config.rendezvous_timeout, config.timeout) = (timeout, Some(timeout));
    let mut comm = Communicator::connect(&config)?;
    let (mut offer, mut both) =
        (serde_json::json!(own).to_string().into_bytes(), [0; 2 * OFFER_BYTES]);
    offer.resize(OFFER_BYTES, b' ');
    comm.all_gather(&offer, &mut both)?;
    let theirs = if index == 0 { &both[OFFER_BYTES..] } else { &both[..OFFER_BYTES] };
    let unreadable = |error| {
        rankwarden_comm::Error::Invalid(format!("the partner's first message is damaged: {error}"))
    };
    Ok((comm, serde_json::from_slice(theirs).map_err(unreadable)?))
}

/// How many GPUs of each slot take part in NCCL's all-reduce, which is 0 for one on TCP. A slot that
/// could run NCCL never passes on TCP instead, as that would make it a good partner for others.
fn agree(own: &Offer, other: &Offer, expected: u32) -> Result<u32, TestResult> {
    let is_host_only = own.is_host_only || other.is_host_only;
    if let Some(count) =
        own.gpus.filter(|it| *it < expected && other.gpus == Some(expected) && !is_host_only)
    {
        return Err(GpuFailed(format!("CUDA shows {count} of {expected} GPUs")));
    }
    let lacks = |of: &Offer, by: &Offer| of.has_own_settings && !by.knows_settings;
    match own.gpus.zip(other.gpus) {
        _ if is_host_only || own.nccl.is_none() && other.nccl.is_none() => Ok(0),
        // The partner reports its own missing GPUs.
        Some((ours, theirs)) if theirs < ours && ours == expected => {
            Err(NetworkFailed(format!("the partner shows {theirs} of {expected} GPUs")))
        }
        Some((ours, theirs)) if own.nccl == other.nccl => match lacks(own, other)
            || lacks(other, own)
        {
            true => Err(Skipped(
                "the job's program sets up NCCL itself, and has not run on one of the nodes".into(),
            )),
            false => Ok(ours.min(theirs)),
        },
        _ => Err(Skipped("the two nodes do not load the same NCCL version".into())),
    }
}

fn failed(error: impl std::error::Error) -> TestResult {
    let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |it| (*it).source());
    NetworkFailed(causes.map(ToString::to_string).collect::<Vec<_>>().join(": "))
}

/// A lack of processes or memory is no fault of the hardware. NCCL tells of that only in words.
fn blame_or_skip(failure: Failure, blame: impl FnOnce(String) -> TestResult) -> TestResult {
    let text = failure.to_string();
    let words = text.to_lowercase().replace('_', " ");
    let is_short = ["out of memory", "no space left"].iter().any(|it| words.contains(it));
    if is_short || matches!(failure, Failure::NotRun(_)) { Skipped(text) } else { blame(text) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_slots_agree_on_a_test_that_both_can_run() {
        let whole = Offer { gpus: Some(8), nccl: Some("2.28.9".into()), ..Offer::default() };
        let with = |change: fn(&mut Offer)| {
            let mut offer = whole.clone();
            change(&mut offer);
            offer
        };
        let changed = with(|it| (it.knows_settings, it.has_own_settings) = (true, true));
        let (few, bare) = (with(|it| it.gpus = Some(2)), Offer::default());
        for (case, own, other, want) in [
            ("equal", &whole, &whole, "Ok(8)"),
            ("no GPUs on either", &bare, &bare, "Ok(0)"),
            ("a job on Gloo", &whole, &Offer { is_host_only: true, ..bare.clone() }, "Ok(0)"),
            ("no driver on one", &whole, &bare, "Err(Skipped"),
            ("no NCCL on one", &whole, &with(|it| it.nccl = None), "Err(Skipped"),
            ("another NCCL", &whole, &with(|it| it.nccl = Some("2.1.0".into())), "Err(Skipped"),
            ("lost GPUs", &few, &whole, "Err(GpuFailed"),
            ("the partner's lost GPUs", &whole, &few, "Err(NetworkFailed"),
            ("ranks share GPUs", &few, &few, "Ok(2)"),
            ("a spare lacks the script's settings", &whole, &changed, "Err(Skipped"),
            ("both have run the script", &with(|it| it.knows_settings = true), &changed, "Ok(8)"),
        ] {
            let got = format!("{:?}", agree(own, other, 8));
            assert!(got.starts_with(want), "{case}: {got}");
        }
    }

    #[test]
    fn a_lack_of_memory_or_processes_counts_against_no_hardware() {
        let is_skipped = |failure| matches!(blame_or_skip(failure, GpuFailed), Skipped(_));
        assert!(is_skipped(Failure::NotRun("killed".into())));
        assert!(is_skipped(Failure::Error("Cuda failure 2 'out of memory'".into())));
        assert!(!is_skipped(Failure::Error("CUDA_ERROR_ECC_UNCORRECTABLE".into())));
    }
}
