//! Copies records out of a page's file while its writer may be changing them.
//!
//! A read from a file promises neither an order among its bytes nor whole words. So a record counts
//! as whole only once three copies in a row agree: its first word, a tag or a version that changes
//! whenever the record is rewritten, was then the same before and after the middle copy.

use std::io;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{Ordering, fence};

use bytemuck::{Pod, bytes_of, cast_slice, cast_slice_mut};

/// A reader never waits for the writer, so the tries are bounded.
const MAX_COPIES: usize = 10;

/// A copy of a table whose records are unused while their first word is 0.
pub struct Table<T> {
    records: Vec<T>,
    /// The sorted indices of the records that changed within three copies.
    moving: Vec<usize>,
}

impl<T: Pod> Table<T> {
    pub fn empty() -> Self {
        Self { records: Vec::new(), moving: Vec::new() }
    }

    /// Copies `count` records from `offset`. It fails if the file is too short.
    pub fn read(file: &impl FileExt, offset: usize, count: usize) -> io::Result<Self> {
        let mut records = vec![T::zeroed(); count];
        fill(file, offset, &mut records)?;
        let first = records.iter().position(is_used);
        let mut span = first.zip(records.iter().rposition(is_used));
        // What the latest copy changed, and what the latest two did.
        let (mut changed, mut moving, mut again) = (Vec::new(), Vec::new(), Vec::new());
        for copies in 2..=MAX_COPIES {
            let Some((first, last)) = span else { break };
            again.resize(last - first + 1, T::zeroed());
            fill(file, offset + first * size_of::<T>(), &mut again)?;
            moving = std::mem::replace(&mut changed, update(&mut records, first, &again));
            moving.extend(&changed);
            moving.sort_unstable();
            if copies >= 3 {
                span = moving.first().copied().zip(moving.last().copied());
            }
        }
        Ok(Self { records, moving })
    }

    /// The records in use, with their places. One that is not whole has its latest value.
    pub fn used(&self) -> impl Iterator<Item = (usize, &T)> {
        self.records.iter().enumerate().filter(|(_, record)| is_used(*record))
    }

    /// The record at `place`, if it is in use and had this value at one moment.
    pub fn whole(&self, place: usize) -> Option<&T> {
        self.records
            .get(place)
            .filter(|record| is_used(*record) && self.moving.binary_search(&place).is_err())
    }
}

/// Puts `new` into `records` from `first` on, and returns the places that this changed.
fn update<T: Pod>(records: &mut [T], first: usize, new: &[T]) -> Vec<usize> {
    let old = &mut records[first..first + new.len()];
    if cast_slice::<T, u8>(old) == cast_slice::<T, u8>(new) {
        return Vec::new();
    }
    let differs = |at: &usize| bytes_of(&old[*at]) != bytes_of(&new[*at]);
    let changed = (0..new.len()).filter(differs).map(|at| first + at).collect();
    old.copy_from_slice(new);
    changed
}

/// Copies a value once. It fails if the file is too short.
pub fn once<T: Pod>(file: &impl FileExt, offset: usize) -> io::Result<T> {
    let mut value = [T::zeroed()];
    fill(file, offset, &mut value)?;
    Ok(value[0])
}

fn is_used<T: Pod>(record: &T) -> bool {
    bytes_of(record)[..size_of::<u64>()] != [0; size_of::<u64>()]
}

fn fill<T: Pod>(file: &impl FileExt, offset: usize, values: &mut [T]) -> io::Result<()> {
    file.read_exact_at(cast_slice_mut(values), offset as u64)?;
    // The next copy must not see older memory than this one did.
    fence(Ordering::Acquire);
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    /// A file of one record, which is a function of how often it has been read.
    struct Changing<F>(Cell<u64>, F);

    impl<F: Fn(u64) -> [u64; 2]> FileExt for Changing<F> {
        fn read_at(&self, buffer: &mut [u8], _: u64) -> io::Result<usize> {
            buffer.copy_from_slice(bytes_of(&self.1(self.0.replace(self.0.get() + 1))));
            Ok(buffer.len())
        }

        fn write_at(&self, _: &[u8], _: u64) -> io::Result<usize> {
            Err(io::ErrorKind::Unsupported.into())
        }
    }

    fn copied(content: impl Fn(u64) -> [u64; 2]) -> Option<([u64; 2], bool)> {
        let table = Table::<[u64; 2]>::read(&Changing(Cell::new(0), content), 0, 1).unwrap();
        let (place, record) = table.used().next()?;
        Some((*record, table.whole(place).is_some()))
    }

    #[test]
    fn a_record_is_whole_only_when_three_copies_agree() {
        assert_eq!(copied(|read| if read < 2 { [2, 10] } else { [2, 20] }), Some(([2, 20], true)));
        assert_eq!(copied(|read| [1, read / 2]), Some(([1, 4], false)));
        assert_eq!(copied(|read| if read == 0 { [1, 10] } else { [0, 10] }), None);
    }
}
