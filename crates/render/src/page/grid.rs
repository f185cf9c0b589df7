//! The picture of ranks against collectives. Ranks whose rows look alike share one.

use std::collections::{BTreeSet, HashMap};

use rankwarden_protocol::{Op, Rank};

use super::panel::{Cell, CellState, Panel, PanelData, letters};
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

pub struct Row {
    pub ranks: String,
    pub size: usize,
    pub blame: Blame,
    /// By panel, then by column.
    pub cells: Vec<Vec<Cell>>,
}

impl Grid {
    /// `None` if no rank's place in its collectives is known.
    pub fn of(answer: &Answer) -> Option<Self> {
        let all = strips::panels(answer).into_iter();
        let mut all: Vec<_> =
            all.map(|(kind, strips)| PanelData::new(answer, kind.series, strips)).collect();
        let names = Names::of(answer.case);
        all.sort_by_cached_key(|data| data.interest(answer, &names));
        let mut notes = Vec::from_iter(text::more(all.len().saturating_sub(MAX_PANELS), "panel"));
        all.truncate(MAX_PANELS);
        let width = MAX_COLUMNS.checked_div(all.len())?.min(MAX_COLUMNS_OF_PANEL);
        let columns: Vec<_> = all.iter().map(|data| data.columns(answer, width)).collect();

        let mut alike: HashMap<(Blame, Vec<Vec<Cell>>), Vec<Rank>> = HashMap::new();
        for rank in 0..advice::world_size(answer.case) {
            let comms = answer.rank(rank).map_or(&[][..], |rank| &rank.comms);
            let recorded = comms.iter().any(|comm| comm.position.is_some());
            let cells = all.iter().zip(&columns).map(|(data, seqs)| data.row(rank, recorded, seqs));
            alike.entry((answer.blame(rank), cells.collect())).or_default().push(rank);
        }
        // If not all rows fit, keep the rarest, and the most common one for comparison.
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
        let panels = all.iter().zip(&columns).map(|(data, seqs)| data.panel(seqs, &names));
        Some(Self { panels: panels.collect(), rows: rows.collect(), notes })
    }

    fn cells(&self) -> impl Iterator<Item = &Cell> {
        self.rows.iter().flat_map(|row| &row.cells).flatten()
    }

    /// The CSS class and the meaning of each style that is used.
    pub fn legend(&self) -> Vec<(&'static str, &'static str)> {
        let states: BTreeSet<_> = self.cells().map(|cell| cell.state).collect();
        let states =
            states.into_iter().filter(|state| *state != CellState::Blank).map(CellState::style);
        let odd = self.cells().any(|cell| cell.odd.is_some());
        states.chain(odd.then_some(("odd", "differs from its peers"))).collect()
    }

    /// The letters of each operation that is shown.
    pub fn operations(&self) -> Vec<(&'static str, Op)> {
        let ops: BTreeSet<_> = self.cells().filter_map(|cell| cell.op).collect();
        ops.into_iter().map(|op| (letters(op), op)).collect()
    }
}
