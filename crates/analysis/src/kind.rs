//! What a file is, by its first bytes.

use rankwarden_evidence::DumpReader;

/// How much of a file [`FileKind::of`] looks at.
pub const HEAD: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileKind {
    Empty,
    Gzip,
    Tar,
    /// Packed in a format of this name, which is not read.
    Packed(&'static str),
    Pickle,
    /// Anything else, for the readers of text to judge.
    Text,
}

impl FileKind {
    pub fn of(head: &[u8]) -> Self {
        match head {
            [] => Self::Empty,
            [0x1f, 0x8b, ..] => Self::Gzip,
            _ if head.get(257..262) == Some(b"ustar") && head[..257].contains(&0) => Self::Tar,
            [b'P', b'K', 3, 4, ..] => Self::Packed("zip"),
            [0x28, 0xb5, 0x2f, 0xfd, ..] => Self::Packed("zstd"),
            [0xfd, b'7', b'z', b'X', b'Z', ..] => Self::Packed("xz"),
            [b'B', b'Z', b'h', _, b'1', b'A', b'Y', ..] => Self::Packed("bzip2"),
            _ if DumpReader::is_pickle(head) => Self::Pickle,
            _ => Self::Text,
        }
    }
}

/// Whether a text begins as a dump or an incident does. Logs of JSON lines and pod lists begin with a
/// brace too, and must not be read into memory.
pub fn is_dump_or_incident(head: &[u8]) -> bool {
    const KEYS: [&str; 10] = [
        "comm_lib_version",
        "entries",
        "incident",
        "nccl_comm_state",
        "nccl_version",
        "pg_config",
        "pg_status",
        "ranks",
        "rankwarden",
        "version",
    ];
    let text = String::from_utf8_lossy(head);
    let after = |text: &'_ str, mark| Some(text.trim_start().strip_prefix(mark)?.to_owned());
    match after(&text, '[') {
        Some(list) => after(&list, '{').is_some() && list.contains("\"profiling_name\""),
        None => after(&text, '{')
            .and_then(|object| after(&object, '"'))
            .is_some_and(|rest| rest.split_once('"').is_some_and(|(key, _)| KEYS.contains(&key))),
    }
}

/// Whether JSON has the key of an `incident.json`, even if it cannot be read as one.
pub fn is_incident(json: &[u8]) -> bool {
    String::from_utf8_lossy(json).contains("\"incident\":")
}
