//! The ring of a running Gloo rank, by itself. Some versions leave `state` at `scheduled`, so only
//! `retired` shows an entry's end.

use rankwarden_protocol::{Collective, DataType, Lane, Op, Position, Signature, Unfinished};

use super::{Dump, DumpError, DumpReader, Entry};

/// A position carries at most this many collectives as its history.
const HISTORY: usize = 128;

impl Dump {
    /// Reads a dump.
    pub fn from_json(json: &[u8]) -> Result<Self, DumpError> {
        DumpReader::default().read(json)
    }

    /// Leaves out the records before this one, which are of groups that have been destroyed.
    pub fn since(mut self, first_record: u64) -> Self {
        self.entries.retain(|entry| entry.record >= first_record);
        Self { first_record, ..self }
    }

    /// Whether all that the rank issued has finished.
    pub fn is_at_rest(&self) -> bool {
        self.entries.iter().all(|entry| entry.retired)
    }

    /// The rank's position in the group of this name; `None` if the ring has moved past it.
    pub fn position(&self, group: &str) -> Option<Position> {
        let group = self.groups.iter().position(|known| known.name.as_deref() == Some(group));
        let entries: Vec<_> =
            self.entries.iter().filter(|e| Some(e.group) == group && !e.is_p2p).collect();
        let wrapped = self.entries.first().is_some_and(|entry| entry.record > self.first_record);
        if entries.is_empty() && wrapped {
            return None;
        }
        let lane = entries.last().map(|entry| collective(entry)).map(|last| Lane {
            issued: last.seq + 1,
            last: Some(last.signature),
            ..Lane::default()
        });
        let oldest = entries.iter().find(|entry| !entry.retired);
        let recent = &entries[entries.len().saturating_sub(HISTORY)..];
        Some(Position {
            lanes: lane.into_iter().collect(),
            unfinished: oldest
                .map_or(Unfinished::Nothing, |entry| Unfinished::Oldest(collective(entry))),
            peers: None,
            history: Some(recent.iter().map(|entry| collective(entry)).collect()),
            ..Position::default()
        })
    }
}

/// No other rank's ring is at hand to tell a legal difference from a fault, so this keeps only
/// what must be equal to the letter.
fn collective(entry: &Entry) -> Collective {
    let op = entry.name.op;
    let reduces = matches!(op, Op::AllReduce | Op::Reduce);
    let count = if reduces || op == Op::Broadcast { entry.input } else { 0 };
    let data_type = if reduces { entry.data_type } else { DataType::Other };
    Collective {
        seq: entry.seq.saturating_sub(1),
        signature: Signature { op, count, data_type, root: None },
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
            Dump::from_json(b"{}").unwrap_err().to_string().contains("not a flight recorder dump")
        );
    }
}
