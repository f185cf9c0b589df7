//! The steps of a check and its verdict, for people and as JSON.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::time::Duration;

use rankwarden_protocol::{format_duration, rank_ranges, truncate};
use serde::{Serialize, Serializer};

use super::inventory::Gpu;

const VERSION: u32 = 1;
/// For one step in the verdict. Kubernetes keeps a log's last 2,048 bytes, and all steps must fit.
const CAUSE_BYTES: usize = 270;

/// All that a check has found.
#[derive(Debug, Serialize)]
pub struct Report {
    version: u32,
    /// Whether no step has failed.
    pub passed: bool,
    /// One sentence, which names each step that failed and its cause.
    pub verdict: String,
    gpus: Vec<Identity>,
    steps: Vec<Step>,
}

#[derive(Debug, Serialize)]
struct Identity {
    index: usize,
    name: String,
    address: String,
}

/// One test, of one GPU or of all. It displays as one line.
#[derive(Debug, Serialize)]
pub struct Step {
    name: Test,
    gpu: Option<usize>,
    status: Status,
    detail: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Test {
    Gpus,
    Memory,
    MemoryBandwidth,
    HostBandwidth,
    Nccl,
    Ecc,
    RemappedRows,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Passed,
    Failed,
    Skipped,
}

/// Why a worker gave no result.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Failure {
    #[error("{0}")]
    Error(String),
    /// It could not be started, or was killed, as when memory runs out.
    #[error("{0}")]
    NotRun(String),
    #[error("still running at the timeout of {}", format_duration(*.0))]
    Timeout(Duration),
}

/// How a step went, and why.
pub type Finding = (Status, String);

impl Report {
    pub(super) fn new(gpus: Vec<Gpu>, steps: Vec<Step>) -> Self {
        let identity = |Gpu { index, name, address, .. }| Identity { index, name, address };
        Self {
            version: VERSION,
            passed: steps.iter().all(|step| step.status != Status::Failed),
            verdict: verdict(gpus.len(), &steps),
            gpus: gpus.into_iter().map(identity).collect(),
            steps,
        }
    }
}

fn verdict(gpus: usize, steps: &[Step]) -> String {
    let with = |status| steps.iter().filter(move |step| step.status == status);
    let failed: BTreeSet<_> = with(Status::Failed).map(|step| step.name).collect();
    if !failed.is_empty() {
        let of = |test| causes(test, with(Status::Failed).filter(|step| step.name == test));
        let causes: Vec<_> = failed.into_iter().map(of).collect();
        return format!("The check failed: {}.", causes.join("; "));
    }
    let skipped: BTreeSet<_> = with(Status::Skipped).map(|step| step.name).collect();
    let skipped: Vec<_> = skipped.into_iter().map(Test::name).collect();
    let but = if skipped.is_empty() { "" } else { ", but skipped " };
    format!("The check passed on {}{but}{}.", counted(gpus as u64, "GPU"), skipped.join(", "))
}

/// GPUs that failed alike are named together.
fn causes<'a>(test: Test, failed: impl Iterator<Item = &'a Step>) -> String {
    let mut alike = BTreeMap::<&str, BTreeSet<usize>>::new();
    failed.for_each(|step| alike.entry(&step.detail).or_default().extend(step.gpu));
    let mut alike = Vec::from_iter(alike);
    alike.sort_by_key(|(_, gpus)| gpus.first().copied());
    let cause = |(detail, gpus): (&str, BTreeSet<usize>)| match gpus.is_empty() {
        true => format!("({detail})"),
        false => format!("on {} ({detail})", name_gpus(gpus)),
    };
    let causes: Vec<_> = alike.into_iter().map(cause).collect();
    truncate(&format!("{} {}", test.name(), causes.join(" and ")), CAUSE_BYTES)
}

impl Step {
    /// A step that has no reading has failed.
    pub(super) fn new<T>(
        name: Test,
        gpu: Option<&Gpu>,
        reading: &Result<T, Failure>,
        judge: impl FnOnce(&T) -> Finding,
    ) -> Self {
        let (status, detail) = match reading {
            Ok(reading) => judge(reading),
            Err(failure) => (Status::Failed, failure.to_string()),
        };
        let detail = detail.replace(char::is_control, " ");
        Self { name, gpu: gpu.map(|gpu| gpu.index), status, detail }
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let status = match self.status {
            Status::Passed => "passed",
            Status::Failed => "FAILED",
            Status::Skipped => "skipped",
        };
        let gpu = self.gpu.map(|gpu| format!("GPU {gpu}")).unwrap_or_default();
        write!(f, "{status:8} {:17} {gpu:6} {}", self.name.name(), self.detail)
    }
}

impl Test {
    fn name(self) -> &'static str {
        match self {
            Self::Gpus => "gpus",
            Self::Memory => "memory",
            Self::MemoryBandwidth => "memory-bandwidth",
            Self::HostBandwidth => "host-bandwidth",
            Self::Nccl => "nccl",
            Self::Ecc => "ecc",
            Self::RemappedRows => "remapped-rows",
        }
    }
}

impl Serialize for Test {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}

pub fn counted(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

pub fn name_gpus(gpus: BTreeSet<usize>) -> String {
    let gpus: Vec<_> = gpus.into_iter().map(|gpu| gpu as u32).collect();
    format!("{} {}", if gpus.len() == 1 { "GPU" } else { "GPUs" }, rank_ranges(&gpus))
}

#[cfg(test)]
mod tests {
    use super::Status::*;
    use super::Test::*;
    use super::*;

    fn step(test: Test, gpu: Option<usize>, status: Status, detail: &str) -> Step {
        let gpu = gpu.map(|index| Gpu { index, ..Gpu::default() });
        Step::new(test, gpu.as_ref(), &Ok(()), |()| (status, detail.into()))
    }

    #[test]
    fn the_verdict_names_each_failure_once() {
        let ecc = |gpu, status, detail| step(Ecc, Some(gpu), status, detail);
        for (steps, want) in [
            (vec![ecc(0, Passed, "fine")], "The check passed on 2 GPUs."),
            (
                vec![step(Nccl, None, Skipped, ""), ecc(0, Skipped, ""), ecc(1, Skipped, "")],
                "The check passed on 2 GPUs, but skipped nccl, ecc.",
            ),
            (
                vec![step(Nccl, None, Failed, "two\nlines"), ecc(0, Skipped, "off")],
                "The check failed: nccl (two lines).",
            ),
            (
                vec![
                    step(Gpus, None, Failed, "few"),
                    ecc(0, Failed, "lost"),
                    ecc(1, Failed, "lost"),
                    ecc(2, Failed, "bad"),
                ],
                "The check failed: gpus (few); ecc on GPUs 0-1 (lost) and on GPU 2 (bad).",
            ),
        ] {
            let report = Report::new(vec![Gpu::default(); 2], steps);
            assert_eq!((report.verdict.as_str(), report.passed), (want, want.contains("passed")));
        }
    }

    #[test]
    fn the_longest_verdict_fits_a_termination_message() {
        let tests = [Gpus, Memory, MemoryBandwidth, HostBandwidth, Nccl, Ecc, RemappedRows];
        let all = |test| (0..16).map(move |n| step(test, Some(n), Failed, &"é".repeat(200 + n)));
        let verdict = verdict(16, &tests.into_iter().flat_map(all).collect::<Vec<_>>());
        assert!(verdict.len() < 2048 && tests.iter().all(|test| verdict.contains(test.name())));
    }
}
