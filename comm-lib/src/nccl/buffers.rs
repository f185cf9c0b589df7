//! cudarc's slices and views as buffers. Their views of bytes keep the events by which cudarc orders
//! work across streams.

use cudarc::driver::{CudaSlice, CudaView, CudaViewMut};

use super::Nccl;
use crate::backend::{Readable, Writable};
use crate::{Buffer, BufferMut, Element};

const FITS: &str = "a buffer holds its own bytes";

macro_rules! readable {
    ($($type:ty),*) => {$(
        impl<T: Element> Buffer<Nccl> for $type {
            type Element = T;
        }

        impl<T: Element> Readable<Nccl> for $type {
            #[inline]
            fn as_input(&self) -> (CudaView<'_, u8>, usize) {
                // SAFETY: an element is plain bytes.
                (unsafe { self.transmute(self.len() * size_of::<T>()) }.expect(FITS), self.len())
            }
        }
    )*};
}

macro_rules! writable {
    ($($type:ty),*) => {$(
        impl<T: Element> BufferMut<Nccl> for $type {}

        impl<T: Element> Writable<Nccl> for $type {
            #[inline]
            fn as_output(&mut self) -> (CudaViewMut<'_, u8>, usize) {
                let count = self.len();
                // SAFETY: any bytes are a valid element.
                (unsafe { self.transmute_mut(count * size_of::<T>()) }.expect(FITS), count)
            }
        }
    )*};
}

readable!(CudaSlice<T>, CudaView<'_, T>, CudaViewMut<'_, T>);
writable!(CudaSlice<T>, CudaViewMut<'_, T>);
