//! What groups are called.

use std::collections::HashMap;

use rankwarden_protocol::{Case, CommState, Rank, rank_ranges};

use crate::text::{NAME, clean};

/// Names groups as verdicts do: by the program's name, or else by their ranks, or else by their id.
pub struct Names<'a> {
    unnamed: HashMap<&'a str, String>,
}

impl<'a> Names<'a> {
    pub fn of(case: &'a Case) -> Self {
        let mut members: HashMap<&str, (u32, Vec<Rank>)> = HashMap::new();
        for rank in &case.ranks {
            for comm in rank.comms.iter().filter(|comm| comm.name.is_none()) {
                members.entry(&comm.id).or_insert((comm.size, Vec::new())).1.push(rank.rank);
            }
        }
        let whole = members.into_iter().filter(|(_, (size, ranks))| ranks.len() == *size as usize);
        let names = whole.map(|(id, (_, ranks))| (id, format!("[{}]", rank_ranges(&ranks))));
        Self { unnamed: names.collect() }
    }

    /// As the verdict would give it.
    pub fn raw<'b>(&'b self, comm: &'b CommState) -> &'b str {
        comm.name.as_ref().or(self.unnamed.get(comm.id.as_str())).unwrap_or(&comm.id)
    }

    /// Fit to be shown.
    pub fn shown(&self, comm: &CommState) -> String {
        clean(self.raw(comm), NAME)
    }
}
