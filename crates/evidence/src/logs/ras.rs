//! Replies of NCCL's RAS, in JSON and in text.
//!
//! RAS numbers ranks within each communicator. The largest one is taken as the whole job, and a
//! process's rank in it as its global rank.

use std::collections::{BTreeMap, HashMap};

use rankwarden_protocol::{Clue, Fact, MAX_RANKS, Op, Rank, name_ranks, sorted_ranks};
use serde::Deserialize;

use super::pattern::{count, number, regex};

#[derive(Debug, Default)]
pub struct Reply {
    source: String,
    pub world_size: u32,
    pub clues: Vec<Clue>,
    /// Text names only the ranks that stand out.
    pub is_complete: bool,
}

impl Reply {
    /// A reply in which no rank stands out shows a job that runs.
    pub fn into_clues(self) -> Vec<Clue> {
        let (source, text) = (self.source, "RAS reports no rank that is missing or behind".into());
        let healthy = Clue { source, text, fact: Fact::Working, ..Clue::default() };
        if self.clues.is_empty() && self.world_size > 0 { vec![healthy] } else { self.clues }
    }
}

#[derive(Deserialize)]
struct RasDocument {
    communicators: Vec<RasCommunicator>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct RasCommunicator {
    hash: String,
    size: u32,
    ranks: Vec<RasMember>,
    missing_ranks: Vec<RasMember>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct RasMember {
    rank: Rank,
    host: String,
    pid: u32,
    nvml_dev: i32,
    status: RasStatus,
    collective_counts: BTreeMap<String, u64>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct RasStatus {
    unresponsive: bool,
    considered_dead: bool,
}

pub fn is_reply(head: &str) -> bool {
    regex!(r#"(?m)^(?:OK)?(?:\{\s*"nccl_version"|NCCL version [^\n]* compiled with CUDA)"#)
        .is_match(head)
}

pub fn parse(source: &str, reply: &str) -> Result<Reply, serde_json::Error> {
    let mut parsed = match reply.find('{') {
        Some(start) if reply.contains("\"nccl_version\"") => json(&reply[start..])?,
        _ => text(reply),
    };
    parsed.clues.iter_mut().for_each(|clue| clue.source = source.into());
    Ok(Reply { source: source.into(), ..parsed })
}

fn json(reply: &str) -> Result<Reply, serde_json::Error> {
    // 2.28.7 and 2.28.9 leave out a comma.
    let repaired = regex!(r#"("nvml_dev": *-?\d+)(\s*")"#).replace_all(reply, "$1,$2");
    let comms =
        RasDocument::deserialize(&mut serde_json::Deserializer::from_str(&repaired))?.communicators;
    let key = |member: &RasMember| (member.host.clone(), member.pid, member.nvml_dev);
    let largest =
        comms.iter().rev().filter(|comm| comm.size <= MAX_RANKS).max_by_key(|comm| comm.size);
    let members = largest.iter().flat_map(|comm| comm.ranks.iter().chain(&comm.missing_ranks));
    let mut global: HashMap<_, _> = members.map(|member| (key(member), member.rank)).collect();
    if comms.iter().flat_map(|comm| &comm.ranks).any(|member| !global.contains_key(&key(member))) {
        global.clear();
    }
    let ranks = |members: &[&RasMember]| {
        sorted_ranks(members.iter().filter_map(|it| global.get(&key(it)).copied()))
    };
    let mut clues = Vec::new();
    let missing: BTreeMap<_, _> =
        comms.iter().flat_map(|it| &it.missing_ranks).map(|it| (key(it), it)).collect();
    for member in missing.values().filter(|it| it.status.unresponsive || it.status.considered_dead)
    {
        let ranks = ranks(&[member]);
        clues.push(unresponsive(ranks, member.pid, &member.host, member.status.considered_dead));
    }
    for comm in &comms {
        for name in comm.ranks.iter().take(1).flat_map(|it| it.collective_counts.keys()).take(32) {
            let launched =
                |member: &RasMember| member.collective_counts.get(name).copied().unwrap_or(0);
            let most = comm.ranks.iter().map(launched).max().unwrap_or(0);
            let (ahead, late): (Vec<_>, Vec<_>) =
                comm.ranks.iter().partition(|it| launched(it) == most);
            if !late.is_empty() {
                clues.push(behind(&comm.hash, name, most, ranks(&late), ranks(&ahead)));
            }
        }
    }
    let world_size = largest.filter(|_| !global.is_empty()).map_or(0, |comm| comm.size);
    Ok(Reply { world_size, clues, is_complete: true, ..Reply::default() })
}

/// One paragraph of counts: each count with the ranks that are named for it.
#[derive(Default)]
struct Counts {
    op: String,
    named: BTreeMap<u64, Vec<Rank>>,
}

fn text(reply: &str) -> Reply {
    let row = |pattern: &regex::Regex| count(pattern, reply);
    let world_size =
        row(regex!(r"\(total\)\s+\(total\)\s+\d+\s+\S+\s+\S+\s+\d+\s+(\d+)")).unwrap_or(0);
    let groups = regex!(r"(?m)^ *(\d+) +\d+ +\d+ +\S+ +(\d+) +\d+ +[A-Z]").captures_iter(reply);
    let sizes: HashMap<u32, u32> =
        groups.filter_map(|it| number(&it, 1).zip(number(&it, 2))).collect();
    let mut clues: Vec<Clue> = Vec::new();
    let (mut comm, mut is_world, mut is_incomplete) = (String::new(), false, false);
    let mut counts = Counts::default();
    for line in reply.lines().map(str::trim).chain([""]) {
        let named = regex!(r"Rank (\d+) .*managed by process (\d+) on node (\S+)").captures(line);
        let rank =
            named.as_ref().and_then(|it| number(it, 1)).filter(|it| is_world && *it < world_size);
        if let Some(found) = regex!(r"^#(\d+)-\d+ \((\w+)\) (\w+)").captures(line) {
            is_world = number(&found, 1).and_then(|group| sizes.get(&group)) == Some(&world_size);
            (comm, is_incomplete) = (found[2].into(), &found[3] == "INCOMPLETE");
        } else if let Some(found) = regex!(r"different (\w+) operation counts").captures(line) {
            counts = Counts { op: found[1].into(), ..Counts::default() };
        } else if let Some(found) = regex!(r"launched (?:up to operation (\d+)|any)").captures(line)
        {
            counts.named.entry(number(&found, 1).unwrap_or(0)).or_default().extend(rank);
        } else if line.is_empty() {
            let clue = std::mem::take(&mut counts).clue(&comm, world_size);
            clues.extend(clue.filter(|_| clues.len() < 256));
        } else if let Some(found) = named.filter(|_| is_incomplete) {
            let (pid, dead) = (number(&found, 2).unwrap_or(0), reply.contains("\nDEAD"));
            clues.push(unresponsive(rank.into_iter().collect(), pid, &found[3], dead));
        }
    }
    Reply { world_size, clues, is_complete: false, ..Reply::default() }
}

impl Counts {
    /// The ranks of a count for which none is named are the rest of the job.
    fn clue(mut self, comm: &str, world_size: u32) -> Option<Clue> {
        let named = sorted_ranks(self.named.values().flatten().copied());
        let mut unnamed: Vec<_> =
            self.named.values_mut().filter(|ranks| ranks.is_empty()).collect();
        match &mut unnamed[..] {
            [] => {}
            [rest] if !named.is_empty() => {
                rest.extend((0..world_size).filter(|it| named.binary_search(it).is_err()))
            }
            _ => self.named.values_mut().for_each(Vec::clear),
        }
        let (most, ahead) = self.named.pop_last()?;
        let late = sorted_ranks(self.named.into_values().flatten());
        Some(behind(comm, &self.op, most, late, sorted_ranks(ahead)))
    }
}

fn unresponsive(ranks: Vec<Rank>, pid: u32, host: &str, dead: bool) -> Clue {
    let state = if dead { "is considered dead" } else { "does not answer" };
    let text = format!("process {pid} on {host} {state}");
    Clue { text, fact: Fact::Unresponsive { dead }, ranks, ..Clue::default() }
}

fn behind(comm: &str, name: &str, most: u64, ranks: Vec<Rank>, peers: Vec<Rank>) -> Clue {
    let op = match name {
        "AllReduce" => Op::AllReduce,
        "Broadcast" => Op::Broadcast,
        "Reduce" => Op::Reduce,
        "AllGather" => Op::AllGather,
        "ReduceScatter" => Op::ReduceScatter,
        _ => Op::Other,
    };
    let comm = comm.trim_start_matches("0x").to_owned();
    let who = if ranks.is_empty() { "some ranks".into() } else { name_ranks(&ranks) };
    let text = format!("in communicator {comm}, {name} #{most} was launched, but not by {who}");
    Clue { text, fact: Fact::Behind { comm, op }, ranks, peers, ..Clue::default() }
}
