//! Turns NCCL's events into entries on the page.

use std::sync::OnceLock;

use rankwarden_page::{CommInfo, Page, Token};
use rankwarden_protocol::{DataType, Op, Route, Signature, Source, Stage, env, split_tag};

use crate::abi::{ProxyOp, event, state};
use crate::handle::{Handle, HandleKind};
use crate::level::Nccl;
use crate::mock::Mock;
use crate::registration;

/// The process's page, and which events feed it.
pub struct Recorder {
    page: Page,
    /// Whether NCCL reports the start and end of kernels. The choice is made once: changing it makes
    /// NCCL's counters drift.
    kernels: bool,
    /// Whether broadcasts are recorded from the program's calls, because no Coll event follows.
    hides_broadcasts: bool,
    pid: u32,
    mock: Option<Mock>,
}

/// How an operation runs on the GPU.
#[derive(Clone, Copy)]
pub struct KernelLaunch {
    /// How many kernel events will start and stop.
    pub channels: u8,
    /// NCCL reports the end of a kernel's first thread. Outside a ring, others can go on after it.
    pub ends_early: bool,
}

impl KernelLaunch {
    #[inline]
    pub fn of_collective(algorithm: &[u8], channels: u8) -> Self {
        // Up to NCCL 2.30, CollNet and NVLS across nodes claim no channels, though kernel events
        // come for each. The first to stop then counts as the end.
        let is_in_network = algorithm.starts_with(b"COLLNET") || algorithm.starts_with(b"NVLS");
        Self {
            channels: channels.max(is_in_network.into()),
            ends_early: !matches!(algorithm, b"RING" | b""),
        }
    }
}

static RECORDER: OnceLock<Option<Recorder>> = OnceLock::new();

impl Recorder {
    /// The recorder, made for the `first` communicator.
    pub fn get_or_create(first: &CommInfo, nccl: impl FnOnce() -> Nccl) -> Option<&'static Self> {
        let create = || {
            let nccl = nccl();
            let fusion = std::env::var_os(env::FUSE_BROADCASTS);
            let kernels = match std::env::var(env::WATCH_LEVEL).as_deref() {
                Ok("off") => return None,
                Ok("light") => false,
                _ if nccl.loses_kernel_events(fusion.as_deref()) => false,
                Ok("full") => true,
                _ => nccl.suits_kernel_events(),
            };
            let hides_broadcasts = nccl.hides_broadcasts(fusion.as_deref());
            let dir = registration::register(first)
                .or_else(|| Some(std::env::var_os(env::RANK_DIR)?.into()));
            let page = Page::create(&dir?).ok()?;
            page.set_source(if kernels { Source::PluginFull } else { Source::PluginLight });
            let (pid, mock) = (std::process::id(), Mock::from_env());
            Some(Self { page, kernels, hides_broadcasts, pid, mock })
        };
        RECORDER.get_or_init(create).as_ref()
    }

    #[inline]
    pub fn get() -> Option<&'static Self> {
        RECORDER.get()?.as_ref()
    }

    /// The events to ask NCCL for.
    pub fn mask(&self) -> u64 {
        let light = event::COLL | event::P2P | event::PROXY_OP | event::PROXY_STEP;
        light | if self.kernels { event::KERNEL_CHANNEL } else { 0 }
    }

    pub fn open(&self, info: CommInfo<'_>) -> Handle {
        registration::note_communicator(&info);
        let (tag, name) = split_tag(info.name);
        // comm-lib sees its operations finish, so without kernel events it keeps the better record.
        if tag.is_some() && !self.kernels {
            return Handle::IGNORED;
        }
        // That is what PyTorch's second backend calls a group that has no description.
        let name = if name.starts_with("undefined:") { "" } else { name };
        let comm = self.page.open(CommInfo { name, ..info }).ok();
        comm.zip(tag).inspect(|(comm, tag)| self.page.tag(*comm, *tag));
        handle(HandleKind::Comm, comm)
    }

    pub fn close(&self, context: Handle) {
        if let Some(comm) = token(context, HandleKind::Comm) {
            self.page.close(comm);
        }
    }

    /// The program called NCCL. The handle becomes the parent of what is enqueued for the call.
    #[inline]
    pub fn call(&self, is_captured: bool) -> Handle {
        // Without kernel events, NCCL reports a graph's replays only on ranks that use the network.
        match is_captured && !self.kernels {
            true => Handle::new(HandleKind::CapturedCall, 0),
            false => Handle::IGNORED,
        }
    }

    /// The same for a collective.
    #[inline]
    pub fn call_collective(
        &self,
        context: Handle,
        is_captured: bool,
        signature: impl FnOnce() -> Signature,
    ) -> Handle {
        if self.hides_broadcasts && !is_captured {
            let signature = signature();
            if let Some(comm) =
                token(context, HandleKind::Comm).filter(|_| signature.op == Op::Broadcast)
            {
                self.page.issue_next(comm, in_bytes(signature));
            }
        }
        self.call(is_captured)
    }

    /// A collective, a send or a receive was enqueued for `call`, or its graph is replayed.
    #[inline]
    pub fn enqueue(
        &self,
        context: Handle,
        call: Handle,
        seq: u64,
        signature: Signature,
        launch: KernelLaunch,
    ) -> Handle {
        let Some(comm) = token(context, HandleKind::Comm) else { return Handle::IGNORED };
        let is_recorded = self.hides_broadcasts && signature.op == Op::Broadcast;
        if is_recorded || call.number(HandleKind::CapturedCall).is_some() {
            return handle(HandleKind::Uncounted, self.page.issue_uncounted(comm));
        }
        let parts = if self.kernels { launch.channels.into() } else { 0 };
        let op = match signature.op {
            // Unknown functions would share one lane, and their sequence numbers would clash.
            Op::Other => None,
            Op::Send | Op::Recv => self.page.issue_to_peer(comm, signature, parts),
            _ => self.page.issue(comm, seq, signature, parts),
        };
        if let Some(op) = op.filter(|_| launch.ends_early) {
            self.page.doubt_end(op);
        }
        handle(HandleKind::Operation, op)
    }

    /// The GPU began one channel of `parent`.
    #[inline]
    pub fn start_kernel(&self, parent: Handle) -> Handle {
        handle(
            HandleKind::Kernel,
            token(parent, HandleKind::Operation).inspect(|op| self.page.start(*op)),
        )
    }

    /// The proxy thread began to move one channel of `parent` to or from a peer.
    #[inline]
    pub fn begin_transfer(&self, parent: Handle, op: ProxyOp) -> Handle {
        let begin = |parent| self.page.begin_transfer(parent, route(op)?, 0, op.steps as u32);
        handle(HandleKind::Transfer, operation(parent).and_then(begin))
    }

    /// Whether this process only passes on another's data, as with PXN.
    #[inline]
    pub fn is_relayed(&self, op: ProxyOp) -> bool {
        op.pid as u32 != self.pid
    }

    /// The same for a send of the communicator's rank `origin`, whose process made both handles.
    #[inline]
    pub fn begin_relay(&self, context: Handle, parent: Handle, origin: i32, op: ProxyOp) -> Handle {
        let begin = || {
            let comm = self.page.same_comm(token(context, HandleKind::Comm)?)?;
            let origin = (u32::try_from(origin).ok()?, operation(parent)?);
            self.page.begin_relay(comm, origin, route(op)?, op.steps as u32)
        };
        handle(HandleKind::Transfer, begin())
    }

    /// An event changed its state. Only those of network steps matter.
    #[inline]
    pub fn enter_state(&self, handle: Handle, state: i32, bytes: impl FnOnce() -> u64) {
        let Some(step) = token(handle, HandleKind::Step) else { return };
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
        if let Some(op) = token(handle, HandleKind::Kernel) {
            self.page.finish_part(op);
        } else if let Some(step) = token(handle, HandleKind::Step) {
            self.page.finish_step(step);
        } else if let Some(transfer) = token(handle, HandleKind::Transfer) {
            self.page.end_transfer(transfer);
        }
    }
}

/// The handle of one step of the transfer `parent`.
#[inline]
pub fn step_of(parent: Handle, step: i32) -> Handle {
    handle(
        HandleKind::Step,
        token(parent, HandleKind::Transfer).map(|transfer| transfer.step(step as u32)),
    )
}

#[inline]
fn handle(kind: HandleKind, token: Option<Token>) -> Handle {
    token.map_or(Handle::IGNORED, |token| Handle::new(kind, token.0))
}

#[inline]
fn token(handle: Handle, kind: HandleKind) -> Option<Token> {
    handle.number(kind).map(Token)
}

#[inline]
fn operation(handle: Handle) -> Option<Token> {
    token(handle, HandleKind::Operation).or(token(handle, HandleKind::Uncounted))
}

#[inline]
fn route(op: ProxyOp) -> Option<Route> {
    Some(Route { peer: op.peer.try_into().ok()?, channel: op.channel, sending: op.is_send != 0 })
}

/// As NCCL gives a broadcast in a Coll event. Ranks may pass different types of the same length.
#[inline]
fn in_bytes(signature: Signature) -> Signature {
    Signature { count: signature.bytes().unwrap_or(0), data_type: DataType::I8, ..signature }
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
