//! Reads a communicator's [`Trace`]: its operations, its unfinished transfers and its traffic.

use rankwarden_protocol::{Stage, Trace, TracedOperation, Traffic, Transfer};

use crate::layout::{self, RING, STEPS, Slot};
use crate::reader::{kept, load, name_of};
use crate::writer::now;
use crate::{Page, PageReader, Token};

/// Operations shown in each state.
const SHOWN: usize = 20;

impl PageReader {
    /// The trace of each communicator.
    pub fn traces(&self) -> Vec<Trace> {
        self.slots().iter().filter_map(read).collect()
    }

    /// The trace of the communicator to which this rank's plugin gave this [tag](Page::tag).
    pub fn tagged_trace(&self, tag: u64, rank: u32) -> Option<Trace> {
        let tagged = self.slots().iter().filter(|slot| load(&slot.tag) == tag);
        tagged.filter_map(read).find(|trace| trace.rank == rank)
    }
}

impl Page {
    /// The trace of one communicator.
    pub fn trace(&self, comm: Token) -> Option<Trace> {
        read(self.slot(comm)?)
    }
}

fn read(slot: &Slot) -> Option<Trace> {
    let generation = load(&slot.generation);
    if generation == 0 || generation % 2 == 1 {
        return None;
    }
    let mut transfers: Vec<_> = slot.transfers.iter().filter_map(read_transfer).collect();
    transfers.sort_by_key(|t| (t.operation, t.route.peer, t.route.channel, t.route.sending));
    let mut trace = Trace {
        id: format!("{:016x}", load(&slot.id)),
        name: name_of(slot),
        rank: load(&slot.rank) as u32,
        read_at: now(),
        peers: traffic(slot, &transfers),
        transfers,
        ..Trace::default()
    };
    let (indices, finished_upto) = (kept(slot), load(&slot.finished_upto));
    for index in indices {
        let Some((op, parts)) = read_operation(slot, index) else { continue };
        let overtaken = index < finished_upto && !op.signature.op.is_point_to_point();
        match op {
            _ if op.finished_at.is_some() || overtaken => trace.past.push(op),
            TracedOperation { started_at: Some(_), .. } => trace.current.push(op),
            _ if parts == 0 => trace.unseen.push(op),
            _ => trace.pending.push(op),
        }
    }
    for latest in [&mut trace.past, &mut trace.unseen] {
        latest.drain(..latest.len().saturating_sub(SHOWN));
    }
    trace.pending.truncate(SHOWN);
    (load(&slot.generation) == generation).then_some(trace)
}

/// An operation, and how many of its parts have yet to finish.
pub fn read_operation(slot: &Slot, index: u64) -> Option<(TracedOperation, u64)> {
    let entry = &slot.ring[index as usize % RING];
    let tag = load(&entry.tag);
    let time = |word| Some(load(word)).filter(|time| *time > 0);
    let op = TracedOperation {
        number: index + 1,
        signature: layout::unpack(load(&entry.kind), load(&entry.count)),
        issued_at: load(&entry.issued_at),
        started_at: time(&entry.started_at),
        finished_at: time(&entry.finished_at),
    };
    let parts = load(&entry.parts);
    (tag == index + 1 && load(&entry.tag) == tag).then_some((op, parts))
}

pub fn read_transfer(transfer: &layout::Transfer) -> Option<Transfer> {
    let tag = Some(load(&transfer.tag)).filter(|tag| *tag > 0)?;
    let step = load(&transfer.finished);
    let read = Transfer {
        operation: load(&transfer.operation),
        route: layout::unpack_route(load(&transfer.route)),
        step: step as u32,
        steps: load(&transfer.steps) as u32,
        waits_for: Stage::from_code(load(&transfer.stages).to_le_bytes()[(step % STEPS) as usize]),
        moved_at: load(&transfer.moved_at),
    };
    (load(&transfer.tag) == tag).then_some(read)
}

fn traffic(slot: &Slot, transfers: &[Transfer]) -> Vec<Traffic> {
    let mut peers = std::collections::BTreeMap::new();
    for place in &slot.traffic {
        if let Some(peer) = load(&place.key).checked_sub(1).map(|peer| peer as u32) {
            let (sent_bytes, received_bytes) = (load(&place.sent), load(&place.received));
            peers.insert(peer, Traffic { peer, sent_bytes, received_bytes, ..Traffic::default() });
        }
    }
    for route in transfers.iter().map(|transfer| transfer.route) {
        let peer = route.peer;
        let traffic = peers.entry(peer).or_insert(Traffic { peer, ..Traffic::default() });
        traffic.unfinished_sends += u32::from(route.sending);
        traffic.unfinished_receives += u32::from(!route.sending);
    }
    peers.into_values().collect()
}
