//! Dumps made to order, in PyTorch's JSON form.

// Each test file uses a part.
#![allow(dead_code)]

use std::collections::BTreeMap;
use std::fs;
use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;
use rankwarden_analysis::{Analysis, Error, Options, analyze};
use rankwarden_protocol::{Cause, Position, Rank};
use serde_json::{Value, json};

pub type Files = Vec<(String, Vec<u8>)>;

/// One rank's recorder, as NCCL's first backend fills it.
#[derive(Clone)]
pub struct Ring {
    pub dump: Value,
    /// By group: its `pg_id`, and its collectives and exchanges so far.
    groups: BTreeMap<String, (usize, u64, u64)>,
}

impl Ring {
    pub fn new(world_size: u32) -> Self {
        let dump = json!({"version": "2.10", "pg_config": {}, "pg_status": {}, "entries": []});
        Self { dump, groups: BTreeMap::new() }.group("0", &Vec::from_iter(0..world_size))
    }

    pub fn group(mut self, name: &str, ranks: &[Rank]) -> Self {
        let desc = if name == "0" { "default_pg" } else { "undefined" };
        self.dump["pg_config"][name] =
            json!({"name": name, "desc": desc, "ranks": format!("{ranks:?}")});
        self.groups.insert(name.into(), (self.groups.len(), 0, 0));
        self
    }

    /// Adds `count` finished all-reduces.
    pub fn steps(self, group: &str, count: usize) -> Self {
        (0..count).fold(self, |ring, _| ring.done(group, "all_reduce"))
    }

    pub fn done(self, group: &str, name: &str) -> Self {
        self.add(group, name, true, true)
    }

    pub fn open(self, group: &str, name: &str) -> Self {
        self.add(group, name, true, false)
    }

    /// A batch, in which only the closing entry gets a state.
    pub fn batch(mut self, group: &str, names: &[&str], is_done: bool) -> Self {
        for (at, name) in names.iter().enumerate() {
            self = self.add(group, name, at == 0, false);
        }
        self.add(group, "coalesced", false, is_done)
    }

    /// Sets a field of the last entry.
    pub fn with(mut self, key: &str, value: Value) -> Self {
        self.entries().last_mut().unwrap()[key] = value;
        self
    }

    pub fn each(mut self, change: impl FnMut(&mut Value)) -> Self {
        self.entries().iter_mut().for_each(change);
        self
    }

    pub fn wrapped(mut self, size: usize) -> Self {
        let lost = self.entries().len().saturating_sub(size);
        self.entries().drain(..lost);
        self
    }

    pub fn only_active(mut self) -> Self {
        self.entries().retain(|entry| entry["state"] != "completed");
        self
    }

    pub fn entries(&mut self) -> &mut Vec<Value> {
        self.dump["entries"].as_array_mut().unwrap()
    }

    pub fn bytes(&self) -> Vec<u8> {
        self.dump.to_string().into_bytes()
    }

    fn add(mut self, group: &str, name: &str, is_next: bool, is_done: bool) -> Self {
        let is_p2p = name.starts_with("send") || name.starts_with("recv");
        let record = self.entries().len();
        let in_exchange = is_p2p || (!is_next && self.entries()[record - 1]["is_p2p"] == true);
        let (pg_id, seq, p2p_seq) = self.groups.get_mut(group).unwrap();
        *(if is_p2p { &mut *p2p_seq } else { &mut *seq }) += u64::from(is_next);
        let number = if in_exchange { *p2p_seq } else { *seq }.to_string();
        let status = &mut self.dump["pg_status"][pg_id.to_string()];
        status["last_enqueued_collective"] = json!(number);
        if is_done {
            status["last_completed_collective"] = json!(number);
        }
        let entry = json!({
            "record_id": record, "pg_id": pg_id, "op_id": *seq + *p2p_seq,
            "process_group": [group, self.dump["pg_config"][group]["desc"]],
            "collective_seq_id": seq, "p2p_seq_id": p2p_seq, "is_p2p": is_p2p,
            "profiling_name": format!("nccl:{name}"),
            "input_sizes": [[4, 8]], "output_sizes": [[4, 8]], "input_dtypes": ["Float"],
            "state": if is_done { "completed" } else { "scheduled" }, "retired": is_done,
            "time_created_ns": 1_000_000 * (record + 1),
            "time_discovered_started_ns": 0, "time_discovered_completed_ns": 0,
        });
        self.entries().push(entry);
        self
    }
}

/// Four ranks, of which one has not joined the sixth all-reduce.
pub fn without(absent: Rank) -> impl Fn(Rank) -> Ring {
    move |rank| {
        let ring = Ring::new(4).steps("0", 5);
        if rank == absent { ring } else { ring.open("0", "all_reduce") }
    }
}

/// The dumps of four ranks.
pub fn dumps(name: impl Fn(Rank) -> String, ring: impl Fn(Rank) -> Ring) -> Files {
    (0..4).map(|rank| (name(rank), ring(rank).bytes())).collect()
}

pub fn usual(rank: Rank) -> String {
    format!("nccl_trace_rank_{rank}")
}

pub fn job(ring: impl Fn(Rank) -> Ring) -> Analysis {
    folder(&dumps(usual, ring)).unwrap()
}

pub fn folder(files: &Files) -> Result<Analysis, Error> {
    analyze(&[write(files).path().into()], &Options::default())
}

pub fn write(files: &Files) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    for (name, bytes) in files {
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, bytes).unwrap();
    }
    folder
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut gzip = GzEncoder::new(Vec::new(), Compression::default());
    gzip.write_all(bytes).unwrap();
    gzip.finish().unwrap()
}

pub fn tar(files: &Files) -> Vec<u8> {
    let mut tar = tar::Builder::new(Vec::new());
    for (name, bytes) in files {
        let mut header = tar::Header::new_gnu();
        header.set_size(bytes.len() as u64);
        tar.append_data(&mut header, name, &bytes[..]).unwrap();
    }
    tar.into_inner().unwrap()
}

pub fn blame(analysis: &Analysis) -> (Cause, Vec<Rank>) {
    (analysis.verdict.cause, analysis.verdict.culprit_ranks.clone())
}

pub fn position<'a>(analysis: &'a Analysis, rank: usize, id: &str) -> Option<&'a Position> {
    analysis.case.ranks[rank].comms.iter().find(|comm| comm.id == id).unwrap().position.as_ref()
}

#[track_caller]
pub fn assert_warns(analysis: &Analysis, text: &str) {
    let warnings = &analysis.warnings;
    assert!(warnings.iter().any(|warning| warning.contains(text)), "no {text:?} in {warnings:#?}");
}
