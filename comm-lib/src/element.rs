//! The types that buffers can hold, and the ways to combine them.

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
}

/// A type that collectives can carry.
pub trait Element: Sealed {}

pub trait Sealed: bytemuck::Pod {
    const TYPE: DataType;

    fn combine(self, other: Self, op: ReduceOp) -> Self;
}

macro_rules! elements {
    ($add:ident, $mul:ident: $($type:ty = $name:ident),*) => {$(
        impl Element for $type {}

        impl Sealed for $type {
            const TYPE: DataType = DataType::$name;

            #[inline]
            fn combine(self, other: Self, op: ReduceOp) -> Self {
                match op {
                    ReduceOp::Sum => self.$add(other),
                    ReduceOp::Product => self.$mul(other),
                    ReduceOp::Min => self.min(other),
                    ReduceOp::Max => self.max(other),
                }
            }
        }
    )*};
}

use std::ops::{Add, Mul};
elements!(add, mul: f32 = F32, f64 = F64);
elements!(wrapping_add, wrapping_mul: i8 = I8, u8 = U8, i32 = I32, u32 = U32, i64 = I64, u64 = U64);
