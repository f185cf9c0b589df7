//! One collective, and the part of it on which all ranks must agree.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Declares an enum with a stable number (for the health page) and a name (for people and JSON).
macro_rules! coded {
    ($(#[$doc:meta])* $name:ident { $($variant:ident = $code:literal, $text:literal;)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
        #[derive(Serialize, Deserialize)]
        #[repr(u8)]
        pub enum $name {
            $(#[doc = concat!("`", $text, "`")] #[serde(rename = $text)] $variant = $code,)*
            /// One that this version has no name for.
            #[default]
            #[serde(rename = "other", other)]
            Other = 0,
        }

        impl $name {
            /// The inverse of `as u8`.
            pub fn from_code(code: u8) -> Self {
                match code {
                    $($code => Self::$variant,)*
                    _ => Self::Other,
                }
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(match self {
                    $(Self::$variant => $text,)*
                    Self::Other => "other",
                })
            }
        }
    };
}

coded! {
    /// A kind of operation.
    Op {
        AllReduce = 1, "all-reduce";
        Broadcast = 2, "broadcast";
        Reduce = 3, "reduce";
        AllGather = 4, "all-gather";
        ReduceScatter = 5, "reduce-scatter";
        AllToAll = 6, "all-to-all";
        Gather = 7, "gather";
        Scatter = 8, "scatter";
        Barrier = 9, "barrier";
        Send = 10, "send";
        Recv = 11, "receive";
    }
}

coded! {
    /// The type of a buffer's elements.
    DataType {
        I8 = 1, "i8";
        U8 = 2, "u8";
        I32 = 3, "i32";
        U32 = 4, "u32";
        I64 = 5, "i64";
        U64 = 6, "u64";
        F16 = 7, "f16";
        F32 = 8, "f32";
        F64 = 9, "f64";
        Bf16 = 10, "bf16";
        F8E4m3 = 11, "f8e4m3";
        F8E5m2 = 12, "f8e5m2";
    }
}

impl Op {
    /// Whether it joins two ranks, not a whole communicator.
    pub fn is_point_to_point(self) -> bool {
        matches!(self, Self::Send | Self::Recv)
    }

    /// Whether one rank is the source or the destination of the data.
    pub fn has_root(self) -> bool {
        matches!(self, Self::Broadcast | Self::Reduce | Self::Gather | Self::Scatter)
    }
}

/// What every rank must pass alike to one collective.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize,
)]
pub struct Signature {
    /// The operation.
    pub op: Op,
    /// Elements; 0 where ranks may differ, as in an uneven all-to-all.
    pub count: u64,
    /// Their type.
    pub data_type: DataType,
    /// The root's (or, for send and receive, the peer's) rank in the communicator, where known.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub root: Option<u32>,
}

impl Signature {
    /// The length of its elements together, if their type is known.
    pub fn bytes(&self) -> Option<u64> {
        let width = match self.data_type {
            DataType::I8 | DataType::U8 | DataType::F8E4m3 | DataType::F8E5m2 => 1,
            DataType::F16 | DataType::Bf16 => 2,
            DataType::I32 | DataType::U32 | DataType::F32 => 4,
            DataType::I64 | DataType::U64 | DataType::F64 => 8,
            DataType::Other => return None,
        };
        Some(self.count.saturating_mul(width))
    }

    /// This signature's term in a [`Digest`](crate::Digest). Pages of different releases are
    /// compared, so the function is part of the page format.
    #[inline]
    pub fn hash_at(&self, seq: u64) -> u64 {
        let root = self.root.map_or(0, |root| u64::from(root) + 1);
        let kind = self.op as u64 | (self.data_type as u64) << 8 | root << 16;
        mix(mix(mix(seq) ^ self.count) ^ kind)
    }
}

/// The finaliser of SplitMix64.
#[inline]
fn mix(x: u64) -> u64 {
    let x = x.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let x = (x ^ x >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let x = (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ x >> 31
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.op)?;
        match (self.count, self.data_type) {
            (0, _) => {}
            (count, DataType::Other) => write!(f, " of {count} elements")?,
            // PyTorch broadcasts any tensor as bytes.
            (count, DataType::I8) if self.op == Op::Broadcast => write!(f, " of {count} bytes")?,
            (count, data_type) => write!(f, " of {count} {data_type}")?,
        }
        match self.root {
            Some(root) if self.op.has_root() => write!(f, " with root {root}"),
            _ => Ok(()),
        }
    }
}

/// One collective as one rank issued it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Collective {
    /// Its place in its [`Lane`](crate::Lane), from 0.
    pub seq: u64,
    /// What was asked for.
    #[serde(flatten)]
    pub signature: Signature,
}

#[cfg(test)]
mod tests {
    use super::*;

    const BASE: Signature =
        Signature { op: Op::Broadcast, count: 8, data_type: DataType::F32, root: Some(0) };

    #[test]
    fn every_field_and_the_place_change_the_hash() {
        let others = [
            Signature { op: Op::Reduce, ..BASE }.hash_at(3),
            Signature { count: 9, ..BASE }.hash_at(3),
            Signature { data_type: DataType::I32, ..BASE }.hash_at(3),
            Signature { root: Some(1), ..BASE }.hash_at(3),
            BASE.hash_at(4),
        ];
        assert!(!others.contains(&BASE.hash_at(3)));
    }

    #[test]
    fn an_operation_from_a_later_release_reads_as_other() {
        assert_eq!(serde_json::from_str::<Op>("\"all-gather-v\"").unwrap(), Op::Other);
        assert_eq!(Op::from_code(200), Op::Other);
    }
}
