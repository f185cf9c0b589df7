//! Which processes belong to which rank.

use std::collections::BTreeMap;

use rankwarden_protocol::Rank;

use super::output::Output;
use super::procfs::Table;

/// Where the processes of an attempt are to be found.
#[derive(Clone, Default)]
pub struct Trees {
    pub ranks: BTreeMap<Rank, Tree>,
    /// Every rank polls the rendezvous store on this port, which is not work.
    pub master_port: u16,
}

#[derive(Clone)]
pub struct Tree {
    pub reaper: u32,
    pub output: Output,
    /// Under an inner launcher, whose reaper all ranks share: the rank's first process if it has
    /// one, and the launcher's output.
    pub inner: Option<(Option<u32>, Output)>,
}

impl Tree {
    /// The processes that are the rank's for certain.
    pub fn own(&self, table: &Table) -> Vec<u32> {
        let kept = table.below(self.reaper);
        let Some((first, _)) = &self.inner else { return kept };
        let first = first.filter(|pid| kept.contains(pid));
        first.into_iter().flat_map(|pid| [pid].into_iter().chain(table.below(pid))).collect()
    }
}

impl Trees {
    /// The processes whose work may be the rank's. Under an inner launcher a daemon could be any
    /// rank's, and a rank without a process stands for the whole command.
    pub fn working_for(&self, tree: &Tree, table: &Table) -> Vec<u32> {
        let (mut kept, own) = (table.below(tree.reaper), tree.own(table));
        // An inspector may have fallen to a rank.
        kept.retain(|pid| *pid != std::process::id());
        if tree.inner.is_none() || own.is_empty() {
            return kept;
        }
        let of_ranks: Vec<_> = self.ranks.values().flat_map(|tree| tree.own(table)).collect();
        // A launcher is charged with the work of every rank that it has reaped.
        let is_above = |pid: u32| table.below(pid).contains(&own[0]);
        kept.retain(|pid| own.contains(pid) || !(of_ranks.contains(pid) || is_above(*pid)));
        kept
    }
}
