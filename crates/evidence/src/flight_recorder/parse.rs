//! Parses the layouts of PyTorch 2.2 to 2.16. Their keys tell them apart; `version` does not.

use std::collections::HashMap;

use rankwarden_protocol::{DataType, Frame, MAX_RANKS, Rank};

use super::entry::{Entry, EntryState, Name, data_type};
use super::{Dump, Group, Members, PgStatus, Reason};
use crate::pickle::{Node, Value};
use crate::secrets::truncate;

/// The innermost frames of a call that are kept, and the most bytes of any name.
const MAX_FRAMES: usize = 32;
const MAX_NAME: usize = 256;

pub fn dump(root: Node) -> Result<Dump, Reason> {
    // PyTorch 2.2 writes the entries alone.
    let is_bare = matches!(root.value, Value::List(_));
    let entries = if is_bare { root } else { root.get("entries") };
    let has = |node: Node, key| node.get(key).value != Value::None;
    let is_dump = match entries.items().next() {
        Some(first) => has(first, "profiling_name"),
        None if is_bare => true,
        None => has(root, "pg_config") || has(root, "pg_status") || is_only_versions(root),
    };
    if !is_dump {
        return Err(Reason::Foreign);
    }
    let mut parser = DumpParser::default();
    root.get("pg_config").pairs().for_each(|(key, config)| parser.configure(key, config));
    parser.dump.entries.reserve(entries.items().len());
    for (at, node) in entries.items().enumerate() {
        let entry = parser.entry(at, node).ok_or(Reason::Entry(at))?;
        parser.dump.entries.push(entry);
    }
    let statuses = root.get("pg_status").pairs().filter_map(|(key, status)| {
        Some(PgStatus {
            pg_id: key.number()?,
            enqueued: status.get("last_enqueued_collective").number(),
            completed: status.get("last_completed_collective").number(),
        })
    });
    let rank = root.get("rankwarden").get("rank").number();
    let frames = entries.items().next_back().into_iter().flat_map(|e| e.get("frames").items());
    Ok(Dump {
        rank: rank.filter(|rank| *rank < MAX_RANKS.into()).map(|rank| rank as Rank),
        backend: parser.dump.entries.last().and_then(|entry| entry.name.backend),
        statuses: statuses.collect(),
        last_call: frames.take(MAX_FRAMES).map(frame).collect(),
        ..parser.dump
    })
}

/// A ring that nothing was ever put in.
fn is_only_versions(root: Node) -> bool {
    let is_known = |key: &str| key.ends_with("version") || key == "entries";
    root.get("version").text().is_some()
        && root.pairs().all(|(key, _)| key.text().is_some_and(is_known))
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum EntryKey<'a> {
    Name(&'a str),
    PgId(u64),
}

#[derive(Default)]
struct DumpParser<'a> {
    dump: Dump,
    groups: HashMap<EntryKey<'a>, usize>,
    names: HashMap<&'a str, Name>,
}

impl<'a> DumpParser<'a> {
    fn configure(&mut self, key: Node<'a>, config: Node<'a>) {
        let is_old = matches!(config.value, Value::List(_));
        let ranks = if is_old { config } else { config.get("ranks") };
        let members = match ranks.text() {
            Some(text) => Members::parse(text),
            None => Members::new(ranks.items().map(Node::number)),
        };
        self.dump.world_size = self.dump.world_size.max(members.as_ref().map_or(0, Members::end));
        // Gloo in PyTorch 2.13 files every group under the empty name.
        let key = if is_old {
            key.number().map(EntryKey::PgId)
        } else {
            key.text().filter(|name| !name.is_empty()).map(EntryKey::Name)
        };
        if let Some(key) = key {
            let at = self.group(key, config.get("desc").text());
            self.dump.groups[at].members = members;
        }
    }

    fn group(&mut self, key: EntryKey<'a>, description: Option<&str>) -> usize {
        *self.groups.entry(key).or_insert_with(|| {
            let (name, pg_id) = match key {
                EntryKey::Name(name) => (Some(truncate(name, MAX_NAME)), None),
                EntryKey::PgId(pg_id) => (None, Some(pg_id)),
            };
            let description = truncate(description.unwrap_or_default(), MAX_NAME);
            self.dump.groups.push(Group { name, description, members: None, pg_id });
            self.dump.groups.len() - 1
        })
    }

    fn entry(&mut self, at: usize, node: Node<'a>) -> Option<Entry> {
        let mut entry = Entry { record: at as u64, ..Entry::default() };
        let (mut group, mut seq, mut name) = (None, None, None);
        // JSON has 0 for a time that is not known.
        let time = |node: Node| node.number().filter(|time| *time > 0);
        for (key, value) in node.pairs() {
            match key.text().unwrap_or_default() {
                "record_id" => entry.record = value.number().unwrap_or(entry.record),
                "pg_id" => entry.pg_id = value.number(),
                "process_group" => group = Some(value),
                "collective_seq_id" | "seq_id" => seq = value.number(),
                "p2p_seq_id" => entry.p2p_seq = value.number().unwrap_or(0),
                "op_id" => entry.op_id = value.number(),
                "is_p2p" => entry.is_p2p = value.is_true(),
                "profiling_name" => name = value.text(),
                "input_sizes" => entry.input = elements(value),
                "output_sizes" => entry.output = elements(value),
                "input_dtypes" => {
                    let first = value.items().next().and_then(Node::text);
                    entry.data_type = first.map_or(DataType::Other, data_type);
                }
                "state" => {
                    entry.state = match value.text() {
                        Some("completed") => EntryState::Completed,
                        Some("started") => EntryState::Started,
                        _ => EntryState::Scheduled,
                    }
                }
                "retired" => entry.retired = value.is_true(),
                "time_created_ns" => entry.created = value.number().unwrap_or(0),
                "timeout_ms" => entry.timeout = time(value).map(|ms| ms.saturating_mul(1_000_000)),
                "time_created_us" => {
                    entry.created = value.number().unwrap_or(0).saturating_mul(1000);
                }
                "time_discovered_started_ns" => entry.started = time(value),
                "time_discovered_completed_ns" => entry.completed = time(value),
                "duration_ms" => entry.duration = value.float().map(|ms| (ms * 1e6) as u64),
                _ => {}
            }
        }
        let name = name?;
        entry.seq = seq?;
        entry.name = *self.names.entry(name).or_insert_with(|| Name::parse(name));
        entry.is_p2p |= entry.name.op.is_point_to_point();
        let mut names = group.into_iter().flat_map(Node::items).filter_map(Node::text);
        let key = names.next().map(EntryKey::Name).or(entry.pg_id.map(EntryKey::PgId))?;
        entry.group = self.group(key, names.next());
        self.dump.groups[entry.group].pg_id = entry.pg_id;
        Some(entry)
    }
}

/// 0, which fits any size, if a dimension cannot be read.
fn elements(shapes: Node) -> u64 {
    let of = |shape: Node| shape.items().try_fold(1, |all, it| it.number()?.checked_mul(all));
    shapes.items().try_fold(0, |sum, shape| of(shape)?.checked_add(sum)).unwrap_or(0)
}

pub fn frame(node: Node) -> Frame {
    let text = |key| truncate(node.get(key).text().unwrap_or_default(), MAX_NAME);
    let line = node.get("line").number().and_then(|line| line.try_into().ok()).unwrap_or(0);
    Frame { file: text("filename"), line, function: text("name"), code: None }
}
