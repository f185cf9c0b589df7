//! A flight record, laid out as PyTorch's version 2.10. What PyTorch has no place for stands under
//! the key `rankwarden`.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use rankwarden_protocol::{DataType, Op, Trace};
use serde_json::{Map, Value, json};

use super::{Record, pickle};
use crate::group::Group;

const PYTORCH_VERSION: &str = "2.10";
const OUR_VERSION: u32 = 1;

/// One rank's flight record at one moment.
pub struct Dump {
    pub(crate) rank: u32,
    pub(crate) reason: String,
    /// `None` on TCP.
    pub(crate) nccl_version: Option<String>,
    pub(crate) timeout: Option<Duration>,
    pub(crate) records: Vec<Record>,
    pub(crate) groups: Vec<GroupStatus>,
    pub(crate) traces: Vec<Trace>,
}

/// An open communicator's counts of collectives.
pub struct GroupStatus {
    pub group: Arc<Group>,
    pub enqueued: u64,
    pub completed: u64,
}

#[derive(Clone, Copy, PartialEq)]
enum Form {
    Pickle,
    Json,
}

impl Dump {
    /// The rank in the whole job.
    pub fn rank(&self) -> u32 {
        self.rank
    }

    /// Why it was taken.
    pub fn reason(&self) -> &str {
        &self.reason
    }

    /// The form that `torchfrtrace` reads.
    pub fn to_pickle(&self) -> Vec<u8> {
        pickle::write(&self.value(Form::Pickle))
    }

    /// PyTorch's other form, which has no frames.
    pub fn to_json(&self) -> String {
        self.value(Form::Json).to_string()
    }

    fn value(&self, form: Form) -> Value {
        let mut groups: Vec<&Arc<Group>> = Vec::new();
        let open = self.groups.iter().map(|status| &status.group);
        for group in open.chain(self.records.iter().map(|record| &record.group)) {
            if !groups.iter().any(|known| known.id == group.id) {
                groups.push(group);
            }
        }
        let config = groups.iter().map(|group| {
            let (name, desc) = names(group);
            let ranks = format!("{:?}", group.members);
            (name.clone(), json!({"name": name, "desc": desc, "ranks": ranks}))
        });
        let status = self.groups.iter().enumerate().map(|(pg_id, status)| {
            let number = |count: u64| {
                let count = if count == 0 { -1 } else { count as i64 };
                if form == Form::Json { count.to_string().into() } else { Value::from(count) }
            };
            let numbers = json!({
                "last_enqueued_collective": number(status.enqueued),
                "last_started_collective": number(0),
                "last_completed_collective": number(status.completed),
            });
            (pg_id.to_string(), numbers)
        });
        let entries = self.records.iter().map(|record| {
            let pg_id = groups.iter().position(|group| group.id == record.group.id);
            self.entry(record, pg_id.unwrap_or_default(), form)
        });
        json!({
            "version": PYTORCH_VERSION,
            "comm_lib_version": self.nccl_version.as_deref().unwrap_or_default(),
            "pg_config": config.collect::<Map<_, _>>(),
            "pg_status": status.collect::<Map<_, _>>(),
            "entries": entries.collect::<Vec<_>>(),
            "rankwarden": {
                "version": OUR_VERSION,
                "rank": self.rank,
                "backend": if self.nccl_version.is_some() { "nccl" } else { "tcp" },
                "reason": self.reason,
                "traces": self.traces,
            },
        })
    }

    fn entry(&self, record: &Record, pg_id: usize, form: Form) -> Value {
        let op = &record.op;
        let nanos = |time: Option<SystemTime>| {
            let since = time.and_then(|time| time.duration_since(SystemTime::UNIX_EPOCH).ok());
            since.map(|since| since.as_nanos() as u64).or((form == Form::Json).then_some(0))
        };
        let state = match (record.started, record.completed) {
            (_, Some(_)) => "completed",
            (Some(_), None) => "started",
            (None, None) => "scheduled",
        };
        // PyTorch gives a send's or a receive's one buffer as both input and output.
        let one = op.kind.is_point_to_point().then_some(op.input.max(op.output));
        let sizes = |count| {
            if record.closes_exchange { json!([]) } else { json!([[one.unwrap_or(count)]]) }
        };
        let types =
            if record.closes_exchange { json!([]) } else { json!([type_name(op.data_type)]) };
        // PyTorch's tools refuse backends that they do not know, and Gloo is the one on TCP.
        let backend = if self.nccl_version.is_some() { "nccl" } else { "gloo" };
        let mut entry = json!({
            "record_id": record.id,
            "pg_id": pg_id,
            "process_group": names(&record.group),
            "collective_seq_id": record.collectives,
            "p2p_seq_id": record.exchanges,
            "op_id": record.number,
            "is_p2p": op.kind.is_point_to_point(),
            "profiling_name": format!("{backend}:{}", op_name(record)),
            "input_sizes": sizes(op.input),
            "input_dtypes": types,
            "output_sizes": sizes(op.output),
            "output_dtypes": types,
            "state": state,
            "retired": record.completed.is_some(),
            "time_created_ns": nanos(Some(record.created)),
            "time_discovered_started_ns": nanos(record.started),
            "time_discovered_completed_ns": nanos(record.completed),
            "timeout_ms": self.timeout.map_or(0, |time| time.as_millis().min(i64::MAX as u128) as u64),
            "thread_id": record.thread.0.to_string(),
            "thread_name": record.thread.1,
        });
        if let Some(duration) = record.duration {
            entry["duration_ms"] = (duration.as_secs_f64() * 1e3).into();
        }
        if form == Form::Pickle {
            let (name, place) = (op.kind.to_string(), op.place);
            entry["frames"] =
                json!([{"name": name, "filename": place.file(), "line": place.line()}]);
        }
        entry
    }
}

/// A group's name, which is the same on all its ranks, and its description.
fn names(group: &Group) -> (String, &str) {
    match group.name.as_str() {
        "world" => ("0".into(), "default_pg"),
        name => (format!("{:016x}", group.id), name),
    }
}

fn op_name(record: &Record) -> String {
    let (rank, peer) = (record.group.rank, record.op.root.unwrap_or_default());
    match record.op.kind {
        _ if record.closes_exchange => "coalesced".into(),
        Op::Send => format!("send {rank}->{peer}"),
        Op::Recv => format!("recv {rank}<-{peer}"),
        Op::Barrier => "all_reduce_barrier".into(),
        kind => kind.to_string().replace('-', "_"),
    }
}

fn type_name(data_type: DataType) -> &'static str {
    match data_type {
        DataType::I8 => "Char",
        DataType::U8 | DataType::Other => "Byte",
        DataType::I32 => "Int",
        DataType::U32 => "UInt32",
        DataType::I64 => "Long",
        DataType::U64 => "UInt64",
        DataType::F16 => "Half",
        DataType::F32 => "Float",
        DataType::F64 => "Double",
        DataType::Bf16 => "BFloat16",
        DataType::F8E4m3 => "Float8_e4m3fn",
        DataType::F8E5m2 => "Float8_e5m2",
    }
}
