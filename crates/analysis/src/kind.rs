//! What a file is, by its first bytes.

use rankwarden_evidence::DumpReader;

use crate::compression::Compression;

/// How much of a file [`FileKind::of`] looks at.
pub const HEAD: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileKind {
    Empty,
    Compressed(Compression),
    Tar,
    Zip,
    /// A zip file of tensors or arrays, as PyTorch and NumPy save them.
    Checkpoint,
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
            [0x1f, 0x8b, ..] => Self::Compressed(Compression::Gzip),
            _ if head.get(257..262) == Some(b"ustar") && head[..257].contains(&0) => Self::Tar,
            [b'P', b'K', 3, 4, ..] => Self::of_zip(head),
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
                Self::Compressed(Compression::Zstd)
            }
            [0xfd, b'7', b'z', b'X', b'Z', ..] => Self::Compressed(Compression::Xz),
            [b'B', b'Z', b'h', _, b'1', b'A', b'Y', ..] => Self::Compressed(Compression::Bzip2),
            [b'7', b'z', 0xbc, 0xaf, ..] => Self::Packed("7-Zip"),
            [b'R', b'a', b'r', b'!', 0x1a, ..] => Self::Packed("RAR"),
            [0x04, 0x22, 0x4d, 0x18, ..] => Self::Packed("lz4"),
            [0x1f, 0x9d, ..] => Self::Packed("compress"),
            [b'L', b'P', b'K', b'S', b'H', b'H', b'R', b'H', ..] => {
                Self::Packed("systemd's journal")
            }
            _ if DumpReader::is_pickle(head) => Self::Pickle,
            _ => Self::Text,
        }
    }

    /// Goes by the name of the first file, which follows a header of 30 bytes.
    fn of_zip(head: &[u8]) -> Self {
        let length = head.get(26..28).map_or(0, |it| u16::from_le_bytes([it[0], it[1]]));
        let rest = head.get(30..).and_then(|rest| rest.split_at_checked(length.into()));
        match rest.unwrap_or_default() {
            // PyTorch pads each header with an extra field of this name.
            (_, [b'F', b'B', ..]) => Self::Checkpoint,
            (name, _) if name.ends_with(b"/data.pkl") || name.ends_with(b".npy") => {
                Self::Checkpoint
            }
            (b"[Content_Types].xml" | b"_rels/.rels" | b"docProps/app.xml" | b"mimetype", _) => {
                Self::Packed("an office program")
            }
            _ => Self::Zip,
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
