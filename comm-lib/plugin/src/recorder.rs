//! Turns NCCL's events into entries on the page.

use std::path::Path;
use std::sync::OnceLock;

use rankwarden_page::{CommInfo, Page, Token};
use rankwarden_protocol::{DataType, Op, Route, Signature, Stage, env, split_tag};

use crate::abi::{ProxyOp, event, state};
use crate::handle::{Handle, Kind};
use crate::mock::Mock;

/// The process's page, and which events feed it.
pub struct Recorder {
    page: Page,
    /// Whether NCCL reports the start and end of kernels and of network steps. The choice is made once: changing it
    /// makes NCCL's counters drift.
    kernels: bool,
    pid: u32,
    mock: Option<Mock>,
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
            Some(Self { page, kernels, pid: std::process::id(), mock: Mock::from_env() })
        };
        RECORDER.get_or_init(create).as_ref()
    }

    #[inline]
    pub fn get() -> Option<&'static Self> {
        RECORDER.get()?.as_ref()
    }

    /// The events to ask NCCL for.
    pub fn mask(&self) -> u64 {
        let full = event::KERNEL_CHANNEL | event::PROXY_OP | event::PROXY_STEP;
        event::COLL | event::P2P | if self.kernels { full } else { 0 }
    }

    pub fn open(&self, info: CommInfo<'_>) -> Handle {
        let (tag, name) = split_tag(info.name);
        // comm-lib sees its operations finish, so without kernel events it keeps the better record.
        if tag.is_some() && !self.kernels {
            return Handle::IGNORED;
        }
        let comm = self.page.open(CommInfo { name, ..info }).ok();
        comm.zip(tag).inspect(|(comm, tag)| self.page.tag(*comm, *tag));
        handle(Kind::Comm, comm)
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

    /// NCCL reports the end of a kernel's first thread. Outside a ring, others can go on after it.
    #[inline]
    pub fn doubt_end(&self, op: Handle) {
        token(op, Kind::Operation).inspect(|op| self.page.doubt_end(*op));
    }

    /// The GPU began one channel of `parent`.
    #[inline]
    pub fn start_kernel(&self, parent: Handle) -> Handle {
        handle(Kind::Kernel, token(parent, Kind::Operation).inspect(|op| self.page.start(*op)))
    }

    /// The proxy thread began to move one channel of `parent` to or from a peer.
    #[inline]
    pub fn begin_transfer(&self, parent: Handle, op: ProxyOp) -> Handle {
        // With PXN we carry another process's data, and the parent is a number from its page.
        let parent = token(parent, Kind::Operation).filter(|_| op.pid as u32 == self.pid);
        let route = Route { peer: op.peer as u32, channel: op.channel, sending: op.is_send != 0 };
        let begin = |parent| self.page.begin_transfer(parent, route, 0, op.steps as u32);
        handle(Kind::Transfer, parent.filter(|_| op.peer >= 0).and_then(begin))
    }

    /// An event changed its state. Only those of network steps matter.
    #[inline]
    pub fn enter_state(&self, handle: Handle, state: i32, bytes: impl FnOnce() -> u64) {
        let Some(step) = token(handle, Kind::Step) else { return };
        let stage = match state {
            state::SEND_GPU_WAIT | state::RECV_GPU_WAIT => Stage::Gpu,
            state::SEND_PEER_WAIT | state::RECV_WAIT => Stage::Peer,
            state::SEND_WAIT => Stage::Network,
            state::RECV_FLUSH_WAIT => Stage::Flush,
            _ => return,
        };
        if !self.page.enter_stage(step, stage) {
            return;
        }
        if matches!(stage, Stage::Network | Stage::Flush) {
            self.page.add_bytes(step, bytes());
        }
        if let Some(mock) = self.mock.as_ref().filter(|_| state == state::SEND_PEER_WAIT)
            && let Some((op, peer, number)) = self.page.locate_step(step)
        {
            mock.before_send(op, peer, number);
        }
    }

    /// An event stopped. An operation's stop means "enqueued"; only its kernels' mean "finished".
    #[inline]
    pub fn stop(&self, handle: Handle) {
        if let Some(op) = token(handle, Kind::Kernel) {
            self.page.finish_part(op);
        } else if let Some(step) = token(handle, Kind::Step) {
            self.page.finish_step(step);
        } else if let Some(transfer) = token(handle, Kind::Transfer) {
            self.page.end_transfer(transfer);
        }
    }
}

/// The handle of one step of the transfer `parent`.
#[inline]
pub fn step_of(parent: Handle, step: i32) -> Handle {
    handle(Kind::Step, token(parent, Kind::Transfer).map(|transfer| transfer.step(step as u32)))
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
