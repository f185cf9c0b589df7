//! One communicator's slot as a reader sees it. A slot is large and most of it is seldom needed, so
//! its tables are copied only when they are asked for, and its ring in parts.

use std::cell::{Cell, OnceCell};
use std::fs::File;
use std::io;
use std::mem::offset_of;
use std::ops::Range;

use bytemuck::Pod;
use rankwarden_protocol::{Collective, Stage, TracedOperation, Transfer};

use crate::copy::{self, Table};
use crate::layout::{
    self, CommSlot, Entry, LANES, PEERS, RING, STEPS, SlotHead, TRANSFERS, file_len,
};

/// Entries of the ring that are copied together.
const PART: usize = 32;

pub struct SlotView<'a> {
    file: &'a File,
    offset: usize,
    /// From before anything else was read.
    generation: u64,
    pub head: SlotHead<u64>,
    ring_parts: [OnceCell<Table<Entry<u64>>>; RING / PART],
    /// Why a table could not be copied, and was taken as empty.
    error: Cell<Option<io::Error>>,
}

impl<'a> SlotView<'a> {
    /// `None` if the slot holds no communicator at this moment.
    pub fn open(file: &'a File, index: usize) -> io::Result<Option<Self>> {
        let offset = file_len(index);
        let generation = copy::once::<u64>(file, offset)?;
        if generation == 0 || generation % 2 == 1 {
            return Ok(None);
        }
        // A very busy rank's counters change between any two copies; the latest copy is then used.
        let head = Table::<SlotHead<u64>>::read(file, offset, 1)?;
        let Some((_, &head)) = head.used().next() else { return Ok(None) };
        let (ring_parts, error) = Default::default();
        Ok(Some(Self { file, offset, generation, head, ring_parts, error }))
    }

    pub fn id(&self) -> String {
        format!("{:016x}", self.head.id)
    }

    pub fn name(&self) -> String {
        let bytes = self.head.name.iter().flat_map(|word| word.to_le_bytes());
        let name: Vec<_> = bytes.take_while(|byte| *byte != 0).collect();
        String::from_utf8_lossy(&name).into_owned()
    }

    /// Call this last: whether all that was read is of one communicator. It fails if any part could not
    /// be read.
    pub fn is_unchanged(&self) -> io::Result<bool> {
        match self.error.take() {
            Some(error) => Err(error),
            None => Ok(copy::once::<u64>(self.file, self.offset)? == self.generation),
        }
    }

    pub fn lanes(&self) -> Table<layout::LaneRecord<u64>> {
        self.table(offset_of!(CommSlot, lanes), LANES)
    }

    /// Each word of a peer is a counter by itself, so a copy need not be whole.
    pub fn peers(&self) -> Table<layout::Peer<u64>> {
        self.table(offset_of!(CommSlot, peers), PEERS)
    }

    /// Likewise.
    pub fn traffic(&self) -> Table<layout::TrafficRecord<u64>> {
        self.table(offset_of!(CommSlot, traffic), PEERS)
    }

    /// The unfinished transfers, and whether each is whole. One that is not is moving.
    pub fn transfers(&self) -> Vec<(Transfer, bool)> {
        if self.head.transfers_begun == 0 {
            return Vec::new();
        }
        let table =
            self.table::<layout::TransferRecord<u64>>(offset_of!(CommSlot, transfers), TRANSFERS);
        table.used().map(|(place, it)| (it.describe(), table.whole(place).is_some())).collect()
    }

    /// All of the ring's entries, oldest first. They are copied at once, and not kept.
    pub fn entries(&self) -> impl Iterator<Item = Entry<u64>> {
        let used = self.head.issued.min(RING as u64) as usize;
        let ring = self.table::<Entry<u64>>(offset_of!(CommSlot, ring), used);
        self.kept().filter_map(move |index| {
            ring.whole(index as usize % RING).filter(|entry| entry.index() == index).copied()
        })
    }

    /// The indices of the operations that the ring still holds.
    pub fn kept(&self) -> Range<u64> {
        self.head.issued.saturating_sub(RING as u64)..self.head.issued
    }

    /// The entry of an operation, unless it is being written or the ring has moved past it.
    pub fn entry(&self, index: u64) -> Option<&Entry<u64>> {
        let place = index as usize % RING;
        self.ring_part(place / PART).whole(place % PART).filter(|entry| entry.index() == index)
    }

    fn ring_part(&self, part: usize) -> &Table<Entry<u64>> {
        let offset = offset_of!(CommSlot, ring) + part * PART * size_of::<Entry>();
        self.ring_parts[part].get_or_init(|| self.table(offset, PART))
    }

    fn table<T: Pod>(&self, offset: usize, count: usize) -> Table<T> {
        Table::read(self.file, self.offset + offset, count).unwrap_or_else(|error| {
            self.error.set(Some(error));
            Table::empty()
        })
    }
}

impl layout::TransferRecord<u64> {
    fn describe(&self) -> Transfer {
        let stage = self.stages.to_le_bytes()[(self.finished % STEPS) as usize];
        Transfer {
            operation: self.operation,
            route: layout::unpack_route(self.route),
            relayed_for: self.relayed_for.checked_sub(1).map(|rank| rank as u32),
            step: self.finished as u32,
            steps: self.steps as u32,
            waits_for: Stage::from_code(stage),
            moved_at: self.moved_at,
        }
    }
}

impl Entry<u64> {
    /// Its operation's place among all of its communicator's, from 0.
    pub fn index(&self) -> u64 {
        self.tag - 1
    }

    pub fn is_collective(&self) -> bool {
        !layout::unpack(self.kind, self.count).op.is_point_to_point()
    }

    pub fn collective(&self) -> Collective {
        Collective { seq: self.seq, signature: layout::unpack(self.kind, self.count) }
    }

    pub fn operation(&self) -> TracedOperation {
        let time = |time| Some(time).filter(|time| *time > 0);
        TracedOperation {
            number: self.tag,
            signature: layout::unpack(self.kind, self.count),
            issued_at: self.issued_at,
            started_at: time(self.started_at),
            finished_at: time(self.finished_at),
        }
    }

    /// Whether its end will never be reported.
    pub fn is_unseen(&self) -> bool {
        self.parts == 0 && self.finished_at == 0
    }

    pub fn ends_early(&self) -> bool {
        self.kind & layout::ENDS_EARLY != 0
    }
}
