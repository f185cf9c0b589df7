//! The picture of ranks against collectives. Ranks whose rows look alike share one.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};

use rankwarden_protocol::{Cause, Op, Rank, Signature};

use super::strips::{self, Series, Strip};
use crate::facts::{Blame, comm_name};
use crate::text::{self, NAME, clean};
use crate::{Answer, advice};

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
    op: Option<Op>,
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
        all.sort_by_cached_key(|sheet| sheet.interest(answer));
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
        let panels = all.iter().zip(&columns).map(|(sheet, seqs)| sheet.panel(seqs));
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

/// All that one panel could show.
struct Sheet<'a> {
    series: Series,
    strips: Vec<Strip<'a>>,
    /// For each collective on which ranks differ, the signature that most of them gave, if any.
    disputed: HashMap<(&'a str, u64), Option<Signature>>,
}

impl<'a> Sheet<'a> {
    fn new(answer: &Answer, series: Series, strips: Vec<Strip<'a>>) -> Self {
        // Ranks may rightly differ. Whether these do wrongly is for the verdict to say.
        let compare = answer.verdict.cause == Cause::Mismatch && series != Series::PointToPoint;
        let mut votes: HashMap<_, BTreeMap<Signature, usize>> = HashMap::new();
        for strip in strips.iter().filter(|_| compare) {
            for (seq, signature) in strip.signatures() {
                let tally = votes.entry((strip.comm.id.as_str(), seq)).or_default();
                *tally.entry(signature).or_default() += 1;
            }
        }
        let disputed = votes.into_iter().filter(|(_, tally)| tally.len() > 1).map(|(at, tally)| {
            let all: usize = tally.values().sum();
            (at, tally.into_iter().find(|(_, votes)| 2 * votes > all).map(|(usual, _)| usual))
        });
        Self { series, disputed: disputed.collect(), strips }
    }

    /// Less for a panel that says more: one in which a culprit is held up, then any rank.
    fn interest(&self, answer: &Answer) -> impl Ord + use<> {
        let held = self.strips.iter().filter(|strip| strip.held_at().is_some());
        let blame = held.map(|strip| answer.blame(strip.rank)).min();
        let group = answer.verdict.group.as_deref();
        let named = self.strips.iter().any(|strip| Some(comm_name(strip.comm)) == group);
        let front = self.strips.iter().map(|strip| strip.front).max();
        (self.disputed.is_empty(), blame.is_none(), blame, !named, Reverse(front))
    }

    /// The places at which ranks stand, culprits' first, and as many around them as fit.
    fn columns(&self, answer: &Answer, width: usize) -> BTreeSet<u64> {
        let mut crowds: BTreeMap<_, usize> = BTreeMap::new();
        for strip in self.strips.iter().filter(|strip| strip.front > 0) {
            let (held, blame) = (strip.held_at(), answer.blame(strip.rank));
            *crowds.entry((blame, held.is_none(), held.unwrap_or(strip.front - 1))).or_default() +=
                1;
        }
        let mut crowds = Vec::from_iter(crowds);
        crowds.sort_by_key(|((blame, free, _), crowd)| (*blame, *free, Reverse(*crowd)));
        let first_dispute = self.disputed.keys().map(|(_, seq)| *seq).min();
        let places = first_dispute.into_iter().chain(crowds.iter().map(|((.., seq), _)| *seq));
        let places: Vec<_> = places.collect();

        let front = self.strips.iter().map(|strip| strip.front).max().unwrap_or(0);
        let offsets = (0..=width as i64).flat_map(|distance| [-distance, distance]);
        let near =
            offsets.flat_map(|by| places.iter().filter_map(move |p| p.checked_add_signed(by)));
        let mut columns = BTreeSet::new();
        for seq in near.filter(|seq| *seq < front) {
            if columns.len() < width {
                columns.insert(seq);
            }
        }
        columns
    }

    fn panel(&self, seqs: &BTreeSet<u64>) -> Panel {
        let groups = self.strips.iter().map(|strip| &strip.comm.id).collect::<BTreeSet<_>>().len();
        let first = clean(comm_name(self.strips[0].comm), NAME / 2);
        let mut title = match groups {
            1 => format!("group {first}"),
            _ => format!("{groups} groups such as {first}"),
        };
        match self.series {
            Series::Collectives(None) => {}
            Series::Collectives(Some(op)) => title += &format!(": {op}"),
            Series::PointToPoint => title += ": sends and receives",
        }
        let columns = seqs.iter().map(|seq| Column {
            number: seq + 1,
            after_gap: Some(seq) != seqs.first() && !seqs.contains(&(seq - 1)),
        });
        Panel { title, columns: columns.collect() }
    }

    fn row(&self, rank: Rank, recorded: bool, seqs: &BTreeSet<u64>) -> Vec<Cell> {
        match self.strips.binary_search_by_key(&rank, |strip| strip.rank) {
            Ok(at) => seqs.iter().map(|seq| self.cell(&self.strips[at], *seq)).collect(),
            Err(_) => {
                let state = if recorded { State::Blank } else { State::NoRecord };
                vec![Cell { state, op: None, odd: None }; seqs.len()]
            }
        }
    }

    fn cell(&self, strip: &Strip, seq: u64) -> Cell {
        let moment = strip.moment(seq);
        let started = strip.comm.position.as_ref().and_then(|position| position.started);
        let state = match (moment, strip.finished) {
            (Some(moment), _) if moment.finished => State::Finished,
            (Some(moment), _) if moment.started_at.is_some() => State::Started,
            (Some(_), _) => State::Unfinished,
            _ if seq >= strip.front => State::Blank,
            _ if seq >= strip.issued => State::Missing,
            (None, None) => State::Issued,
            (None, Some(finished)) if seq < finished => State::Finished,
            (None, Some(finished)) if seq == finished && started == Some(true) => State::Started,
            (None, Some(_)) => State::Unfinished,
        };
        let named = || strip.signatures().find(|(at, _)| *at == seq).map(|(_, given)| given);
        let signature = moment.map(|moment| moment.signature).or_else(named);
        let usual = self.disputed.get(&(strip.comm.id.as_str(), seq));
        let odd = signature.filter(|_| usual.is_some_and(|usual| *usual != signature));
        Cell { state, op: signature.map(|signature| signature.op), odd }
    }
}
