//! The types that buffers can hold, and the ways to combine them.

use bytemuck::{cast_slice, cast_slice_mut};
use float8::{F8E4M3, F8E5M2};
use half::{bf16, f16};
use rankwarden_protocol::DataType;

/// How a reduction combines the ranks' values. Integers wrap around.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ReduceOp {
    /// Their sum.
    Sum,
    /// Their product.
    Product,
    /// The least.
    Min,
    /// The greatest.
    Max,
    /// Their mean; for floating-point types.
    Average,
}

/// A type that collectives can carry: `f32`, `f64`, [`f16`](struct@f16), [`bf16`], [`F8E4M3`],
/// [`F8E5M2`], and the integers of 8, 32 and 64 bits.
pub trait Element: SealedElement {}

pub trait SealedElement: bytemuck::Pod + Send + Sync + OnDevice {
    const TYPE: DataType;
}

#[cfg(feature = "nccl")]
pub trait OnDevice: cudarc::driver::DeviceRepr + cudarc::driver::ValidAsZeroBits {}
#[cfg(not(feature = "nccl"))]
pub trait OnDevice {}

trait Arithmetic: Element {
    /// For `Average` this only adds: the values were divided before.
    fn combine(self, other: Self, op: ReduceOp) -> Self;
    fn divide(self, by: u32) -> Self;
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl Arithmetic for $type {
            #[inline(always)]
            fn combine(self, other: Self, op: ReduceOp) -> Self {
                match op {
                    ReduceOp::Sum | ReduceOp::Average => self.wrapping_add(other),
                    ReduceOp::Product => self.wrapping_mul(other),
                    ReduceOp::Min => self.min(other),
                    ReduceOp::Max => self.max(other),
                }
            }

            fn divide(self, by: u32) -> Self {
                (i128::from(self) / i128::from(by)) as Self
            }
        }
    )*};
}

/// Each type is computed in `$wide`, and rounded back.
macro_rules! floats {
    ($($type:ty: $wide:ty, $widen:expr, $narrow:expr;)*) => {$(
        impl Arithmetic for $type {
            #[inline(always)]
            fn combine(self, other: Self, op: ReduceOp) -> Self {
                let (a, b): ($wide, $wide) = ($widen(self), $widen(other));
                $narrow(match op {
                    ReduceOp::Sum | ReduceOp::Average => a + b,
                    ReduceOp::Product => a * b,
                    ReduceOp::Min => a.min(b),
                    ReduceOp::Max => a.max(b),
                })
            }

            #[inline]
            fn divide(self, by: u32) -> Self {
                $narrow($widen(self) / by as $wide)
            }
        }
    )*};
}

integers!(i8, u8, i32, u32, i64, u64);
floats! {
    f32: f32, f32::from, f32::from;
    f64: f64, f64::from, f64::from;
    f16: f32, f16::to_f32, f16::from_f32;
    bf16: f32, bf16::to_f32, bf16::from_f32;
    F8E4M3: f32, |x: F8E4M3| x.to_f32(), F8E4M3::from_f32;
    F8E5M2: f32, |x: F8E5M2| x.to_f32(), F8E5M2::from_f32;
}

macro_rules! elements {
    ($($type:ty = $name:ident),*) => {
        $(
            impl Element for $type {}
            impl OnDevice for $type {}
            impl SealedElement for $type {
                const TYPE: DataType = DataType::$name;
            }
        )*

        /// The bytes of one element.
        pub fn width(data_type: DataType) -> usize {
            match data_type {
                $(DataType::$name => size_of::<$type>(),)*
                DataType::Other => 1,
            }
        }

        /// Combines `other` into `ours`, element by element. Both are aligned for the type.
        pub fn combine(data_type: DataType, op: ReduceOp, ours: &mut [u8], other: &[u8]) {
            match data_type {
                $(DataType::$name => combine_as::<$type>(op, ours, other),)*
                DataType::Other => {}
            }
        }

        /// Divides every element.
        pub fn divide(data_type: DataType, buffer: &mut [u8], by: u32) {
            match data_type {
                $(DataType::$name => {
                    cast_slice_mut(buffer).iter_mut().for_each(|x: &mut $type| *x = x.divide(by));
                })*
                DataType::Other => {}
            }
        }
    };
}

elements!(
    i8 = I8,
    u8 = U8,
    i32 = I32,
    u32 = U32,
    i64 = I64,
    u64 = U64,
    f16 = F16,
    bf16 = Bf16,
    f32 = F32,
    f64 = F64,
    F8E4M3 = F8E4m3,
    F8E5M2 = F8E5m2
);

fn combine_as<T: Arithmetic>(op: ReduceOp, ours: &mut [u8], other: &[u8]) {
    let pairs = cast_slice_mut::<u8, T>(ours).iter_mut().zip(cast_slice::<u8, T>(other));
    // One loop for each operation, so that each is vectorised.
    match op {
        ReduceOp::Sum | ReduceOp::Average => {
            pairs.for_each(|(a, b)| *a = b.combine(*a, ReduceOp::Sum));
        }
        ReduceOp::Product => pairs.for_each(|(a, b)| *a = b.combine(*a, ReduceOp::Product)),
        ReduceOp::Min => pairs.for_each(|(a, b)| *a = b.combine(*a, ReduceOp::Min)),
        ReduceOp::Max => pairs.for_each(|(a, b)| *a = b.combine(*a, ReduceOp::Max)),
    }
}
