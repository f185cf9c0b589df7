//! Finds NaN in any floating-point type, 64 bits at a time. The GPU's kernel tests words alike.
//!
//! Without its sign, a NaN is greater as an integer than any other value. Adding the right number to
//! each element therefore carries into the place of the sign for NaN alone, and never further.

use rankwarden_protocol::DataType;

use crate::element::width;

/// Bytes between two checks of the result; few enough to stay in the cache for a second pass.
const BLOCK: usize = 4096;

/// An element that is NaN in every type: its first bytes, as many as the type has.
pub const NAN_BYTES: [u8; 8] = [0xff; 8];

/// The test for one type, repeated for each element of a word.
#[derive(Clone, Copy)]
pub struct Pattern {
    /// All bits but the signs.
    pub magnitude: u64,
    /// What makes a NaN's magnitude carry.
    pub addend: u64,
    /// The bytes of an element.
    pub width: usize,
}

impl Pattern {
    /// `None` for a type that has no NaN.
    pub fn of(data_type: DataType) -> Option<Self> {
        // The greatest magnitude that is not NaN: infinity, which E4M3 does not have.
        let greatest: u64 = match data_type {
            DataType::F8E4m3 => 0x7e,
            DataType::F8E5m2 => 0x7c,
            DataType::F16 => 0x7c00,
            DataType::Bf16 => 0x7f80,
            DataType::F32 => f32::INFINITY.to_bits().into(),
            DataType::F64 => f64::INFINITY.to_bits(),
            _ => return None,
        };
        let width = width(data_type);
        let element = u64::MAX >> (64 - 8 * width);
        let (each, magnitude) = (u64::MAX / element, element >> 1);
        Some(Self { magnitude: magnitude * each, addend: (magnitude - greatest) * each, width })
    }

    /// The index of the first NaN.
    pub fn find(self, buffer: &[u8]) -> Option<u64> {
        let (block, bytes) = buffer.chunks(BLOCK).enumerate().find(|(_, bytes)| self.any(bytes))?;
        let within = bytes.chunks(self.width).position(|element| self.any(element))?;
        Some((block * BLOCK / self.width + within) as u64)
    }

    /// Has no branch in its loop, so the compiler vectorises it.
    fn any(self, bytes: &[u8]) -> bool {
        let (words, rest) = bytes.as_chunks::<8>();
        let mut last = [0; 8];
        last[..rest.len()].copy_from_slice(rest);
        let carries = |word: &[u8; 8]| (u64::from_ne_bytes(*word) & self.magnitude) + self.addend;
        words.iter().fold(carries(&last), |all, word| all | carries(word)) & !self.magnitude != 0
    }
}

#[cfg(test)]
mod tests {
    use bytemuck::cast_slice;
    use half::{bf16, f16};

    use super::*;

    fn find(data_type: DataType, bytes: &[u8]) -> Option<u64> {
        Pattern::of(data_type).unwrap().find(bytes)
    }

    #[test]
    fn exactly_the_nans_of_each_type_are_found() {
        for bits in 0..=u16::MAX {
            let found = |data_type, bytes: &[u8]| find(data_type, bytes).is_some();
            let bytes = bits.to_ne_bytes();
            assert_eq!(found(DataType::F16, &bytes), f16::from_bits(bits).is_nan());
            assert_eq!(found(DataType::Bf16, &bytes), bf16::from_bits(bits).is_nan());
            // The wide types' leading bits, with the least and the greatest of the rest.
            for rest in [0, 1, u64::MAX] {
                let single = f32::from_bits(u32::from(bits) << 16 | rest as u32 & 0xffff);
                assert_eq!(found(DataType::F32, &single.to_ne_bytes()), single.is_nan());
                let double = f64::from_bits(u64::from(bits) << 48 | rest & (u64::MAX >> 16));
                assert_eq!(found(DataType::F64, &double.to_ne_bytes()), double.is_nan());
            }
        }
        let nans = |data_type| -> Vec<u8> {
            (0..=u8::MAX).filter(|byte| find(data_type, &[*byte]).is_some()).collect()
        };
        assert_eq!(nans(DataType::F8E4m3), [0x7f, 0xff]);
        assert_eq!(nans(DataType::F8E5m2), [0x7d, 0x7e, 0x7f, 0xfd, 0xfe, 0xff]);
    }

    #[test]
    fn the_first_index_is_given_wherever_it_lies() {
        let length = BLOCK + 3;
        let clean = vec![f16::NEG_INFINITY; length];
        assert_eq!(find(DataType::F16, cast_slice(&clean)), None);
        for first in (0..9).chain(BLOCK / 2 - 1..BLOCK / 2 + 1).chain(length - 5..length) {
            let mut buffer = clean.clone();
            buffer[first] = f16::NAN;
            buffer[length - 1] = f16::NAN;
            assert_eq!(find(DataType::F16, cast_slice(&buffer)), Some(first as u64));
        }
    }
}
