//! One panel of the picture: which collectives it shows, and how each rank looks in them.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};

use rankwarden_protocol::{Cause, Op, Rank, Signature};

use super::strips::{Series, Strip};
use crate::Answer;
use crate::names::Names;
use crate::text::{NAME, clean};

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

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Cell {
    pub state: CellState,
    pub op: Option<Op>,
    /// What it asked for, where its peers asked for something else.
    pub odd: Option<Signature>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum CellState {
    Finished,
    Started,
    Unfinished,
    Issued,
    Missing,
    NoRecord,
    Blank,
}

impl CellState {
    /// Its class in the style sheet, and its meaning.
    pub fn style(self) -> (&'static str, &'static str) {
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
        what.map_or(String::new(), |what| what + ": ") + self.state.style().1
    }
}

pub fn letters(op: Op) -> &'static str {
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

/// All that one panel could show.
pub struct PanelData<'a> {
    series: Series,
    strips: Vec<Strip<'a>>,
    /// For each collective on which ranks differ, the signature that most of them gave, if any.
    disputed: HashMap<(&'a str, u64), Option<Signature>>,
}

impl<'a> PanelData<'a> {
    pub fn new(answer: &Answer, series: Series, strips: Vec<Strip<'a>>) -> Self {
        // Ranks may legally differ, so differences are marked only for a mismatch.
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

    /// A sort key. Panels in which a culprit is blocked come first, then those with any blocked rank.
    pub fn interest(&self, answer: &Answer, names: &Names) -> impl Ord + use<> {
        let held = self.strips.iter().filter(|strip| strip.held_at().is_some());
        let blame = held.map(|strip| answer.blame(strip.rank)).min();
        let group = answer.verdict.group.as_deref();
        let named = self.strips.iter().any(|strip| Some(names.raw(strip.comm)) == group);
        let front = self.strips.iter().map(|strip| strip.front).max();
        (self.disputed.is_empty(), blame.is_none(), blame, !named, Reverse(front))
    }

    /// The places at which ranks stand, culprits' first, and as many around them as fit.
    pub fn columns(&self, answer: &Answer, width: usize) -> BTreeSet<u64> {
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

    pub fn panel(&self, seqs: &BTreeSet<u64>, names: &Names) -> Panel {
        let groups = self.strips.iter().map(|strip| &strip.comm.id).collect::<BTreeSet<_>>().len();
        let first = clean(names.raw(self.strips[0].comm), NAME / 2);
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

    pub fn row(&self, rank: Rank, recorded: bool, seqs: &BTreeSet<u64>) -> Vec<Cell> {
        match self.strips.binary_search_by_key(&rank, |strip| strip.rank) {
            Ok(at) => seqs.iter().map(|seq| self.cell(&self.strips[at], *seq)).collect(),
            Err(_) => {
                let state = if recorded { CellState::Blank } else { CellState::NoRecord };
                vec![Cell { state, op: None, odd: None }; seqs.len()]
            }
        }
    }

    fn cell(&self, strip: &Strip, seq: u64) -> Cell {
        let moment = strip.moment(seq);
        let started = strip.comm.position.as_ref().and_then(|position| position.started);
        let state = match (moment, strip.finished) {
            (Some(moment), _) if moment.finished => CellState::Finished,
            (Some(moment), _) if moment.started_at.is_some() => CellState::Started,
            (Some(_), _) => CellState::Unfinished,
            _ if seq >= strip.front => CellState::Blank,
            _ if seq >= strip.issued => CellState::Missing,
            _ if seq < strip.surely_finished => CellState::Finished,
            (None, None) => CellState::Issued,
            (None, Some(finished)) if seq < finished => CellState::Finished,
            (None, Some(finished)) if seq == finished && started == Some(true) => {
                CellState::Started
            }
            (None, Some(_)) => CellState::Unfinished,
        };
        let named = || strip.signatures().find(|(at, _)| *at == seq).map(|(_, given)| given);
        let signature = moment.map(|moment| moment.signature).or_else(named);
        let usual = self.disputed.get(&(strip.comm.id.as_str(), seq));
        let odd = signature.filter(|_| usual.is_some_and(|usual| *usual != signature));
        Cell { state, op: signature.map(|signature| signature.op), odd }
    }
}
