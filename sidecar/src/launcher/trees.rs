//! Which processes belong to which rank.

use std::collections::BTreeMap;

use rankwarden_protocol::Rank;

use super::output::Output;
use super::procfs::Table;
use crate::link::Location;

/// Where the processes of an attempt are to be found.
#[derive(Clone, Default)]
pub struct Trees {
    pub ranks: BTreeMap<Rank, Tree>,
    /// Every rank polls the rendezvous store on this port, which is not work.
    pub master_port: u16,
}

#[derive(Clone, Default)]
pub struct Tree {
    /// The rank is below one of these: reapers, or in an attached pod its parent.
    pub roots: Vec<u32>,
    pub location: Location,
    pub output: Output,
    /// The command's output, if that is not the rank's. It may be passing the rank's on.
    pub shared_output: Option<Output>,
}

impl Tree {
    fn all(&self, table: &Table) -> Vec<u32> {
        self.roots.iter().flat_map(|root| table.below(*root)).collect()
    }

    /// The first process of a registered rank that runs.
    fn pid(&self) -> Option<u32> {
        match self.location {
            Location::Registered { pid, .. } => pid,
            Location::Command | Location::Supervised(_) => None,
        }
    }
}

impl Trees {
    pub fn table(&self) -> Table {
        Table::under(self.ranks.values().flat_map(|tree| &tree.roots).copied())
    }

    /// The processes that are the rank's for certain.
    pub fn own(&self, tree: &Tree, table: &Table) -> Vec<u32> {
        let all = tree.all(table);
        if let Location::Supervised(_) = tree.location {
            return all;
        }
        let Some(first) = tree.pid().filter(|pid| all.contains(pid)) else { return Vec::new() };
        let mut own = table.with_descendants(first);
        // Under Lightning, rank 0 is the parent of the others.
        for other in self.ranks.values().filter_map(Tree::pid) {
            if other != first && own.contains(&other) {
                let theirs = table.with_descendants(other);
                own.retain(|pid| !theirs.contains(pid));
            }
        }
        own
    }

    /// The processes whose work may be the rank's: a daemon or a driver could be working for any rank.
    /// `None` for a rank that runs out of sight, as in a container of its own.
    pub fn working_for(&self, tree: &Tree, table: &Table) -> Option<Vec<u32>> {
        let (mut all, own) = (tree.all(table), self.own(tree, table));
        // An inspector may have fallen to a rank.
        all.retain(|pid| *pid != std::process::id());
        let Location::Registered { pid: Some(_), by_launcher, .. } = tree.location else {
            return Some(all);
        };
        let first = *own.first()?;
        let of_ranks: Vec<_> = self.ranks.values().flat_map(|tree| self.own(tree, table)).collect();
        // A launcher only polls, and is charged with the work of every rank that it has reaped.
        let is_launcher = |pid: u32| by_launcher && table.below(pid).contains(&first);
        all.retain(|pid| own.contains(pid) || !(of_ranks.contains(pid) || is_launcher(*pid)));
        Some(all)
    }
}
