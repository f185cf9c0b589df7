//! An operation with its buffers, ready to be run.

use std::panic::Location;

use rankwarden_protocol::{DataType, Op};

use crate::element::SealedElement as _;
use crate::operation::Operation;
use crate::{Backend, Buffer, BufferMut, Element, ReduceOp};

/// One value for each call of a group. Most groups have one call, and need no allocation.
pub type Calls<T> = smallvec::SmallVec<[T; 1]>;

/// One operation, for [`Communicator::group`](crate::Communicator::group) and
/// [`start`](crate::Communicator::start). Each means what the communicator's method of that name does.
#[must_use = "a call does nothing until a communicator runs it"]
pub struct Call<'a, B: Backend> {
    pub(crate) op: Operation,
    /// `None` for a call that works in place, on `output`.
    pub(crate) input: Option<B::Bytes<'a>>,
    pub(crate) output: Option<B::BytesMut<'a>>,
    /// Its place among the communicator's operations, from 1, once it is issued.
    pub(crate) number: u64,
    /// Whether an injected fault turns the first element that it sends into NaN.
    pub(crate) corrupt: bool,
}

impl<'a, B: Backend> Call<'a, B> {
    /// See [`Communicator::all_reduce`](crate::Communicator::all_reduce).
    #[track_caller]
    pub fn all_reduce(buffer: &'a mut (impl BufferMut<B> + ?Sized), op: ReduceOp) -> Self {
        Self::in_place(Op::AllReduce, buffer).reducing(op)
    }

    /// See [`Communicator::reduce`](crate::Communicator::reduce).
    #[track_caller]
    pub fn reduce(buffer: &'a mut (impl BufferMut<B> + ?Sized), op: ReduceOp, root: u32) -> Self {
        Self::in_place(Op::Reduce, buffer).reducing(op).at(root)
    }

    /// See [`Communicator::broadcast`](crate::Communicator::broadcast).
    #[track_caller]
    pub fn broadcast(buffer: &'a mut (impl BufferMut<B> + ?Sized), root: u32) -> Self {
        Self::in_place(Op::Broadcast, buffer).at(root)
    }

    /// See [`Communicator::all_gather`](crate::Communicator::all_gather).
    #[track_caller]
    pub fn all_gather<T: Element>(
        input: &'a (impl Buffer<B, Element = T> + ?Sized),
        output: &'a mut (impl BufferMut<B, Element = T> + ?Sized),
    ) -> Self {
        Self::new(Op::AllGather, T::TYPE).reading(input).writing(output)
    }

    /// See [`Communicator::reduce_scatter`](crate::Communicator::reduce_scatter).
    #[track_caller]
    pub fn reduce_scatter<T: Element>(
        input: &'a (impl Buffer<B, Element = T> + ?Sized),
        output: &'a mut (impl BufferMut<B, Element = T> + ?Sized),
        op: ReduceOp,
    ) -> Self {
        Self::new(Op::ReduceScatter, T::TYPE).reading(input).writing(output).reducing(op)
    }

    /// See [`Communicator::all_to_all`](crate::Communicator::all_to_all).
    #[track_caller]
    pub fn all_to_all<T: Element>(
        input: &'a (impl Buffer<B, Element = T> + ?Sized),
        output: &'a mut (impl BufferMut<B, Element = T> + ?Sized),
    ) -> Self {
        Self::new(Op::AllToAll, T::TYPE).reading(input).writing(output)
    }

    /// See [`Communicator::gather`](crate::Communicator::gather).
    #[track_caller]
    pub fn gather<T: Element>(
        input: &'a (impl Buffer<B, Element = T> + ?Sized),
        output: &'a mut (impl BufferMut<B, Element = T> + ?Sized),
        root: u32,
    ) -> Self {
        Self::new(Op::Gather, T::TYPE).reading(input).writing(output).at(root)
    }

    /// See [`Communicator::scatter`](crate::Communicator::scatter).
    #[track_caller]
    pub fn scatter<T: Element>(
        input: &'a (impl Buffer<B, Element = T> + ?Sized),
        output: &'a mut (impl BufferMut<B, Element = T> + ?Sized),
        root: u32,
    ) -> Self {
        Self::new(Op::Scatter, T::TYPE).reading(input).writing(output).at(root)
    }

    /// See [`Communicator::send`](crate::Communicator::send).
    #[track_caller]
    pub fn send<T: Element>(buffer: &'a (impl Buffer<B, Element = T> + ?Sized), peer: u32) -> Self {
        Self::new(Op::Send, T::TYPE).reading(buffer).at(peer)
    }

    /// See [`Communicator::recv`](crate::Communicator::recv).
    #[track_caller]
    pub fn recv<T: Element>(
        buffer: &'a mut (impl BufferMut<B, Element = T> + ?Sized),
        peer: u32,
    ) -> Self {
        Self::new(Op::Recv, T::TYPE).writing(buffer).at(peer)
    }

    /// Finishes once every rank has begun it.
    #[track_caller]
    pub fn barrier() -> Self {
        Self::new(Op::Barrier, DataType::Other)
    }

    #[track_caller]
    fn new(kind: Op, data_type: DataType) -> Self {
        let place = Location::caller();
        let op =
            Operation { kind, data_type, reduction: None, root: None, input: 0, output: 0, place };
        Self { op, input: None, output: None, number: 0, corrupt: false }
    }

    #[track_caller]
    fn in_place<M: BufferMut<B> + ?Sized>(kind: Op, buffer: &'a mut M) -> Self {
        let mut call = Self::new(kind, M::Element::TYPE).writing(buffer);
        call.op.input = call.op.output;
        call
    }

    fn reading(mut self, buffer: &'a (impl Buffer<B> + ?Sized)) -> Self {
        let (bytes, count) = buffer.as_input();
        (self.input, self.op.input) = (Some(bytes), count);
        self
    }

    fn writing(mut self, buffer: &'a mut (impl BufferMut<B> + ?Sized)) -> Self {
        let (bytes, count) = buffer.as_output();
        (self.output, self.op.output) = (Some(bytes), count);
        self
    }

    fn reducing(mut self, op: ReduceOp) -> Self {
        self.op.reduction = Some(op);
        self
    }

    fn at(mut self, root: u32) -> Self {
        self.op.root = Some(root);
        self
    }
}
