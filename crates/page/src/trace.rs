//! Reads a communicator's [`Trace`]: its operations, its unfinished transfers and its traffic.

use rankwarden_protocol::{Trace, TracedOperation, Traffic, Transfer};

use crate::view::SlotView;
use crate::writer::now;
use crate::{Page, PageReader, Token};

/// Operations shown in each state.
const SHOWN: usize = 20;

impl PageReader {
    /// The trace of each communicator.
    pub fn traces(&self) -> Vec<Trace> {
        self.readable_slots().filter_map(|slot| read(&slot)).collect()
    }

    /// The trace of the communicator to which this rank's plugin gave this [tag](Page::tag).
    pub fn tagged_trace(&self, tag: u64, rank: u32) -> Option<Trace> {
        let mut tagged = self
            .readable_slots()
            .filter(|slot| slot.head.tag == tag && slot.head.rank as u32 == rank);
        tagged.find_map(|slot| read(&slot))
    }
}

impl Page {
    /// The trace of one communicator.
    pub fn trace(&self, comm: Token) -> Option<Trace> {
        self.slot(comm)?;
        read(&SlotView::open(self.mapping.file(), comm.slot()).ok()??)
    }
}

fn read(slot: &SlotView) -> Option<Trace> {
    let whole = slot.transfers().into_iter().filter(|(_, is_whole)| *is_whole);
    let mut transfers: Vec<_> = whole.map(|(transfer, _)| transfer).collect();
    transfers.sort_by_key(|t| (t.operation, t.route.peer, t.route.channel, t.route.sending));
    let mut trace = Trace {
        id: slot.id(),
        name: slot.name(),
        rank: slot.head.rank as u32,
        read_at: now(),
        peers: traffic(slot, &transfers),
        transfers,
        ..Trace::default()
    };
    for entry in slot.entries() {
        let op = entry.operation();
        let overtaken = entry.index() < slot.head.finished_upto && entry.is_collective();
        match op {
            _ if op.finished_at.is_some() || overtaken => trace.past.push(op),
            TracedOperation { started_at: Some(_), .. } => trace.current.push(op),
            _ if entry.parts == 0 => trace.unseen.push(op),
            _ => trace.pending.push(op),
        }
    }
    for latest in [&mut trace.past, &mut trace.unseen] {
        latest.drain(..latest.len().saturating_sub(SHOWN));
    }
    trace.pending.truncate(SHOWN);
    slot.is_unchanged().ok()?.then_some(trace)
}

fn traffic(slot: &SlotView, transfers: &[Transfer]) -> Vec<Traffic> {
    let mut peers = std::collections::BTreeMap::new();
    for (_, place) in slot.traffic().used() {
        let (peer, sent_bytes, received_bytes) =
            ((place.key - 1) as u32, place.sent, place.received);
        peers.insert(peer, Traffic { peer, sent_bytes, received_bytes, ..Traffic::default() });
    }
    for route in transfers.iter().filter(|it| it.relayed_for.is_none()).map(|it| it.route) {
        let peer = route.peer;
        let traffic = peers.entry(peer).or_insert(Traffic { peer, ..Traffic::default() });
        traffic.unfinished_sends += u32::from(route.sending);
        traffic.unfinished_receives += u32::from(!route.sending);
    }
    peers.into_values().collect()
}
