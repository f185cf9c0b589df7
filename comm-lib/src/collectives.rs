//! Each operation as a method of its own.

use crate::{Backend, Buffer, BufferMut, Call, Communicator, Element, Error, ReduceOp};

impl<B: Backend> Communicator<B> {
    /// Combines all ranks' buffers, element by element. On TCP every rank ends with the very same
    /// bits, and so does every run with the same inputs.
    #[track_caller]
    pub fn all_reduce(
        &mut self,
        buffer: &mut (impl BufferMut<B> + ?Sized),
        op: ReduceOp,
    ) -> Result<(), Error> {
        self.group([Call::all_reduce(buffer, op)])
    }

    /// Combines all ranks' buffers into that of rank `root`. The others' stay as they are.
    #[track_caller]
    pub fn reduce(
        &mut self,
        buffer: &mut (impl BufferMut<B> + ?Sized),
        op: ReduceOp,
        root: u32,
    ) -> Result<(), Error> {
        self.group([Call::reduce(buffer, op, root)])
    }

    /// Copies the buffer of rank `root` into those of the others.
    #[track_caller]
    pub fn broadcast(
        &mut self,
        buffer: &mut (impl BufferMut<B> + ?Sized),
        root: u32,
    ) -> Result<(), Error> {
        self.group([Call::broadcast(buffer, root)])
    }

    /// Puts every rank's `input` into `output`, in the order of their ranks.
    #[track_caller]
    pub fn all_gather<T: Element>(
        &mut self,
        input: &(impl Buffer<B, Element = T> + ?Sized),
        output: &mut (impl BufferMut<B, Element = T> + ?Sized),
    ) -> Result<(), Error> {
        self.group([Call::all_gather(input, output)])
    }

    /// Combines all ranks' `input`s, and leaves block `r` of the result in rank `r`'s `output`.
    #[track_caller]
    pub fn reduce_scatter<T: Element>(
        &mut self,
        input: &(impl Buffer<B, Element = T> + ?Sized),
        output: &mut (impl BufferMut<B, Element = T> + ?Sized),
        op: ReduceOp,
    ) -> Result<(), Error> {
        self.group([Call::reduce_scatter(input, output, op)])
    }

    /// Sends block `r` of `input` to rank `r`, and puts what rank `r` sends into block `r` of
    /// `output`. For blocks of different sizes, [`group`](Self::group) sends and receives.
    #[track_caller]
    pub fn all_to_all<T: Element>(
        &mut self,
        input: &(impl Buffer<B, Element = T> + ?Sized),
        output: &mut (impl BufferMut<B, Element = T> + ?Sized),
    ) -> Result<(), Error> {
        self.group([Call::all_to_all(input, output)])
    }

    /// Puts every rank's `input` into the `output` of rank `root`. On other ranks `output` is left
    /// alone, and may be empty.
    #[track_caller]
    pub fn gather<T: Element>(
        &mut self,
        input: &(impl Buffer<B, Element = T> + ?Sized),
        output: &mut (impl BufferMut<B, Element = T> + ?Sized),
        root: u32,
    ) -> Result<(), Error> {
        self.group([Call::gather(input, output, root)])
    }

    /// Puts block `r` of the `input` of rank `root` into rank `r`'s `output`. On other ranks `input`
    /// is not read, and may be empty.
    #[track_caller]
    pub fn scatter<T: Element>(
        &mut self,
        input: &(impl Buffer<B, Element = T> + ?Sized),
        output: &mut (impl BufferMut<B, Element = T> + ?Sized),
        root: u32,
    ) -> Result<(), Error> {
        self.group([Call::scatter(input, output, root)])
    }

    /// Sends to `peer`, which may wait until it receives. Ranks that send to each other must
    /// [`group`](Self::group) the send with the receive.
    #[track_caller]
    pub fn send(&mut self, buffer: &(impl Buffer<B> + ?Sized), peer: u32) -> Result<(), Error> {
        self.group([Call::send(buffer, peer)])
    }

    /// Receives the next send of `peer`, which must have this buffer's size and type.
    #[track_caller]
    pub fn recv(
        &mut self,
        buffer: &mut (impl BufferMut<B> + ?Sized),
        peer: u32,
    ) -> Result<(), Error> {
        self.group([Call::recv(buffer, peer)])
    }

    /// Returns once every rank has called it, on NCCL too.
    #[track_caller]
    pub fn barrier(&mut self) -> Result<(), Error> {
        self.group([Call::barrier()])?;
        self.synchronize()
    }
}
