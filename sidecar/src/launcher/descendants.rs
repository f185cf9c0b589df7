//! The processes below a reaper: which of them a stop covers, and how they are signalled.

use rustix::process::{self, Pid, Signal};
use serde::{Deserialize, Serialize};

use super::procfs::{self, Table};

/// The start of the name that the shim gives the process with PyTorch's store.
const STORE: &str = "rankwarden-stor";

/// What a stop neither ends nor waits for.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Spared {
    #[default]
    Nothing,
    /// PyTorch's store, which ends by itself. The next attempt has another port.
    Store,
    /// What torchrun leaves running: all but the process group of a rank that still ran. These
    /// processes of the ranks are stopped wherever they are.
    AllBut(Vec<u32>),
}

pub struct Descendants {
    rank: Pid,
    /// Whether the rank is in the reaper's process group, to share its terminal.
    shares_group: bool,
    /// Once the rank's group has been empty, its number may be anyone's.
    has_group: bool,
    signalled_groups: Vec<Pid>,
    pub spared: Spared,
}

impl Descendants {
    pub fn new(rank: Pid, shares_group: bool) -> Self {
        let (signalled_groups, spared) = Default::default();
        Self { rank, shares_group, has_group: true, signalled_groups, spared }
    }

    /// Call whenever children have been reaped.
    pub fn refresh(&mut self) {
        self.has_group = self.has_group
            && (self.shares_group || process::test_kill_process_group(self.rank).is_ok());
    }

    /// The reaper's children, if the stop covers none of them.
    pub fn if_all_spared(&self) -> Option<Vec<u32>> {
        let table = match self.spared {
            Spared::Nothing => return None,
            // Only the reaper reaps its own children, so the kernel's list of them is exact.
            Spared::Store => Table::under([std::process::id()]),
            Spared::AllBut(_) => Table::read(),
        };
        let children = table.children(std::process::id());
        children.iter().all(|child| self.is_spared(&table, *child)).then(|| children.to_vec())
    }

    /// Signals the rank's process group and, once that is empty, the groups of those left over.
    /// A wrapper such as timeout(1) puts the trainer into a group of its own. Each gets it once.
    pub fn stop(&mut self, signal: Signal) {
        let groups = if !self.shares_group && self.covers_ranks_group() {
            vec![self.rank]
        } else {
            let groups = self.covered_groups();
            if groups.contains(&self.group()) { vec![self.group()] } else { groups }
        };
        for group in groups {
            if !self.signalled_groups.contains(&group) {
                self.signalled_groups.push(group);
                // A stopped process takes no signal but SIGKILL until it is continued.
                signal_group(group, signal);
                signal_group(group, Signal::CONT);
            }
        }
    }

    pub fn kill_ranks_group(&self) {
        if self.has_group {
            signal_group(self.group(), Signal::KILL);
        }
    }

    /// Kills what the stop covers. Repeat it, as their children fall to the reaper.
    pub fn kill(&mut self) {
        if self.covers_ranks_group() {
            self.kill_ranks_group();
            self.signalled_groups.extend(Some(self.group()).filter(|it| !self.was_signalled(*it)));
        }
        let table = (self.spared != Spared::Nothing).then(Table::read);
        procfs::kill_children(|child| table.as_ref().is_some_and(|it| self.is_spared(it, child)));
    }

    /// The store, which has a group of its own, may be all that is left to stop.
    fn covers_ranks_group(&self) -> bool {
        let may_be_spared = matches!(self.spared, Spared::AllBut(_));
        self.has_group && (!may_be_spared || self.covered_groups().contains(&self.group()))
    }

    fn covered_groups(&self) -> Vec<Pid> {
        let table = Table::read();
        let children = table.children(std::process::id()).iter();
        let covered = children.filter(|child| !self.is_spared(&table, **child));
        covered.filter_map(|child| group_of(*child)).collect()
    }

    fn group(&self) -> Pid {
        if self.shares_group { process::getpgrp() } else { self.rank }
    }

    fn was_signalled(&self, group: Pid) -> bool {
        self.signalled_groups.contains(&group)
    }

    fn is_spared(&self, table: &Table, child: u32) -> bool {
        let is_store = procfs::name(child).is_some_and(|name| name.starts_with(STORE));
        match &self.spared {
            Spared::Nothing => false,
            Spared::Store => is_store,
            Spared::AllBut(of_ranks) => {
                let is_covered = |pid: &u32| {
                    *pid == self.rank.as_raw_pid() as u32
                        || of_ranks.contains(pid)
                        || group_of(*pid).is_some_and(|group| self.was_signalled(group))
                };
                !is_store && !table.with_descendants(child).iter().any(is_covered)
            }
        }
    }
}

fn group_of(pid: u32) -> Option<Pid> {
    process::getpgid(Some(Pid::from_raw(pid as i32)?)).ok()
}

/// The reaper's own group also holds the launcher. Any other holds only the rank's descendants.
fn signal_group(group: Pid, signal: Signal) {
    if group != process::getpgrp() {
        let _ = process::kill_process_group(group, signal);
        return;
    }
    let below = Table::read().below(std::process::id());
    let members = below.into_iter().filter(|pid| group_of(*pid) == Some(group));
    for pid in members.filter_map(|pid| Pid::from_raw(pid as i32)) {
        let _ = process::kill_process(pid, signal);
    }
}
