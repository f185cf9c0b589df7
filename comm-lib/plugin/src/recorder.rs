//! Turns NCCL's events into entries on the page.

use std::path::Path;
use std::sync::OnceLock;

use rankwarden_page::{CommInfo, Page, Token};
use rankwarden_protocol::{DataType, Op, Signature, env};

use crate::abi::event;
use crate::handle::{Handle, Kind};

/// The process's page, and which events feed it.
pub struct Recorder {
    page: Page,
    /// Whether NCCL reports the start and end of kernels. The choice is made once: changing it
    /// makes NCCL's counters drift.
    kernels: bool,
}

static RECORDER: OnceLock<Option<Recorder>> = OnceLock::new();

impl Recorder {
    /// The recorder, made on first use. `kernels_by_default` depends on NCCL's version.
    pub fn get_or_create(kernels_by_default: bool) -> Option<&'static Self> {
        let create = || {
            let kernels = match std::env::var(env::WATCH_LEVEL).as_deref() {
                Ok("off") => return None,
                Ok("light") => false,
                Ok("full") => true,
                _ => kernels_by_default,
            };
            let page = Page::create(Path::new(&std::env::var_os(env::RANK_DIR)?)).ok()?;
            Some(Self { page, kernels })
        };
        RECORDER.get_or_init(create).as_ref()
    }

    #[inline]
    pub fn get() -> Option<&'static Self> {
        RECORDER.get()?.as_ref()
    }

    /// The events to ask NCCL for.
    pub fn mask(&self) -> u64 {
        event::COLL | event::P2P | if self.kernels { event::KERNEL_CHANNEL } else { 0 }
    }

    pub fn open(&self, info: CommInfo<'_>) -> Handle {
        handle(Kind::Comm, self.page.open(info).ok())
    }

    pub fn close(&self, context: Handle) {
        if let Some(comm) = token(context, Kind::Comm) {
            self.page.close(comm);
        }
    }

    /// A collective, a send or a receive was enqueued.
    #[inline]
    pub fn enqueue(&self, context: Handle, seq: u64, signature: Signature, channels: u8) -> Handle {
        let parts = if self.kernels { channels.into() } else { 0 };
        let op = token(context, Kind::Comm).and_then(|comm| match signature.op {
            // Unknown functions would share one lane, and their sequence numbers would clash.
            Op::Other => None,
            Op::Send | Op::Recv => self.page.issue_to_peer(comm, signature, parts),
            _ => self.page.issue(comm, seq, signature, parts),
        });
        handle(Kind::Operation, op)
    }

    /// The GPU began one channel of `parent`.
    #[inline]
    pub fn start_kernel(&self, parent: Handle) -> Handle {
        handle(Kind::Kernel, token(parent, Kind::Operation).inspect(|op| self.page.start(*op)))
    }

    /// An event stopped. Only a kernel's stop means "finished"; an operation's means "enqueued".
    #[inline]
    pub fn stop(&self, handle: Handle) {
        if let Some(op) = token(handle, Kind::Kernel) {
            self.page.finish_part(op);
        }
    }
}

#[inline]
fn handle(kind: Kind, token: Option<Token>) -> Handle {
    token.map_or(Handle::IGNORED, |token| Handle::new(kind, token.0))
}

#[inline]
fn token(handle: Handle, kind: Kind) -> Option<Token> {
    handle.number(kind).map(Token)
}

/// Builds a signature from NCCL's words. `root` is the peer of a send or a receive.
#[inline]
pub fn signature(function: &[u8], data_type: &[u8], count: usize, root: i32) -> Signature {
    let op = match function {
        b"AllReduce" => Op::AllReduce,
        b"AllGather" => Op::AllGather,
        b"ReduceScatter" => Op::ReduceScatter,
        b"Broadcast" => Op::Broadcast,
        b"Reduce" => Op::Reduce,
        b"Send" => Op::Send,
        b"Recv" => Op::Recv,
        _ => Op::Other,
    };
    let data_type = match data_type {
        b"ncclFloat32" => DataType::F32,
        b"ncclBfloat16" => DataType::Bf16,
        b"ncclFloat16" => DataType::F16,
        b"ncclFloat64" => DataType::F64,
        b"ncclInt8" => DataType::I8,
        b"ncclUint8" => DataType::U8,
        b"ncclInt32" => DataType::I32,
        b"ncclUint32" => DataType::U32,
        b"ncclInt64" => DataType::I64,
        b"ncclUint64" => DataType::U64,
        b"ncclFloat8e4m3" => DataType::F8E4m3,
        b"ncclFloat8e5m2" => DataType::F8E5m2,
        _ => DataType::Other,
    };
    let root = u32::try_from(root).ok().filter(|_| op.has_root() || op.is_point_to_point());
    Signature { op, count: count as u64, data_type, root }
}
