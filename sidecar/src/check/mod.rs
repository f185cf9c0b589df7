//! Tests the GPUs of this machine.
//!
//! ```text
//! run ──task──▶ worker ──▶ CUDA, NVML, NCCL
//!  └◀─reading────┘
//!  └──▶ judge ──▶ steps ──▶ report
//! ```
//!
//! A broken GPU can hang or crash whatever touches it. So each reading is taken by a worker process
//! of its own, and the process that keeps the deadline and gives the verdict never loads the driver.

#[allow(unsafe_code)]
mod bandwidth;
mod collective;
#[allow(unsafe_code)]
mod compute;
#[allow(unsafe_code)]
mod inventory;
mod judge;
#[allow(unsafe_code)]
mod memory;
mod nvml;
mod pair;
mod report;
mod trainer;
mod worker;

use std::time::Duration;

use rankwarden_comm::cudarc::driver::DriverError;

use self::inventory::Gpu;
pub(crate) use self::pair::PairTask;
pub use self::pair::{PAIR_FLAG, work as test_pair};
use self::report::Failure;
use self::report::Test;
pub use self::report::{Report, Step};
pub(crate) use self::trainer::TrainerSettings;
use self::worker::{Task, Workers};
pub use self::worker::{WORKER_FLAG, work};

/// What the machine must have to pass.
#[derive(Clone, Debug)]
pub struct Options {
    /// The least number of GPUs.
    pub gpus: u32,
    /// Whether it is a failure that NCCL cannot be loaded.
    pub require_nccl: bool,
    /// In GB/s. It replaces the floors that come from the card and its peers.
    pub min_memory_bandwidth: Option<f64>,
    /// Likewise, for copies from the host.
    pub min_host_bandwidth: Option<f64>,
    /// For all steps together.
    pub timeout: Duration,
}

/// The PCI addresses of the GPUs that CUDA shows, in its order. The driver stays out of this process.
pub fn list_gpus() -> std::io::Result<Vec<String>> {
    let found = Workers::until(Duration::from_secs(120)).one::<Vec<Gpu>>(Task::Inventory);
    Ok(found.map_err(std::io::Error::other)?.into_iter().map(|gpu| gpu.address).collect())
}

/// Runs every step that it can, and shows each as soon as it is judged.
///
/// Workers are this same program, started as `check --worker`, which must call [`work`].
pub fn run(options: &Options, mut show: impl FnMut(&Step)) -> Report {
    let workers = Workers::until(options.timeout);
    let found = workers.one::<Vec<Gpu>>(Task::Inventory);
    let mut steps = vec![Step::new(Test::Gpus, None, &found, |g| judge::count(g, options.gpus))];
    show(&steps[0]);
    let gpus = found.unwrap_or_default();
    // The counters come last, so that they include what the other steps have provoked.
    for stage in [memory, bandwidth, nccl, counters] {
        if gpus.is_empty() || workers.timed_out() {
            break;
        }
        steps.extend(stage(&workers, &gpus, options).into_iter().inspect(&mut show));
    }
    Report::new(gpus, steps)
}

fn memory(workers: &Workers, gpus: &[Gpu], _: &Options) -> Vec<Step> {
    let scans = workers.each(gpus.iter().cloned().map(Task::Memory));
    let step = |(gpu, scan)| Step::new(Test::Memory, Some(gpu), scan, judge::memory);
    gpus.iter().zip(&scans).map(step).collect()
}

/// One GPU at a time, because neighbours can share their link to the host.
fn bandwidth(workers: &Workers, gpus: &[Gpu], options: &Options) -> Vec<Step> {
    let mut steps = Vec::new();
    for (path, least) in [
        (bandwidth::Path::Memory, options.min_memory_bandwidth),
        (bandwidth::Path::Host, options.min_host_bandwidth),
    ] {
        let in_time = gpus.iter().take_while(|_| !workers.timed_out());
        let rates: Vec<(&Gpu, Result<f64, Failure>)> =
            in_time.map(|gpu| (gpu, workers.one(Task::Bandwidth(gpu.index, path)))).collect();
        let all: Vec<_> =
            rates.iter().filter_map(|(gpu, rate)| Some((*gpu, *rate.as_ref().ok()?))).collect();
        steps.extend(rates.iter().map(|(gpu, rate)| {
            let judge = |rate: &f64| judge::bandwidth(path, gpu, *rate, &all, least);
            Step::new(path.test(), Some(gpu), rate, judge)
        }));
    }
    steps
}

fn nccl(workers: &Workers, gpus: &[Gpu], options: &Options) -> Vec<Step> {
    let members = collective::members(gpus).map_err(|error| Failure::Error(error.to_string()));
    let sums = members.and_then(|members| workers.together(members.into_iter().map(Task::Nccl)));
    let judge = |sums: &Vec<_>| judge::nccl(sums, gpus.len(), options.require_nccl);
    vec![Step::new(Test::Nccl, None, &sums, judge)]
}

fn counters(workers: &Workers, gpus: &[Gpu], _: &Options) -> Vec<Step> {
    let ecc = workers.each(gpus.iter().map(|gpu| Task::Ecc(gpu.address.clone())));
    let step = |(gpu, ecc)| Step::new(Test::Ecc, Some(gpu), ecc, judge::ecc);
    let mut steps: Vec<_> = gpus.iter().zip(&ecc).map(step).collect();
    if !workers.timed_out() {
        let repairs = workers.each(gpus.iter().map(|gpu| Task::Repairs(gpu.address.clone())));
        let step = |(gpu, rows)| Step::new(Test::RemappedRows, Some(gpu), rows, judge::repairs);
        steps.extend(gpus.iter().zip(&repairs).map(step));
    }
    steps
}

/// Why a worker has no reading.
#[derive(Debug, thiserror::Error)]
enum Error {
    #[error("there is no NVIDIA driver: libcuda.so.1 cannot be loaded")]
    NoDriver,
    #[error("the NVIDIA driver found no usable GPU: {:?}", .0.0)]
    NoGpu(#[source] DriverError),
    #[error("CUDA reports {:?}", .0.0)]
    Cuda(#[from] DriverError),
    #[error("NVML reports: {0}")]
    Nvml(#[from] nvml_wrapper::error::NvmlError),
    #[error(transparent)]
    Comm(#[from] rankwarden_comm::Error),
    #[error("cannot listen on the loopback address: {0}")]
    Listen(#[source] std::io::Error),
}
