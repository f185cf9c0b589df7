//! Turns what NVML has said into clues about the ranks of the present attempt.

use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use rankwarden_evidence::logs::{Rules, lost_gpu_clue};
use rankwarden_protocol::{Clue, Rank};

use super::history::History;
use super::nvml::{self, Readings};
use super::owners::{GpuOwners, GpuVisibility};
use crate::launcher::procfs::Table;
use crate::launcher::trees::Trees;
use crate::{detached, lock};

/// The inode of the host's process namespace, which the kernel calls `PROC_PID_INIT_INO`.
const HOST_PID_NAMESPACE: u64 = 0xEFFF_FFFC;

pub struct Gpus {
    shared: Arc<Mutex<Readings>>,
    rules: Option<Arc<Rules>>,
    visibility: GpuVisibility,
    /// When the attempt began.
    began: Instant,
    owners: GpuOwners,
    /// The version of the readings that `owners` has taken in.
    version: Option<u64>,
}

impl Gpus {
    pub fn watch(rules: Option<Arc<Rules>>) -> Self {
        let shared = Arc::<Mutex<Readings>>::default();
        let (theirs, began) = (shared.clone(), Instant::now());
        drop(detached(move || nvml::listen(&theirs, began)));
        let namespace = std::fs::metadata("/proc/self/ns/pid");
        let visibility = GpuVisibility {
            is_host: namespace.is_ok_and(|it| it.ino() == HOST_PID_NAMESPACE),
            visible: std::env::var("CUDA_VISIBLE_DEVICES").ok(),
        };
        Self { shared, rules, visibility, began, owners: GpuOwners::default(), version: None }
    }

    pub fn begin_attempt(&mut self) {
        lock(&self.shared).xids = History::default();
        (self.began, self.owners, self.version) = (Instant::now(), GpuOwners::default(), None);
    }

    /// `has_failed` tells whether a rank has.
    pub fn clues(&mut self, trees: &Trees, has_failed: bool) -> Vec<Clue> {
        let readings = lock(&self.shared).clone();
        if self.version.replace(readings.version) != Some(readings.version)
            && readings.gpus.iter().any(|gpu| !gpu.users.is_empty())
        {
            let table = Table::read();
            let processes = trees.ranks.iter().map(|(rank, tree)| (*rank, trees.own(tree, &table)));
            self.owners.update(&readings.gpus, &processes.collect::<Vec<_>>());
        }
        let ranks: Vec<_> = trees.ranks.keys().copied().collect();
        let owners = self.owners.of_each(&readings.gpus, &ranks, &self.visibility);
        // A job that runs without a GPU that was lost before it began has no need of it.
        let since = (!has_failed).then_some(self.began);
        clues(&readings, &owners, self.rules.as_deref(), since, Instant::now())
    }
}

/// GPUs that were lost before `since` are left out.
fn clues(
    readings: &Readings,
    owners: &[Vec<Rank>],
    rules: Option<&Rules>,
    since: Option<Instant>,
    now: Instant,
) -> Vec<Clue> {
    let mut clues = Vec::new();
    for (index, (gpu, ranks)) in readings.gpus.iter().zip(owners).enumerate() {
        for ((_, xid), event) in readings.xids.events().filter(|((of, _), _)| *of == index) {
            let clue = |rank: &Rank| Clue {
                age: Some(event.age(now)),
                ..rules.unwrap_or_else(|| Rules::builtin()).xid_clue(*rank, *xid, &gpu.name)
            };
            clues.extend(ranks.iter().map(clue));
        }
        if gpu.lost_at.is_some_and(|at| since.is_none_or(|since| at >= since)) {
            clues.extend(ranks.iter().map(|rank| lost_gpu_clue(*rank, &gpu.name)));
        }
    }
    clues
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::launcher::hardware::nvml::Gpu;

    #[test]
    fn xids_have_their_age_and_an_earlier_loss_counts_only_when_asked_for() {
        let start = Instant::now();
        let second = |number| start + Duration::from_secs(number);
        let gpu = |name: &str, lost_at| Gpu { name: name.into(), users: Vec::new(), lost_at };
        let gpus =
            vec![gpu("a", Some(start)), gpu("b", Some(second(20))), gpu("c", Some(second(20)))];
        let mut readings = Readings { gpus, ..Readings::default() };
        readings.xids.record((1, 74), second(15), 1);
        readings.xids.record((2, 79), second(15), 1);
        let found = |since| {
            let all = clues(&readings, &[vec![8], vec![9], vec![]], None, since, second(60));
            let gist = |it: Clue| (it.ranks[0], it.text, it.age.map(|age| age.latest.as_secs()));
            all.into_iter().map(gist).collect::<Vec<_>>()
        };
        let lost = |rank, name| (rank, format!("NVML reports that GPU {name} is lost"), None);
        let xid = || (9, "Xid 74 on b".to_string(), Some(45));
        assert_eq!(found(Some(second(10))), [xid(), lost(9, "b")]);
        assert_eq!(found(None), [lost(8, "a"), xid(), lost(9, "b")]);
    }
}
