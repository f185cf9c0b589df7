//! Reads a running rank's position from its own flight recorder ring.

use std::time::Duration;

use rankwarden_protocol::{
    Collective, DataType, Lane, Op, PeerCounts, Position, Signature, Unfinished,
};

use super::entry::{Backend, EntryState};
use super::ring::{Ring, Track};
use super::{Dump, DumpError, DumpReader, Entry};

/// A position carries at most this many collectives as its history.
const HISTORY: usize = 128;

impl Dump {
    /// Reads the dump of a rank that stands still.
    pub fn from_json(json: &[u8]) -> Result<Self, DumpError> {
        let mut dump = DumpReader::default().read(json)?;
        dump.reopen_launching();
        Ok(dump)
    }

    /// An entry is recorded before NCCL is called, and reads as completed until that call returns. A
    /// group's first collective blocks there, to connect its ranks. PyTorch's watchdog, if it runs,
    /// retires what has really completed within a moment.
    fn reopen_launching(&mut self) {
        if let [earlier @ .., last] = &mut self.entries[..]
            && last.name.backend == Some(Backend::Nccl)
            && (last.state, last.retired, last.is_p2p) == (EntryState::Completed, false, false)
            && earlier.iter().any(|entry| entry.retired)
        {
            last.state = EntryState::Scheduled;
        }
    }

    /// Leaves out the records before this one, which are of groups that have been destroyed.
    pub fn since(mut self, first_record: u64) -> Self {
        self.entries.retain(|entry| entry.record >= first_record);
        Self { first_record, ..self }
    }

    /// Takes what has timed out as over. A program on Gloo may catch that error and go on, and from
    /// PyTorch 2.16 the entry stays unfinished.
    ///
    /// Entries are dated by the wall clock, which can jump. So the present is given as the time since
    /// the last of them was made.
    pub fn retire_timed_out(&mut self, since_last: Duration) {
        let last = self.entries.last().map_or(0, |entry| entry.created);
        let now = last.saturating_add(since_last.as_nanos() as u64);
        for entry in &mut self.entries {
            entry.retired |=
                entry.timeout.is_some_and(|it| entry.created.saturating_add(it) <= now);
        }
    }

    /// Whether all that the rank issued on Gloo has finished. Some versions leave `state` at
    /// `scheduled`, so only `retired` shows an entry's end.
    pub fn is_at_rest(&self) -> bool {
        self.entries.iter().all(|entry| entry.retired)
    }

    /// The rank's position in the group of this name; `None` if the ring has moved past it.
    pub fn position(&self, group: &str) -> Option<Position> {
        let group = self.groups.iter().position(|known| known.name.as_deref() == Some(group));
        let is_gloo = self.backend == Some(Backend::Gloo);
        // Gloo's sends and receives have no end in the ring, if they are there at all.
        let is_kept = |entry: &&Entry| Some(entry.group) == group && !(is_gloo && entry.is_p2p);
        let entries: Vec<_> = self.entries.iter().filter(is_kept).collect();
        let first_record = self.entries.first().map_or(0, |entry| entry.record);
        let is_from_start = first_record <= self.first_record;
        if entries.is_empty() && !is_from_start {
            return None;
        }
        if is_gloo {
            return Some(on_gloo(&entries));
        }
        let ring = Ring { first_record, is_gapless: true, is_from_start, completed: None };
        on_nccl(&Track::new(&entries, ring, |_| {}))
    }
}

/// Gloo runs several collectives at once, so any of them may be the first to finish.
fn on_gloo(entries: &[&Entry]) -> Position {
    let collective = |entry: &&Entry| Collective {
        seq: entry.seq.saturating_sub(1),
        signature: comparable(entry.signature()),
    };
    let history: Vec<_> = entries.iter().map(collective).collect();
    let issued = history.last().map_or(0, |last| last.seq + 1);
    position(issued, entries.iter().find(|entry| !entry.retired).map(collective), &history)
}

fn on_nccl(track: &Track) -> Option<Position> {
    if track.exchanges.take_numbers {
        return None;
    }
    let collective = |call| {
        let Collective { seq, signature } = track.collective(call);
        Collective { seq, signature: comparable(signature) }
    };
    let history: Vec<_> = track.calls.iter().map(collective).collect();
    let oldest = track.oldest();
    let mut position = position(track.issued.unwrap_or(0), oldest.map(collective), &history);
    position.order = oldest.map(|call| call.record.into());
    position.peers = unfinished_exchanges(track);
    position.is_outside_exchanges = !track.exchanges.has_unfinished();
    if position.peers.is_none() && oldest.is_none() {
        position.unfinished = Unfinished::Unseen;
    }
    Some(position)
}

fn position(issued: u64, oldest: Option<Collective>, history: &[Collective]) -> Position {
    let last = history.last().filter(|last| last.seq + 1 == issued).map(|last| last.signature);
    let lane = Lane { issued, last, ..Lane::default() };
    Position {
        lanes: (issued > 0).then_some(lane).into_iter().collect(),
        unfinished: oldest.map_or(Unfinished::Nothing, Unfinished::Oldest),
        history: Some(history[history.len().saturating_sub(HISTORY)..].to_vec()),
        ..Position::default()
    }
}

/// Totals do not pair up once any rank's ring has wrapped, so only what is unfinished is counted.
/// `None` if one of those does not name its peer.
fn unfinished_exchanges(track: &Track) -> Option<Vec<PeerCounts>> {
    let mut peers = Vec::new();
    for (peer, tally) in &track.exchanges.by_peer {
        let [sends, receives] = tally.unfinished.each_ref().map(|records| records.len() as u64);
        if sends + receives > 0 {
            let (peer, sending, sent) = ((*peer)?, sends > 0, Some(0));
            peers.push(PeerCounts { peer, sends, receives, sending, sent, queued: [0; 2] });
        }
    }
    Some(peers)
}

/// Without the other ranks' rings, a legal difference looks like a fault. So this keeps only what must
/// be exactly equal. A broadcast only moves bytes, of any type.
fn comparable(signature: Signature) -> Signature {
    let bare = Signature { op: signature.op, ..Signature::default() };
    match (signature.op, signature.bytes()) {
        (Op::AllReduce | Op::Reduce, _) => Signature { root: None, ..signature },
        (Op::Broadcast, Some(count)) => Signature { count, data_type: DataType::I8, ..bare },
        _ => bare,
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
    fn a_collective_is_over_once_its_timeout_has_expired() {
        let mut waiting = entry(0, "0", 1, "gloo:all_reduce", false);
        (waiting["time_created_ns"], waiting["timeout_ms"]) =
            (5_000_000_000u64.into(), 2000.into());
        let mut dump = dump(&[waiting]);
        for (seconds, is_over) in [(1, false), (2, true)] {
            dump.retire_timed_out(Duration::from_secs(seconds));
            assert_eq!(dump.is_at_rest(), is_over);
        }
    }

    /// Entries as PyTorch 2.11 writes them: `(collective number, exchange number, name, finished)`.
    fn nccl(entries: &[(u64, u64, &str, bool)]) -> Option<Position> {
        let complete =
            |(record, &(seq, p2p_seq, name, is_done)): (usize, &(u64, u64, &str, bool))| {
                let mut entry = entry(record as u64, "0", seq, &format!("nccl:{name}"), is_done);
                entry["p2p_seq_id"] = p2p_seq.into();
                entry["state"] = if is_done { "completed" } else { "scheduled" }.into();
                entry
            };
        dump(&entries.iter().enumerate().map(complete).collect::<Vec<_>>()).position("0")
    }

    #[test]
    fn on_nccl_a_batch_has_finished_with_its_last_entry_and_only_open_exchanges_count() {
        let mut entries = vec![
            (1, 0, "all_reduce", true),
            (1, 1, "send 0->1", false),
            (1, 1, "recv 0<-2", false),
            (1, 1, "coalesced", true),
        ];
        let position = nccl(&entries).unwrap();
        assert_eq!((position.issued(None), position.unfinished), (1, Unfinished::Nothing));
        assert_eq!((position.peers, position.is_outside_exchanges), (Some(vec![]), true));

        entries.extend([(1, 2, "recv 0<-2", false), (2, 2, "all_reduce", false)]);
        let position = nccl(&entries).unwrap();
        assert_eq!(position.oldest().map(|it| it.seq), Some(1));
        let counts = position.with_peer(2).unwrap();
        assert_eq!((counts.sends, counts.receives, position.is_outside_exchanges), (0, 1, false));
    }

    #[test]
    fn a_collective_that_blocks_in_its_launch_is_unfinished() {
        let oldest = |retired: [bool; 2]| {
            let mut entries = [(0, 1), (1, 2)].map(|(record, seq)| {
                entry(record, "0", seq, "nccl:all_reduce", retired[record as usize])
            });
            entries.iter_mut().for_each(|entry| entry["state"] = "completed".into());
            dump(&entries).position("0").unwrap().oldest().map(|it| it.seq)
        };
        assert_eq!(oldest([true, false]), Some(1));
        assert_eq!(oldest([true, true]), None);
        // With TORCH_NCCL_BLOCKING_WAIT there is no watchdog.
        assert_eq!(oldest([false, false]), None);
    }

    #[test]
    fn numbers_that_sends_have_used_up_give_no_position() {
        assert_eq!(nccl(&[(1, 0, "all_reduce", true), (2, 1, "send 0->1", true)]), None);
    }

    #[test]
    fn other_json_is_refused() {
        assert!(
            Dump::from_json(b"{}").unwrap_err().to_string().contains("not a flight recorder dump")
        );
    }
}
