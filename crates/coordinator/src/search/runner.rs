//! Carries a [`Search`] out: turns its tests into orders, and reports into its results.
//!
//! Tests change nothing, so none of this is stored. A new coordinator begins the search again.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use rankwarden_protocol::{
    Measurement, PairTest, Slot, TestId, TestResult, format_duration, truncate,
};

use super::{Conclusion, Pair, Search};
use crate::slots::SlotReport;
use crate::timing::RECONNECT;
use crate::view::View;

/// One test may take this share of the time for the whole search.
const TESTS_IN_TIMEOUT: u32 = 6;
/// Once others have ended, it may take this many times as long as they did, or else [`LEAST_LIMIT`].
const USUAL_FACTOR: u32 = 5;
const LEAST_LIMIT: Duration = Duration::from_secs(15);
const MAX_DETAIL: usize = 200;

#[derive(Debug)]
pub struct Runner {
    search: Search,
    running: Vec<RunningTest>,
    orders: BTreeMap<Slot, PairTest>,
    /// How long the tests with a measurement took, sorted.
    durations: Vec<Duration>,
    /// That of the latest test.
    serial: u32,
    began: Duration,
}

#[derive(Debug)]
struct RunningTest {
    id: TestId,
    ordered_at: Duration,
    /// Since when both slots have reported that they run it.
    running_since: Option<Duration>,
}

impl Runner {
    pub fn new(slots: Vec<(Slot, String)>, view: &View) -> Self {
        let earlier = slots.iter().filter_map(|(slot, _)| view.any_report(*slot)?.test.as_ref());
        Self {
            serial: earlier.map(|test| test.id.serial).max().unwrap_or(0),
            search: Search::new(slots),
            running: Vec::new(),
            orders: BTreeMap::new(),
            durations: Vec::new(),
            began: view.now.monotonic,
        }
    }

    pub fn order(&self, slot: Slot) -> Option<PairTest> {
        self.orders.get(&slot).copied()
    }

    pub fn round(&self) -> u32 {
        self.search.round()
    }

    /// Collects results and starts further tests. Returns whether the search is over.
    pub fn advance(&mut self, view: &View) -> bool {
        let (now, timeout) = (view.now.monotonic, view.config.policy.node_check.timeout);
        let longest = timeout / TESTS_IN_TIMEOUT;
        let usual = self.durations.get(self.durations.len() / 2);
        let limit = usual.map_or(longest, |it| (*it * USUAL_FACTOR).max(LEAST_LIMIT).min(longest));
        for mut test in std::mem::take(&mut self.running) {
            let Some(result) = test.result(view, limit) else {
                self.running.push(test);
                continue;
            };
            if matches!(result, TestResult::Measured(_)) {
                let took = now.saturating_sub(test.ordered_at);
                self.durations.insert(self.durations.partition_point(|it| *it < took), took);
            }
            test.id.slots.iter().for_each(|slot| _ = self.orders.remove(slot));
            self.search.finish_test(test.id.slots, result);
        }
        if now.saturating_sub(self.began) >= timeout {
            return true;
        }
        for pair in self.search.start_tests() {
            self.start(pair, view, longest + RECONNECT);
        }
        self.search.is_idle()
    }

    pub fn conclude(self) -> Conclusion {
        self.search.conclude()
    }

    /// A test that has no address gets no orders, and so ends as skipped.
    fn start(&mut self, slots: Pair, view: &View, timeout: Duration) {
        self.serial = self.serial.saturating_add(1);
        let id = TestId { serial: self.serial, slots };
        self.running.push(RunningTest { id, ordered_at: view.now.monotonic, running_since: None });
        let Some(master) = view.any_report(slots[0]).and_then(SlotReport::offered_address) else {
            return;
        };
        let order = |master: SocketAddr, index| PairTest {
            id,
            master,
            index,
            gpus: view.config.gpus_per_slot.max(view.config.ranks_per_slot),
            timeout,
        };
        self.orders.insert(slots[1], order(master, 1));
        self.orders.insert(slots[0], order(master, 0));
    }
}

impl RunningTest {
    /// A test counts against the hardware only if both slots are known to have run it.
    fn result(&mut self, view: &View, limit: Duration) -> Option<TestResult> {
        let now = view.now.monotonic;
        let reported = self.id.slots.map(|slot| {
            let report = view.any_report(slot)?;
            let test = report.test.as_ref().filter(|it| it.id == self.id)?;
            (test.result.is_some() || report.is_fresh(now)).then_some(test.result.as_ref())
        });
        let [Some(first), Some(second)] = reported else {
            let waited = now.saturating_sub(self.ordered_at);
            let patience = RECONNECT + self.running_since.map_or(Duration::ZERO, |_| limit);
            return (waited > patience)
                .then(|| TestResult::Skipped("an agent did not report".into()));
        };
        let since = *self.running_since.get_or_insert(now);
        let short = |why: &String| truncate(why.trim_end_matches('.'), MAX_DETAIL);
        use TestResult::{GpuFailed, Measured, NetworkFailed, Skipped};
        match (first, second) {
            (Some(Skipped(why)), _) | (_, Some(Skipped(why))) => Some(Skipped(short(why))),
            (Some(GpuFailed(why)), _) | (_, Some(GpuFailed(why))) => Some(GpuFailed(short(why))),
            (Some(Measured(first)), Some(Measured(second))) => Some(Measured(merge(first, second))),
            // The other slot may yet say that it was skipped, or that its GPU is the cause.
            (None, _) | (_, None) if now.saturating_sub(since) < limit => None,
            (Some(NetworkFailed(why)), _) | (_, Some(NetworkFailed(why))) => {
                Some(NetworkFailed(short(why)))
            }
            _ => Some(NetworkFailed(format!(
                "the test did not finish within {}",
                format_duration(limit)
            ))),
        }
    }
}

/// The slot that came later to the all-reduce has measured it without a wait.
fn merge(first: &Measurement, second: &Measurement) -> Measurement {
    let of_both =
        |speed: fn(&Measurement) -> Option<f64>| speed(first).into_iter().chain(speed(second));
    let mut models = [&first.hardware, &second.hardware].map(|it| truncate(it, MAX_DETAIL));
    models.sort();
    Measurement {
        hardware: models.join("+"),
        on_nccl: first.on_nccl && second.on_nccl,
        all_reduce: of_both(|it| it.all_reduce).reduce(f64::max),
        compute: of_both(|it| it.compute).reduce(f64::min),
    }
}
