//! The picture of ranks against collectives. Ranks whose rows look alike share one.

use std::collections::{BTreeSet, HashMap};

use rankwarden_protocol::{Op, Rank, Signature};

use super::sheet::Sheet;
use super::strips;
use crate::facts::Blame;
use crate::names::Names;
use crate::{Answer, advice, text};

const MAX_PANELS: usize = 5;
const MAX_COLUMNS: usize = 30;
const MAX_COLUMNS_OF_PANEL: usize = 20;
const MAX_ROWS: usize = 32;

pub struct Grid {
    pub panels: Vec<Panel>,
    pub rows: Vec<Row>,
    /// What is left out.
    pub notes: Vec<String>,
}

pub struct Panel {
    pub title: String,
    pub columns: Vec<Column>,
}

pub struct Column {
    /// Counted from 1.
    pub number: u64,
    /// Whether numbers are skipped before it.
    pub after_gap: bool,
}

pub struct Row {
    pub ranks: String,
    pub size: usize,
    pub blame: Blame,
    /// By panel, then by column.
    pub cells: Vec<Vec<Cell>>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Cell {
    pub state: State,
    pub op: Option<Op>,
    /// What it asked for, where its peers asked for something else.
    pub odd: Option<Signature>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum State {
    Finished,
    Started,
    Unfinished,
    Issued,
    Missing,
    NoRecord,
    Blank,
}

impl State {
    /// Its class in the style sheet, and its meaning.
    pub fn look(self) -> (&'static str, &'static str) {
        match self {
            Self::Finished => ("finished", "finished"),
            Self::Started => ("started", "started, unfinished"),
            Self::Unfinished => ("unfinished", "issued, unfinished"),
            Self::Issued => ("issued", "issued, end not recorded"),
            Self::Missing => ("missing", "not issued, though a peer has"),
            Self::NoRecord => ("unrecorded", "no record"),
            Self::Blank => ("blank", "not reached"),
        }
    }
}

impl Cell {
    pub fn letters(&self) -> &'static str {
        self.op.map_or("", letters)
    }

    pub fn title(&self) -> String {
        let what = self.odd.map(|odd| odd.to_string()).or(self.op.map(|op| op.to_string()));
        what.map_or(String::new(), |what| what + ": ") + self.state.look().1
    }
}

fn letters(op: Op) -> &'static str {
    match op {
        Op::AllReduce => "AR",
        Op::Broadcast => "BC",
        Op::Reduce => "RD",
        Op::AllGather => "AG",
        Op::ReduceScatter => "RS",
        Op::AllToAll => "AA",
        Op::Gather => "GA",
        Op::Scatter => "SC",
        Op::Barrier => "BA",
        Op::Send => "TX",
        Op::Recv => "RX",
        Op::Other => "?",
    }
}

impl Grid {
    /// `None` if no rank's place in its collectives is known.
    pub fn of(answer: &Answer) -> Option<Self> {
        let all = strips::panels(answer).into_iter();
        let mut all: Vec<_> =
            all.map(|(kind, strips)| Sheet::new(answer, kind.series, strips)).collect();
        let names = Names::of(answer.case);
        all.sort_by_cached_key(|sheet| sheet.interest(answer, &names));
        let mut notes = Vec::from_iter(text::more(all.len().saturating_sub(MAX_PANELS), "panel"));
        all.truncate(MAX_PANELS);
        let width = MAX_COLUMNS.checked_div(all.len())?.min(MAX_COLUMNS_OF_PANEL);
        let columns: Vec<_> = all.iter().map(|sheet| sheet.columns(answer, width)).collect();

        let mut alike: HashMap<(Blame, Vec<Vec<Cell>>), Vec<Rank>> = HashMap::new();
        for rank in 0..advice::world_size(answer.case) {
            let comms = answer.rank(rank).map_or(&[][..], |rank| &rank.comms);
            let recorded = comms.iter().any(|comm| comm.position.is_some());
            let cells =
                all.iter().zip(&columns).map(|(sheet, seqs)| sheet.row(rank, recorded, seqs));
            alike.entry((answer.blame(rank), cells.collect())).or_default().push(rank);
        }
        // Where not all fit, the rare rows say most, and the commonest shows what is usual.
        let mut rows = Vec::from_iter(alike);
        let commonest = rows.iter().map(|(_, ranks)| (ranks.len(), ranks[0])).max()?;
        rows.sort_by_key(|((blame, _), ranks)| {
            (ranks[0] != commonest.1, *blame, ranks.len(), ranks[0])
        });
        let rest = rows.split_off(rows.len().min(MAX_ROWS));
        let hidden = text::count(rest.iter().map(|(_, ranks)| ranks.len()).sum(), "rank");
        notes.extend(text::more(rest.len(), "row").map(|more| format!("{more}, of {hidden}")));
        rows.sort_by_key(|((blame, _), ranks)| (*blame, ranks.len(), ranks[0]));

        let rows = rows.into_iter().map(|((blame, cells), ranks)| Row {
            ranks: text::ranks(&ranks),
            size: ranks.len(),
            blame,
            cells,
        });
        let panels = all.iter().zip(&columns).map(|(sheet, seqs)| sheet.panel(seqs, &names));
        Some(Self { panels: panels.collect(), rows: rows.collect(), notes })
    }

    fn cells(&self) -> impl Iterator<Item = &Cell> {
        self.rows.iter().flat_map(|row| &row.cells).flatten()
    }

    /// The class and the meaning of each look that is used.
    pub fn legend(&self) -> Vec<(&'static str, &'static str)> {
        let states: BTreeSet<_> = self.cells().map(|cell| cell.state).collect();
        let states = states.into_iter().filter(|state| *state != State::Blank).map(State::look);
        let odd = self.cells().any(|cell| cell.odd.is_some());
        states.chain(odd.then_some(("odd", "differs from its peers"))).collect()
    }

    /// The letters of each operation that is shown.
    pub fn operations(&self) -> Vec<(&'static str, Op)> {
        let ops: BTreeSet<_> = self.cells().filter_map(|cell| cell.op).collect();
        ops.into_iter().map(|op| (letters(op), op)).collect()
    }
}
