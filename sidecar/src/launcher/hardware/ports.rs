//! RDMA ports that go down. Their counters have no times, so they are read often enough to give one.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use tokio::sync::oneshot::Receiver;
use tokio::sync::oneshot::error::TryRecvError;
use tokio::time::timeout;

use super::history::{Event, History};
use crate::{detached, files_in};

const READ_EVERY: Duration = Duration::from_secs(5);
/// A port's counters come from its firmware, which may be what is broken.
const DEADLINE: Duration = Duration::from_millis(300);

/// How often each port, such as `mlx5_0/1`, has gone down.
type Counts = BTreeMap<String, u32>;

#[derive(Default)]
pub struct Ports {
    root: PathBuf,
    /// When the latest read began.
    read_at: Option<Instant>,
    /// A read that has not ended. There is only one, so a port that hangs costs only one thread.
    reading: Option<(Instant, Receiver<Counts>)>,
    /// Each port's latest count, and when that was read.
    counts: BTreeMap<String, (u32, Instant)>,
    downs: History<String>,
}

impl Ports {
    pub fn new(root: PathBuf) -> Self {
        Self { root, ..Self::default() }
    }

    pub fn begin_attempt(&mut self) {
        (self.read_at, self.counts, self.downs) = Default::default();
    }

    pub fn downs(&self) -> impl Iterator<Item = (&String, &Event)> {
        self.downs.events()
    }

    /// Takes in a read that has ended, and begins one if it is time. Only if `is_urgent` does it
    /// read at once and wait for the result.
    pub async fn update(&mut self, is_urgent: bool) {
        if let Some((began, mut result)) = self.reading.take() {
            match result.try_recv() {
                Ok(counts) => self.take_in(began, counts),
                Err(TryRecvError::Empty) => self.reading = Some((began, result)),
                Err(TryRecvError::Closed) => {}
            }
        }
        let is_urgent = is_urgent && !self.counts.is_empty();
        let is_due = self.read_at.is_none_or(|at| at.elapsed() >= READ_EVERY);
        if self.reading.is_some() || !(is_due || is_urgent) {
            return;
        }
        let (began, root) = (*self.read_at.insert(Instant::now()), self.root.clone());
        let mut result = detached(move || read(&root));
        if is_urgent && let Ok(counts) = timeout(DEADLINE, &mut result).await {
            self.take_in(began, counts.unwrap_or_default());
        } else {
            self.reading = Some((began, result));
        }
    }

    /// A port that has gone down gets the time of the read before, which is never too late. So after
    /// a gap in the reads, an old event cannot pass for a new one.
    fn take_in(&mut self, at: Instant, counts: Counts) {
        for (port, count) in counts {
            if let Some((before, read_at)) = self.counts.insert(port.clone(), (count, at))
                && count > before
            {
                self.downs.record(port, read_at, count - before);
            }
        }
    }
}

fn read(root: &Path) -> Counts {
    let ports = files_in(root).flat_map(|device| files_in(&device.join("ports")));
    let count = |port: PathBuf| {
        let times = std::fs::read_to_string(port.join("counters/link_downed")).ok()?;
        let name = port.strip_prefix(root).ok()?.to_string_lossy().replace("/ports/", "/");
        Some((name, times.trim().parse().ok()?))
    };
    ports.filter_map(count).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn downs(ports: &Ports, now: Instant) -> Vec<(&str, u32, u64)> {
        let age = |event: &Event| event.age(now).latest.as_secs();
        ports.downs().map(|(port, event)| (port.as_str(), event.times, age(event))).collect()
    }

    #[test]
    fn a_port_that_went_down_gets_the_time_of_the_read_before() {
        let (mut ports, start) = (Ports::new(PathBuf::new()), Instant::now());
        let second = |number| start + Duration::from_secs(number);
        // The counter is reset at 1000, and cannot be read at 2000.
        for (at, count) in
            [(0, Some(7)), (5, Some(7)), (10, Some(9)), (1000, Some(0)), (2000, None)]
        {
            ports.take_in(
                second(at),
                count.map(|count| ("a/1".into(), count)).into_iter().collect(),
            );
        }
        ports.take_in(second(3000), [("a/1".into(), 1), ("new/1".into(), 4)].into());
        assert_eq!(downs(&ports, second(3000)), [("a/1", 2, 2995), ("a/1", 1, 2000)]);
    }

    /// Updates, as the agent's requests do, until no read is under way.
    async fn settle(ports: &mut Ports, is_urgent: bool) -> Vec<u32> {
        ports.update(is_urgent).await;
        while ports.reading.is_some() {
            tokio::time::sleep(Duration::from_millis(1)).await;
            ports.update(false).await;
        }
        ports.downs().map(|(_, event)| event.times).collect()
    }

    #[tokio::test]
    async fn ports_are_read_now_and_then_and_on_demand_and_count_only_for_their_attempt() {
        let root = tempfile::tempdir().unwrap();
        let counters = root.path().join("mlx5_0/ports/1/counters");
        std::fs::create_dir_all(&counters).unwrap();
        let set = |times: &str| std::fs::write(counters.join("link_downed"), times).unwrap();
        let mut ports = Ports::new(root.path().into());
        set("7\n");
        assert!(settle(&mut ports, false).await.is_empty());
        set("8\n");
        assert!(settle(&mut ports, false).await.is_empty());
        ports.read_at = Some(Instant::now() - READ_EVERY);
        assert_eq!(settle(&mut ports, false).await, [1]);
        set("10\n");
        assert_eq!(settle(&mut ports, true).await, [3]);
        assert_eq!(downs(&ports, Instant::now())[0].0, "mlx5_0/1");
        set("11\n");
        ports.begin_attempt();
        assert!(settle(&mut ports, true).await.is_empty());
    }
}
