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
use super::trainer::TrainerSettings;
use super::worker::{Task, Workers};

/// The hidden flag of `check` that runs this.
pub const PAIR_FLAG: &str = "pair";
/// The length of the timed all-reduce on TCP, and how often it runs.
const TCP_TIMING: (usize, usize) = (1 << 20, 10);

/// The first line on standard input. The test ends when that is closed.
#[derive(Serialize, Deserialize)]
pub struct PairTask {
    pub test: PairTest,
    /// Keeps strangers out.
    pub key: String,
    pub trainer: TrainerSettings,
}

/// What a slot tells its partner.
#[derive(Clone, Copy, Debug, Default)]
struct Offer {
    /// False without a driver, or if the job is known to use no NCCL.
    wants_gpus: bool,
    /// At most one for each rank.
    gpus: u32,
    has_nccl: bool,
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
    let workers = Workers::until(test.timeout);
    let gpus = find_gpus(&workers, task)?;
    let usable = gpus.as_deref().unwrap_or_default();
    let mut measurement = compute(&workers, usable)?;
    let library = (!usable.is_empty()).then(|| trainer.library()).flatten();
    let loads = || workers.one::<bool>(Task::LoadNccl(library.clone())).unwrap_or(false);
    let own = Offer {
        wants_gpus: gpus.is_some(),
        gpus: usable.len() as u32,
        has_nccl: !usable.is_empty() && loads(),
        knows_settings: trainer.is_known,
        has_own_settings: trainer.differs_from_container,
    };
    let (mut comm, other) = match test.id.is_solo() {
        true => (None, own),
        false => meet(task, own).map(|(comm, other)| (Some(comm), other)).map_err(failed)?,
    };
    let count = agree(own, other, test.ranks)?;
    let timed = match &mut comm {
        None if count < 2 => return Ok(measurement),
        Some(comm) if count == 0 => collective::time(comm, TCP_TIMING).map_err(failed)?,
        _ => {
            let gpus = &usable[..count as usize];
            let members = Member::of_test(test, &task.key, gpus, library);
            let all = workers.together::<Timed>(members.into_iter().map(Task::TimeNccl));
            measurement.on_nccl = true;
            Timed::merge(&all.map_err(failed)?)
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
    let for_ranks = |gpus: Vec<Gpu>| gpus.into_iter().take(task.test.ranks as usize).collect();
    Ok(found.map_err(|why| GpuFailed(why.to_string()))?.map(for_ranks))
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
            Err(why) => return Err(GpuFailed(format!("GPU {index} failed: {why}"))),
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
fn meet(task: &PairTask, own: Offer) -> Result<(Communicator, Offer), rankwarden_comm::Error> {
    let PairTest { index, master, timeout, .. } = task.test;
    let mut config = Config::new(index, 2, master.ip().to_string(), master.port());
    (config.job_key, config.dump_on_failure) = (Some(task.key.clone()), false);
    (config.rendezvous_timeout, config.timeout) = (timeout, Some(timeout));
    let mut comm = Communicator::connect(&config)?;
    let mut both = [0; 4];
    comm.all_gather(&own.encode(), &mut both)?;
    let at = if index == 0 { 2 } else { 0 };
    Ok((comm, Offer::decode([both[at], both[at + 1]])))
}

/// How many GPUs of each slot take part in NCCL's all-reduce, which is 0 for one on TCP.
fn agree(own: Offer, other: Offer, ranks: u32) -> Result<u32, TestResult> {
    if !own.wants_gpus || !other.wants_gpus {
        return Ok(0);
    }
    if own.gpus < ranks && other.gpus == ranks {
        return Err(GpuFailed(format!("CUDA shows {} GPUs for {ranks} ranks", own.gpus)));
    }
    if !own.has_nccl || !other.has_nccl {
        return Ok(0);
    }
    let lacks = |of: Offer, by: Offer| of.has_own_settings && !by.knows_settings;
    if lacks(own, other) || lacks(other, own) {
        let why = "the job's program sets NCCL variables, and has not run on one of the nodes";
        return Err(Skipped(why.into()));
    }
    Ok(own.gpus.min(other.gpus))
}

fn failed(error: impl std::error::Error) -> TestResult {
    let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |it| (*it).source());
    NetworkFailed(causes.map(ToString::to_string).collect::<Vec<_>>().join(": "))
}

impl Offer {
    fn encode(self) -> [u32; 2] {
        let flags = [self.wants_gpus, self.has_nccl, self.knows_settings, self.has_own_settings];
        [self.gpus, u32::from_le_bytes(flags.map(u8::from))]
    }

    fn decode([gpus, flags]: [u32; 2]) -> Self {
        let [wants_gpus, has_nccl, knows_settings, has_own_settings] =
            flags.to_le_bytes().map(|flag| flag != 0);
        Self { wants_gpus, gpus, has_nccl, knows_settings, has_own_settings }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_slots_agree_on_a_test_that_both_can_run() {
        let whole = Offer { wants_gpus: true, gpus: 8, has_nccl: true, ..Offer::default() };
        let known = Offer { knows_settings: true, ..whole };
        let changed = Offer { has_own_settings: true, ..known };
        let few = Offer { gpus: 2, ..whole };
        for (case, own, other, want) in [
            ("equal", whole, whole, "Ok(8)"),
            ("no driver on one", whole, Offer::default(), "Ok(0)"),
            ("no NCCL on one", whole, Offer { has_nccl: false, ..whole }, "Ok(0)"),
            ("a lost GPU", Offer { gpus: 7, ..whole }, whole, "Err(GpuFailed"),
            ("ranks share GPUs", few, few, "Ok(2)"),
            ("a spare lacks the script's settings", whole, changed, "Err(Skipped"),
            ("both have run the script", known, changed, "Ok(8)"),
        ] {
            let got = format!("{:?}", agree(own, Offer::decode(other.encode()), 8));
            assert!(got.starts_with(want), "{case}: {got}");
        }
    }
}
