//! Our operations in NCCL's terms. Gather, scatter and all-to-all are sends and receives, and a
//! barrier is an all-reduce of one byte.

use std::ffi::c_int;

use cudarc::driver::sys::{CUdeviceptr, CUstream};
use rankwarden_protocol::{DataType, Op};

use super::library::{Comm, Library, Version};
use crate::element::width;
use crate::operation::Operation;
use crate::{Error, ReduceOp};

/// An operation with its addresses on the device. In place, both are the same.
pub struct DeviceOp {
    pub op: Operation,
    pub input: CUdeviceptr,
    pub output: CUdeviceptr,
}

pub struct Target {
    pub library: &'static Library,
    pub comm: Comm,
    pub stream: CUstream,
    pub rank: u32,
    pub size: u32,
}

/// Refuses what this version of NCCL cannot do.
#[inline]
pub fn admit(library: &Library, op: &Operation) -> Result<(), Error> {
    let since = |minor| library.version >= Version(2, minor, 0);
    if uses_sends(op.kind) && library.send_and_recv.is_none() {
        Err(library.too_old(&op.kind.to_string(), "2.7"))
    } else if op.reduction == Some(ReduceOp::Average) && !since(10) {
        Err(library.too_old("an average", "2.10"))
    } else if let (_, minor) = type_code(op.data_type)
        && op.reduction.is_some()
        && !since(minor)
    {
        Err(library.too_old(&format!("reducing {}", op.data_type), &format!("2.{minor}")))
    } else {
        Ok(())
    }
}

impl Target {
    /// Returns NCCL's first error, or else its last result.
    ///
    /// # Safety
    ///
    /// The communicator is the caller's for now, the operations have passed [`admit`] and their own
    /// check, and their buffers stay in place until the stream has passed them.
    #[inline]
    pub unsafe fn enqueue(&self, calls: &[DeviceOp]) -> c_int {
        // SAFETY: the caller's promise. A group that was opened is always closed.
        unsafe {
            if let [call] = calls
                && !uses_sends(call.op.kind)
            {
                return self.one(call);
            }
            (self.library.group_start)();
            let error = first_error(calls.iter().map(|call| self.one(call)));
            let end = (self.library.group_end)();
            if error == 0 { end } else { error }
        }
    }

    /// # Safety
    ///
    /// As for [`enqueue`](Self::enqueue).
    #[inline]
    unsafe fn one(&self, &DeviceOp { ref op, input, output }: &DeviceOp) -> c_int {
        let Self { library, comm, stream, rank, size } = *self;
        let (count, bytes) = (op.signature().count as usize, width(op.data_type));
        // Data of a type that this NCCL does not know can still be moved, as bytes.
        let (code, count, bytes) = match type_code(op.data_type) {
            (code, minor) if library.version >= Version(2, minor, 0) => (code, count, bytes),
            _ => (type_code(DataType::U8).0, count * bytes, 1),
        };
        let (reduction, root) =
            (op.reduction.map_or(0, reduction_code), op.root.unwrap_or_default());
        let count = if op.kind == Op::AllToAll { count / size as usize } else { count };
        let block =
            |start: CUdeviceptr, peer: u32| start + (count * bytes) as u64 * u64::from(peer);
        // SAFETY: the caller's promise.
        unsafe {
            let transfer = |sending: bool, at, peer: u32| {
                let function =
                    library.send_and_recv.map(|(send, recv)| if sending { send } else { recv });
                function.map_or(INVALID_USAGE, |f| f(at, count, code, peer as c_int, comm, stream))
            };
            let with_all = |sending, start| {
                first_error((0..size).map(|peer| transfer(sending, block(start, peer), peer)))
            };
            let at_root = |sending, start| if rank == root { with_all(sending, start) } else { 0 };
            match op.kind {
                Op::AllReduce => {
                    (library.all_reduce)(input, output, count, code, reduction, comm, stream)
                }
                Op::ReduceScatter => {
                    (library.reduce_scatter)(input, output, count, code, reduction, comm, stream)
                }
                Op::Reduce => (library.reduce)(
                    input,
                    output,
                    count,
                    code,
                    reduction,
                    root as c_int,
                    comm,
                    stream,
                ),
                Op::Broadcast => {
                    (library.broadcast)(input, output, count, code, root as c_int, comm, stream)
                }
                Op::AllGather => (library.all_gather)(input, output, count, code, comm, stream),
                Op::Send => transfer(true, input, root),
                Op::Recv => transfer(false, output, root),
                Op::AllToAll => first_error([with_all(true, input), with_all(false, output)]),
                Op::Gather => first_error([transfer(true, input, root), at_root(false, output)]),
                Op::Scatter => first_error([at_root(true, input), transfer(false, output, root)]),
                Op::Barrier | Op::Other => {
                    (library.all_reduce)(input, output, 1, code, 0, comm, stream)
                }
            }
        }
    }
}

const INVALID_USAGE: c_int = 5;

fn first_error(codes: impl IntoIterator<Item = c_int>) -> c_int {
    codes.into_iter().find(|code| ![0, super::library::IN_PROGRESS].contains(code)).unwrap_or(0)
}

fn uses_sends(kind: Op) -> bool {
    matches!(kind, Op::Send | Op::Recv | Op::AllToAll | Op::Gather | Op::Scatter)
}

/// The `ncclDataType_t`, and the minor version that brought it.
fn type_code(data_type: DataType) -> (c_int, c_int) {
    match data_type {
        DataType::I8 => (0, 0),
        DataType::U8 | DataType::Other => (1, 0),
        DataType::I32 => (2, 0),
        DataType::U32 => (3, 0),
        DataType::I64 => (4, 0),
        DataType::U64 => (5, 0),
        DataType::F16 => (6, 0),
        DataType::F32 => (7, 0),
        DataType::F64 => (8, 0),
        DataType::Bf16 => (9, 10),
        DataType::F8E4m3 => (10, 24),
        DataType::F8E5m2 => (11, 24),
    }
}

fn reduction_code(op: ReduceOp) -> c_int {
    match op {
        ReduceOp::Sum => 0,
        ReduceOp::Product => 1,
        ReduceOp::Max => 2,
        ReduceOp::Min => 3,
        ReduceOp::Average => 4,
    }
}
