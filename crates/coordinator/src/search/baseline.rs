//! How fast a healthy pair is, and so which tests count as slow.

use std::collections::BTreeMap;

use rankwarden_protocol::{Cause, Measurement, TestResult};

/// A link at half its rate is slow.
const NCCL_FACTOR: f64 = 1.7;
/// The speed of TCP also depends on what else the CPUs do.
const TCP_FACTOR: f64 = 4.0;
/// Healthy GPUs of one model differ by up to a fifth.
const COMPUTE_FACTOR: f64 = 1.5;
/// With fewer nodes, a single slow one can be in most of the tests.
const NODES_FOR_MEDIAN: usize = 10;

/// Why a test was not passed.
#[derive(Clone, Debug, PartialEq)]
pub struct Fault {
    /// `GpuFault`, `Link` or `Straggler`.
    pub cause: Cause,
    pub detail: String,
}

/// The usual speeds, by the hardware and whether NCCL was used.
#[derive(Debug, Default)]
pub struct Baseline(BTreeMap<(String, bool), Measurement>);

impl Baseline {
    pub fn of<'a>(results: impl Iterator<Item = &'a TestResult>, nodes: usize) -> Self {
        let mut groups: BTreeMap<_, Vec<&Measurement>> = BTreeMap::new();
        for result in results {
            if let TestResult::Measured(measured) = result {
                groups.entry(key(measured)).or_default().push(measured);
            }
        }
        let share = if nodes < NODES_FOR_MEDIAN { 4 } else { 2 };
        let usual = |group: &[&Measurement], speed: fn(&Measurement) -> Option<f64>| {
            let mut speeds: Vec<_> = group.iter().filter_map(|it| speed(it)).collect();
            speeds.sort_by(|a, b| b.total_cmp(a));
            speeds.get(speeds.len().saturating_sub(1) / share).copied()
        };
        let speeds = |group: Vec<&Measurement>| Measurement {
            all_reduce: usual(&group, |it| it.all_reduce),
            compute: usual(&group, |it| it.compute),
            ..Measurement::default()
        };
        Self(groups.into_iter().map(|(key, group)| (key, speeds(group))).collect())
    }

    pub fn fault_in(&self, result: &TestResult) -> Option<Fault> {
        let (cause, detail) = match result {
            TestResult::Measured(measured) => (Cause::Straggler, self.slowness(measured)?),
            TestResult::GpuFailed(why) => (Cause::GpuFault, why.clone()),
            TestResult::NetworkFailed(why) => (Cause::Link, why.clone()),
            TestResult::Skipped(_) => return None,
        };
        Some(Fault { cause, detail })
    }

    /// A sentence about the usual speed, after a space. Empty unless all tests were alike.
    pub fn describe(&self) -> String {
        match Vec::from_iter(&self.0)[..] {
            [((_, on_nccl), Measurement { all_reduce: Some(speed), .. })] => {
                let transport = if *on_nccl { "NCCL" } else { "TCP" };
                format!(" Their all-reduces ran at about {} on {transport}.", format_speed(*speed))
            }
            _ => String::new(),
        }
    }

    fn slowness(&self, measured: &Measurement) -> Option<String> {
        let usual = self.0.get(&key(measured))?;
        let below = |speed: Option<f64>, usual: Option<f64>, factor: f64| {
            speed.zip(usual).filter(|(speed, usual)| speed * factor < *usual)
        };
        if let Some((speed, usual)) = below(measured.compute, usual.compute, COMPUTE_FACTOR) {
            let percent = 100. * speed / usual;
            return Some(format!("a GPU computed at {percent:.0} % of the usual speed"));
        }
        let factor = if measured.on_nccl { NCCL_FACTOR } else { TCP_FACTOR };
        let (speed, usual) = below(measured.all_reduce, usual.all_reduce, factor)?;
        let [speed, usual] = [speed, usual].map(format_speed);
        Some(format!("the all-reduce ran at {speed}, and at {usual} between other nodes"))
    }
}

fn format_speed(bytes_a_second: f64) -> String {
    match bytes_a_second {
        ..1e9 => format!("{:.1} MB/s", bytes_a_second / 1e6),
        _ => format!("{:.1} GB/s", bytes_a_second / 1e9),
    }
}

fn key(measured: &Measurement) -> (String, bool) {
    (measured.hardware.clone(), measured.on_nccl)
}
