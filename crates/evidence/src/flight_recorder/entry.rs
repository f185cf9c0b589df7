//! One entry of a ring, and what its names mean.

use rankwarden_protocol::{DataType, Op, Signature};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Backend {
    Gloo,
    /// PyTorch's first NCCL backend, and any other that records as it does.
    Nccl,
    Nccl2,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum EntryState {
    #[default]
    Scheduled,
    Started,
    Completed,
}

/// Times are nanoseconds of the rank's own clock.
#[derive(Clone, Copy, Debug, Default)]
pub struct Entry {
    pub record: u64,
    /// Its place in the dump's groups.
    pub group: usize,
    pub pg_id: Option<u64>,
    /// From 1. Sends and receives repeat the number of the collective before them.
    pub seq: u64,
    pub p2p_seq: u64,
    pub op_id: Option<u64>,
    pub is_p2p: bool,
    pub name: Name,
    /// The elements of all its inputs, and of all its outputs.
    pub input: u64,
    pub output: u64,
    pub data_type: DataType,
    pub state: EntryState,
    pub retired: bool,
    pub created: u64,
    pub timeout: Option<u64>,
    pub started: Option<u64>,
    pub completed: Option<u64>,
    pub duration: Option<u64>,
}

/// What a name such as `nccl:send 0->1` says.
#[derive(Clone, Copy, Debug, Default)]
pub struct Name {
    pub backend: Option<Backend>,
    pub op: Op,
    /// Whether it ends a batch, and has the state of all the batch's entries.
    pub closes: bool,
    /// The local ranks of a send's or a receive's two ends.
    pub own: Option<u32>,
    pub peer: Option<u32>,
}

impl Name {
    pub fn parse(text: &str) -> Self {
        const WORDS: [(&str, Op); 11] = [
            ("barrier", Op::Barrier),
            ("allreduce", Op::AllReduce),
            ("allgather", Op::AllGather),
            ("reducescatter", Op::ReduceScatter),
            ("alltoall", Op::AllToAll),
            ("broadcast", Op::Broadcast),
            ("reduce", Op::Reduce),
            ("gather", Op::Gather),
            ("scatter", Op::Scatter),
            ("send", Op::Send),
            ("recv", Op::Recv),
        ];
        let (backend, rest) = text.split_once(':').unwrap_or(("", text));
        let (word, ends) = rest.split_once(' ').unwrap_or((rest, ""));
        let word = word.replace('_', "").to_ascii_lowercase();
        let (own, peer) = ends.split_once("->").or(ends.split_once("<-")).unwrap_or_default();
        let known = WORDS.into_iter().find(|(known, _)| word.contains(known));
        Self {
            backend: Some(match backend {
                "gloo" => Backend::Gloo,
                "nccl2" => Backend::Nccl2,
                _ => Backend::Nccl,
            }),
            op: known.map_or(Op::Other, |(_, op)| op),
            closes: word.ends_with("coalesced"),
            own: own.trim().parse().ok(),
            peer: peer.trim().parse().ok(),
        }
    }
}

impl Entry {
    /// Keeps only what all ranks must agree on. The parts of an all-gather or a reduce-scatter may
    /// be uneven, but not their sum; in an all-to-all, a gather or a scatter even that may differ.
    pub fn signature(&self) -> Signature {
        let op = self.name.op;
        let count = match op {
            Op::AllReduce | Op::Reduce | Op::Broadcast | Op::ReduceScatter => self.input,
            Op::AllGather => self.output,
            Op::Send | Op::Recv => self.input.max(self.output),
            _ => 0,
        };
        let data_type = if count == 0 { DataType::Other } else { self.data_type };
        Signature { op, count, data_type, root: self.name.peer }
    }
}

/// Whether no rank can finish it before every rank has begun it.
pub fn needs_all(op: Op) -> bool {
    matches!(op, Op::AllReduce | Op::AllGather | Op::ReduceScatter | Op::AllToAll | Op::Barrier)
}

/// Whether two ranks that call these can work together. An operation that only moves bytes does
/// not care about their type, and a size that was not recorded fits any.
pub fn agree(a: Signature, b: Signature) -> bool {
    let only_moves = matches!(a.op, Op::Broadcast | Op::AllGather);
    a.op == b.op
        && match (a.bytes(), b.bytes()) {
            _ if a.count == 0 || b.count == 0 => true,
            (Some(ours), Some(theirs)) if only_moves => ours == theirs,
            (Some(_), Some(_)) => a == b,
            _ => a.count == b.count,
        }
}

pub fn data_type(name: &str) -> DataType {
    match name {
        "Float" => DataType::F32,
        "BFloat16" => DataType::Bf16,
        "Half" => DataType::F16,
        "Double" => DataType::F64,
        "Long" => DataType::I64,
        "Int" => DataType::I32,
        "Char" => DataType::I8,
        "Byte" => DataType::U8,
        "UInt32" => DataType::U32,
        "UInt64" => DataType::U64,
        "Float8_e4m3fn" => DataType::F8E4m3,
        "Float8_e5m2" => DataType::F8E5m2,
        _ => DataType::Other,
    }
}
