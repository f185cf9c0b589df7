//! A short test of two slots between attempts, or of one idle slot.

use std::net::SocketAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Slot;
use crate::evidence::millis;

/// One slot's part in a test.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PairTest {
    /// See [`TestId`].
    pub id: TestId,
    /// Where the first slot listens.
    pub master: SocketAddr,
    /// 0 for the first slot, and 1 for the second.
    pub index: u32,
    /// How many GPUs each slot should have: those of its pod, or one for each rank.
    pub gpus: u32,
    /// After this long the test ends by itself.
    #[serde(with = "millis")]
    pub timeout: Duration,
}

/// Identifies a test.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TestId {
    /// Greater than that of any earlier test of these slots.
    pub serial: u32,
    /// The slots that take part. They are the same if one is tested alone.
    pub slots: [Slot; 2],
}

impl TestId {
    /// Whether it tests one slot alone.
    pub fn is_solo(&self) -> bool {
        self.slots[0] == self.slots[1]
    }
}

/// A launcher's latest test.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TestReport {
    /// See [`TestId`].
    pub id: TestId,
    /// `None` while it runs.
    pub result: Option<TestResult>,
}

/// How a test ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum TestResult {
    /// All values were right.
    Measured(Measurement),
    /// A GPU is missing, reports an error or computes wrong values.
    GpuFailed(String),
    /// The all-reduce failed, hung or gave wrong values.
    NetworkFailed(String),
    /// It says nothing about the hardware, for this reason.
    Skipped(String),
}

/// How fast a test ran.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Measurement {
    /// The GPUs' model; empty without GPUs. Only equal hardware is compared.
    pub hardware: String,
    /// Whether the all-reduce ran on NCCL, and not on TCP.
    pub on_nccl: bool,
    /// The speed of the median all-reduce, in bytes a second.
    pub all_reduce: Option<f64>,
    /// The speed of the slowest GPU, in floating-point operations a second.
    pub compute: Option<f64>,
}
