//! Whether a rank that runs no collectives is working or just sitting there.
//!
//! The thresholds lie above what a sleeping process does (a poll, a log line, a keep-alive) and far
//! below a checkpoint. Threads and children that were there while the job was healthy, such as a metrics
//! logger, go on when the rank hangs. So what they do counts only if it is heavy or lasts. In doubt a
//! rank is busy, which can only delay a restart.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::link::{Thread, Usage, Work};

/// A rank is measured this often, once it has been quiet for as long.
pub const PERIOD: Duration = Duration::from_secs(1);
const OVERDUE: Duration = Duration::from_millis(2500);

const FOREGROUND: Rates = Rates { cpu: 0.1, written: KIB, read: 256. * KIB, tcp: 16. * KIB };
/// In the background, this much counts once it has gone on for `LASTING` measurements,
const BACKGROUND: Rates = Rates { written: 64. * KIB, ..FOREGROUND };
const LASTING: u32 = 3;
/// and this much at once.
const HEAVY: Rates = Rates { cpu: 0.5, written: 1024. * KIB, read: 4096. * KIB, tcp: 256. * KIB };
const KIB: f64 = 1024.;

/// A thread is in the background if it began this long before the last collective, which is seen late.
const BACKGROUND_AGE: Duration = Duration::from_secs(1);
/// If it has also been awake for this share of its life, it polls, as NVSHMEM's proxy does.
const POLLING_SHARE: f64 = 0.8;

/// Cores, and bytes a second.
#[derive(Clone, Copy, Debug)]
struct Rates {
    cpu: f64,
    written: f64,
    read: f64,
    tcp: f64,
}

impl Rates {
    fn of(usage: Usage, tcp: u64, period: Duration) -> Self {
        let [cpu, written, read, tcp] =
            [usage.cpu.as_secs_f64(), usage.written as f64, usage.read as f64, tcp as f64]
                .map(|amount| amount / period.as_secs_f64());
        Self { cpu, written, read, tcp }
    }

    fn moves_data(self, least: Self) -> bool {
        self.written >= least.written || self.read >= least.read || self.tcp >= least.tcp
    }
}

/// What else is known of the rank that is measured.
#[derive(Clone, Copy, Debug, Default)]
pub struct Context<'a> {
    /// The processes that communicate, and the one that was started.
    pub own: &'a [u32],
    /// The threads that train, where the Python shim tells them.
    pub trainers: &'a [u32],
    /// Time since its last collective; `None` if it has run none.
    pub quiet: Option<Duration>,
    /// Whether its main thread spins in a CUDA synchronisation that does not return.
    pub waits_for_gpu: bool,
}

/// A rank's activity since its last collective.
#[derive(Debug, Default)]
pub struct Activity {
    /// See [`RankEvidence`](rankwarden_protocol::RankEvidence) for these three.
    pub idle: Duration,
    pub silent: Duration,
    pub inactive: Duration,
    /// Time since it moved data through files or sockets.
    pub no_data: Duration,
    pub stopped: Option<Duration>,
    pub is_traced: bool,
    /// Whether a main thread used the CPU in the last period.
    pub is_main_running: bool,
    /// Bytes that it wrote or sent in the last period.
    pub saved: u64,
    last: Option<Work>,
    since_measured: Duration,
    background: BTreeSet<u32>,
    polling: BTreeSet<u32>,
    /// Measurements in a row in which the background has computed, and has moved data.
    streaks: [u32; 2],
}

impl Activity {
    pub fn is_due(&self) -> bool {
        self.since_measured >= PERIOD
    }

    /// On an overloaded machine measurements may not come. The rank could then be stopped unseen.
    pub fn is_overdue(&self) -> bool {
        self.since_measured > OVERDUE
    }

    pub fn handles_sigterm(&self) -> bool {
        self.last.as_ref().is_none_or(|work| work.handles_sigterm)
    }

    pub fn wait(&mut self, step: Duration) {
        self.since_measured += step;
        self.stopped = self.stopped.map(|since| since + step);
    }

    /// Notes progress that no measurement shows.
    pub fn restart_clocks(&mut self) {
        (self.idle, self.silent, self.inactive, self.no_data) = Default::default();
    }

    /// Takes a measurement. The rank counts as stopped if one of its own processes is.
    pub fn measure(&mut self, work: Work, context: Context) {
        let period = std::mem::take(&mut self.since_measured).max(PERIOD / 10);
        let is_own = |pid: &u32| context.own.contains(pid);
        // A rank that is stopped when first measured counts as stopped since its last collective.
        let since = if self.last.is_none() { period } else { Duration::ZERO };
        self.stopped = work.stopped.iter().any(is_own).then(|| self.stopped.unwrap_or(since));
        self.is_traced = work.traced.iter().any(is_own);
        match self.last.take() {
            Some(last) => self.compare(&last, &work, period, context),
            None => self.find_background(&work, context),
        }
        self.last = Some(work);
    }

    fn find_background(&mut self, work: &Work, context: Context) {
        let Context { own, trainers, quiet: Some(quiet), .. } = context else { return };
        for thread in work.threads.iter().filter(|it| it.age > quiet + BACKGROUND_AGE) {
            if own.contains(&thread.id) || trainers.contains(&thread.id) {
                continue;
            }
            self.background.insert(thread.id);
            // A data loader's worker can be as busy, and is a process of its own.
            let may_poll = !trainers.is_empty() && own.contains(&thread.process);
            if may_poll && thread.awake >= thread.age.mul_f64(POLLING_SHARE) {
                self.polling.insert(thread.id);
            }
        }
    }

    fn compare(&mut self, last: &Work, work: &Work, period: Duration, context: Context) {
        // A thread that is seen only once counts as background: it may be a logger's `nvidia-smi`.
        let before = |now: &Thread| last.threads.iter().find(|it| it.id == now.id);
        let pairs: Vec<_> =
            work.threads.iter().filter_map(|now| Some((before(now)?, now))).collect();
        let sum = |select: &dyn Fn(u32) -> bool| {
            let selected = pairs.iter().filter(|(_, now)| select(now.id));
            let usage = selected.clone().map(|(then, now)| now.usage.minus(then.usage));
            // One long write, or a starved CPU, moves no counter.
            let is_runnable = selected.clone().any(|(then, now)| then.runnable && now.runnable);
            let has_woken =
                selected.clone().any(|(then, now)| now.awake > then.awake || now.awake.is_zero());
            (usage.fold(Usage::default(), Usage::plus), is_runnable, has_woken)
        };
        let is_main = |id| context.own.contains(&id);
        let is_front = |id| !self.background.contains(&id);
        let (front, _, front_has_woken) = sum(&is_front);
        let (main, is_main_runnable, _) = sum(&is_main);
        let (computing, is_runnable, _) =
            sum(&|id| is_front(id) && !(context.waits_for_gpu && is_main(id)));
        let (_, is_back_runnable, _) = sum(&|id| !is_front(id) && !self.polling.contains(&id));
        let polled = Usage { cpu: sum(&|id| self.polling.contains(&id)).0.cpu, ..Usage::default() };

        let printed =
            Usage { written: work.printed.saturating_sub(last.printed), ..Usage::default() };
        let sent = work.sent.saturating_sub(last.sent);
        let tcp = sent + work.received.saturating_sub(last.received);
        let total = work.total.minus(last.total);
        let back = Rates::of(total.minus(front).minus(polled).minus(printed), tcp, period);
        // A socket's traffic cannot be traced to a thread.
        let front_tcp = if front_has_woken { tcp } else { 0 };
        let front =
            Rates::of(Usage { cpu: computing.cpu, ..front }.minus(printed), front_tcp, period);
        let goes_on = [back.cpu >= BACKGROUND.cpu || is_back_runnable, back.moves_data(BACKGROUND)];
        for (streak, goes_on) in self.streaks.iter_mut().zip(goes_on) {
            *streak = if goes_on { *streak + 1 } else { 0 };
        }

        let computed = front.cpu >= FOREGROUND.cpu
            || is_runnable
            || back.cpu >= HEAVY.cpu
            || self.streaks[0] >= LASTING;
        // A rank cannot help a slow reader of its output.
        let moved_data = work.held_up
            || front.moves_data(FOREGROUND)
            || back.moves_data(HEAVY)
            || self.streaks[1] >= LASTING;
        let has_printed = printed.written > 0;
        self.is_main_running = is_main_runnable || main.cpu >= period.mul_f64(FOREGROUND.cpu);
        self.saved = total.minus(printed).written + sent;
        let is_active =
            computed || self.is_main_running || moved_data || has_printed || work.uses_gpu;
        for (clock, is_reset) in [
            (&mut self.idle, computed || moved_data),
            (&mut self.silent, moved_data || has_printed),
            (&mut self.inactive, is_active),
            (&mut self.no_data, moved_data),
        ] {
            *clock = if is_reset { Duration::ZERO } else { *clock + period };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MAIN: u32 = 7;
    /// Threads of the main process: one from before the last collective, one that has never slept,
    /// and one that was started since, but before that collective was seen. The worker is a process
    /// that has never slept.
    const LOGGER: u32 = 8;
    const PROXY: u32 = 9;
    const NEW: u32 = 10;
    const WORKER: u32 = 11;

    const fn cpu(millis: u64) -> Usage {
        Usage { cpu: Duration::from_millis(millis), written: 0, read: 0 }
    }

    const fn writes(written: u64) -> Usage {
        Usage { cpu: Duration::from_millis(1), written, read: 0 }
    }

    fn start() -> Work {
        let thread = |(id, age, awake)| Thread {
            id,
            process: if id == WORKER { WORKER } else { MAIN },
            age: Duration::from_millis(age),
            awake: Duration::from_millis(awake),
            ..Thread::default()
        };
        let threads = [
            (MAIN, 9000, 9000),
            (LOGGER, 9000, 9),
            (PROXY, 9000, 8900),
            (NEW, 1500, 1500),
            (WORKER, 9000, 9000),
        ];
        Work { threads: threads.map(thread).into(), ..Work::default() }
    }

    /// Measures four periods, in each of which `change` has happened.
    fn after(waits_for_gpu: bool, change: impl Fn(&mut Work, u32)) -> Activity {
        let context =
            Context { own: &[MAIN], trainers: &[MAIN], quiet: Some(PERIOD), waits_for_gpu };
        let (mut activity, mut work) = (Activity::default(), start());
        for period in 0..5 {
            activity.wait(PERIOD);
            activity.measure(work.clone(), context);
            change(&mut work, period);
        }
        activity
    }

    fn spend(work: &mut Work, id: u32, usage: Usage) {
        work.total = work.total.plus(usage);
        for thread in work.threads.iter_mut().filter(|it| it.id == id) {
            (thread.usage, thread.awake) = (thread.usage.plus(usage), thread.awake + usage.cpu);
        }
    }

    #[test]
    fn what_also_ran_in_the_healthy_job_is_work_only_if_it_is_heavy_or_lasts() {
        for (case, id, usage, is_steady, is_work) in [
            ("polling a file", MAIN, Usage { read: 4096, ..cpu(20) }, true, false),
            ("computing", MAIN, cpu(900), false, true),
            ("writing", MAIN, writes(8192), false, true),
            ("loading", MAIN, Usage { read: 1 << 20, ..cpu(1) }, false, true),
            ("a new thread writes", NEW, writes(8192), false, true),
            ("a new thread computes", NEW, cpu(1000), true, true),
            ("metrics", LOGGER, writes(8192), true, false),
            ("a burst of metrics", LOGGER, Usage { written: 200_000, ..cpu(300) }, false, false),
            ("a logger's short-lived child", 99, cpu(300), false, false),
            ("a slow upload", LOGGER, writes(200_000), true, true),
            ("an asynchronous checkpoint", LOGGER, writes(8 << 20), false, true),
            ("a thread of a pool computes", LOGGER, cpu(300), true, true),
            ("a spinning proxy", PROXY, cpu(1000), true, false),
            ("a data loader's worker", WORKER, cpu(1000), true, true),
        ] {
            let activity = after(false, |work, period| {
                if is_steady || period == 3 {
                    spend(work, id, usage);
                }
            });
            assert_eq!(
                (activity.idle.is_zero(), activity.inactive.is_zero()),
                (is_work, is_work),
                "{case}"
            );
        }
    }

    #[test]
    fn output_a_gpu_and_a_cuda_wait_are_activity_but_no_work() {
        let prints = after(false, |work, _| {
            spend(work, MAIN, writes(8192));
            work.printed += 8192;
        });
        assert!(prints.silent.is_zero());
        let uses_gpu = after(false, |work, _| work.uses_gpu = true);
        let spins = after(true, |work, _| spend(work, MAIN, cpu(1000)));
        for activity in [prints, uses_gpu, spins] {
            assert_eq!((activity.idle, activity.inactive), (4 * PERIOD, Duration::ZERO));
        }
    }

    #[test]
    fn a_burst_of_traffic_is_work_only_if_the_trainer_is_awake() {
        for (id, is_work) in [(MAIN, true), (LOGGER, false)] {
            let activity = after(false, |work, period| {
                spend(work, id, cpu(1));
                work.sent += if period == 3 { 50_000 } else { 0 };
            });
            assert_eq!(activity.idle.is_zero(), is_work);
        }
    }

    #[test]
    fn the_time_before_the_first_measurement_counts_as_stopped_and_no_later_one() {
        let context = Context { own: &[MAIN], ..Context::default() };
        for (stopped, want) in [
            ([MAIN, MAIN], Some(2 * PERIOD)),
            ([WORKER, MAIN], Some(Duration::ZERO)),
            ([WORKER, WORKER], None),
        ] {
            let mut activity = Activity::default();
            for pid in stopped {
                activity.wait(PERIOD);
                activity.measure(Work { stopped: vec![pid], ..Work::default() }, context);
            }
            assert_eq!(activity.stopped, want);
        }
    }

    #[test]
    fn a_measurement_is_overdue_only_well_after_it_is_due() {
        let mut activity = Activity::default();
        activity.wait(2 * PERIOD);
        assert!(activity.is_due() && !activity.is_overdue());
        activity.wait(PERIOD);
        assert!(activity.is_overdue());
        activity.measure(Work::default(), Context::default());
        assert!(!activity.is_overdue());
    }
}
