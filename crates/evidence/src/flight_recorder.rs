//! PyTorch's flight recorder: a ring of a rank's latest collectives, in its JSON form.

use rankwarden_protocol::{Collective, DataType, Lane, Op, Position, Signature, Unfinished};
use serde::Deserialize;

/// A position carries at most this many collectives as its history.
const HISTORY: usize = 128;

/// One rank's ring.
#[derive(Debug, Deserialize)]
pub struct Dump {
    #[serde(rename = "version")]
    _version: String,
    /// Oldest first; left out when empty.
    #[serde(default)]
    entries: Vec<Entry>,
    /// The record at which the groups of interest begin.
    #[serde(skip)]
    first_record: u64,
}

/// Why a dump could not be read.
#[derive(Debug, thiserror::Error)]
#[error("not a flight recorder dump in JSON: {0}")]
pub struct DumpError(#[from] serde_json::Error);

#[derive(Debug, Deserialize)]
struct Entry {
    record_id: u64,
    /// Name and description.
    process_group: (String, String),
    /// From 1. Sends and receives repeat the number of the collective before them.
    collective_seq_id: u64,
    #[serde(default)]
    is_p2p: bool,
    /// Such as `gloo:all_reduce`.
    profiling_name: String,
    #[serde(default)]
    input_sizes: Vec<Vec<u64>>,
    #[serde(default)]
    input_dtypes: Vec<String>,
    /// Gloo leaves `state` at `scheduled` in some versions, so only this shows the end.
    retired: bool,
}

impl Dump {
    /// Reads a dump.
    pub fn from_json(json: &[u8]) -> Result<Self, DumpError> {
        Ok(serde_json::from_slice(json)?)
    }

    /// Leaves out the records before this one, which are of groups that have been destroyed.
    pub fn since(mut self, first_record: u64) -> Self {
        self.entries.retain(|entry| entry.record_id >= first_record);
        Self { first_record, ..self }
    }

    /// Whether all that the rank issued has finished.
    pub fn is_at_rest(&self) -> bool {
        self.entries.iter().all(|entry| entry.retired)
    }

    /// The rank's position in the group of this name; `None` if the ring has moved past it.
    pub fn position(&self, group: &str) -> Option<Position> {
        let entries: Vec<_> =
            self.entries.iter().filter(|e| e.process_group.0 == group && !e.is_p2p).collect();
        let wrapped = self.entries.first().is_some_and(|entry| entry.record_id > self.first_record);
        if entries.is_empty() && wrapped {
            return None;
        }
        let last = entries.last().map(|entry| entry.collective());
        let lane = last.map(|last| Lane {
            issued: last.seq + 1,
            last: Some(last.signature),
            ..Lane::default()
        });
        let oldest = entries.iter().find(|entry| !entry.retired);
        let recent = &entries[entries.len().saturating_sub(HISTORY)..];
        Some(Position {
            lanes: lane.into_iter().collect(),
            unfinished: oldest
                .map_or(Unfinished::Nothing, |entry| Unfinished::Oldest(entry.collective())),
            peers: None,
            history: Some(recent.iter().map(|entry| entry.collective()).collect()),
            ..Position::default()
        })
    }
}

impl Entry {
    /// Keeps only what all ranks must agree on: sizes may rightly differ in the other operations.
    fn collective(&self) -> Collective {
        let op = operation(&self.profiling_name);
        let reduces = matches!(op, Op::AllReduce | Op::Reduce);
        let elements = self
            .input_sizes
            .iter()
            .map(|shape| shape.iter().fold(1u64, |n, d| n.saturating_mul(*d)));
        let count =
            if reduces || op == Op::Broadcast { elements.fold(0, u64::saturating_add) } else { 0 };
        let data_type = self
            .input_dtypes
            .first()
            .filter(|_| reduces)
            .map_or(DataType::Other, |name| data_type(name));
        Collective {
            seq: self.collective_seq_id.saturating_sub(1),
            signature: Signature { op, count, data_type, root: None },
        }
    }
}

fn operation(profiling_name: &str) -> Op {
    let name = profiling_name.rsplit(':').next().unwrap_or_default().replace('_', "");
    let known = [
        ("barrier", Op::Barrier),
        ("allreduce", Op::AllReduce),
        ("allgather", Op::AllGather),
        ("reducescatter", Op::ReduceScatter),
        ("alltoall", Op::AllToAll),
        ("broadcast", Op::Broadcast),
        ("reduce", Op::Reduce),
        ("gather", Op::Gather),
        ("scatter", Op::Scatter),
    ];
    known.into_iter().find(|(word, _)| name.contains(word)).map_or(Op::Other, |(_, op)| op)
}

fn data_type(name: &str) -> DataType {
    match name {
        "Float" => DataType::F32,
        "BFloat16" => DataType::Bf16,
        "Half" => DataType::F16,
        "Double" => DataType::F64,
        "Long" => DataType::I64,
        "Int" => DataType::I32,
        "Char" => DataType::I8,
        "Byte" => DataType::U8,
        _ => DataType::Other,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn entry(record: u64, group: &str, seq: u64, name: &str, retired: bool) -> Value {
        json!({"record_id": record, "process_group": [group, "undefined"], "collective_seq_id": seq,
               "profiling_name": name, "is_p2p": name.contains("send"), "input_sizes": [[4, 8]],
               "input_dtypes": ["Float"], "retired": retired, "state": "scheduled"})
    }

    fn dump(entries: &[Value]) -> Dump {
        Dump::from_json(json!({"version": "2.10", "entries": entries}).to_string().as_bytes())
            .unwrap()
    }

    #[test]
    fn the_oldest_unretired_collective_is_the_unfinished_one() {
        let dump = dump(&[
            entry(0, "0", 1, "gloo:all_reduce", true),
            entry(1, "0", 1, "gloo:send 0->1", true),
            entry(2, "0", 2, "gloo:all_reduce", false),
            entry(3, "0", 3, "gloo:all_to_all_single", false),
        ]);
        let position = dump.position("0").unwrap();
        let Unfinished::Oldest(oldest) = position.unfinished else { panic!("{position:?}") };
        assert_eq!((oldest.seq, oldest.signature.to_string()), (1, "all-reduce of 32 f32".into()));
        assert_eq!(position.issued(None), 3);
        assert_eq!(position.lanes[0].last.unwrap().to_string(), "all-to-all");
        assert!(!dump.is_at_rest());
    }

    #[test]
    fn a_group_without_entries_is_at_its_start_unless_the_ring_has_wrapped() {
        assert_eq!(
            dump(&[entry(0, "0", 1, "gloo:barrier", true)]).position("1").unwrap().issued(None),
            0
        );
        assert_eq!(dump(&[entry(9, "0", 9, "gloo:barrier", true)]).position("1"), None);
    }

    #[test]
    fn other_json_is_refused() {
        assert!(
            Dump::from_json(b"{}").unwrap_err().to_string().contains("missing field `version`")
        );
    }
}
