//! What the terminal and the page both say. All text that leaves this module has been cleaned.

use rankwarden_protocol::{
    Collective, CommState, Frame, Moment, Process, Rank, RankEvidence, Timeline,
};

use crate::names::Names;
use crate::text::{self, Excerpt, LINE, NAME, clean};
use crate::{Answer, Live, citations};

/// What the verdict says of a rank. The order is that in which ranks are shown.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Blame {
    Culprit,
    Suspect,
    Other,
}

impl Blame {
    pub fn word(self) -> &'static str {
        match self {
            Self::Culprit => "culprit",
            Self::Suspect => "suspect",
            Self::Other => "",
        }
    }
}

/// A label and its text.
pub type Field = (&'static str, String);

/// A titled list of facts, about a rank or the job.
pub struct Section {
    pub title: String,
    pub facts: Vec<Field>,
}

/// A citation, line by line.
pub struct Quote {
    pub source: String,
    pub lines: Vec<String>,
}

impl<'a> Answer<'a> {
    pub(crate) fn blame(&self, rank: Rank) -> Blame {
        if self.verdict.culprit_ranks.binary_search(&rank).is_ok() {
            Blame::Culprit
        } else if self.verdict.suspect_ranks.binary_search(&rank).is_ok() {
            Blame::Suspect
        } else {
            Blame::Other
        }
    }

    pub(crate) fn rank(&self, rank: Rank) -> Option<&'a RankEvidence> {
        let ranks = &self.case.ranks;
        ranks.binary_search_by_key(&rank, |known| known.rank).ok().map(|at| &ranks[at])
    }

    pub(crate) fn moments(&self, rank: Rank) -> &'a [Moment] {
        let timelines = &self.case.timelines;
        let found = timelines.binary_search_by_key(&rank, |timeline| timeline.rank);
        found.map_or(&[], |at| &timelines[at].moments)
    }

    /// The verdict's ranks, node, GPU, group and action.
    pub(crate) fn key_facts(&self) -> Vec<Field> {
        let verdict = self.verdict;
        let ranks = |ranks: &[Rank]| (!ranks.is_empty()).then(|| text::ranks(ranks));
        let name = |name: &Option<String>| name.as_ref().map(|name| clean(name, NAME));
        known([
            ("culprit", ranks(&verdict.culprit_ranks)),
            ("suspect", ranks(&verdict.suspect_ranks)),
            ("node", name(&verdict.node)),
            ("GPU", name(&verdict.gpu)),
            ("group", name(&verdict.group)),
            ("action", Some(verdict.action.to_string())),
        ])
    }

    /// The first few culprits, or else suspects, of which anything is known. Those of which the same
    /// is known share a section.
    pub(crate) fn sections(&self, limit: usize) -> Vec<Section> {
        let (culprits, suspects) = (&self.verdict.culprit_ranks, &self.verdict.suspect_ranks);
        let named = if culprits.is_empty() { suspects } else { culprits };
        let names = Names::of(self.case);
        let mut alike: Vec<(Vec<Rank>, Vec<Field>)> = Vec::new();
        for rank in named.iter().filter_map(|rank| self.rank(*rank)) {
            let facts = self.rank_facts(rank, &names);
            match alike.iter().position(|(_, known)| *known == facts) {
                Some(at) => alike[at].0.push(rank.rank),
                None if alike.len() < limit && !facts.is_empty() => {
                    alike.push((vec![rank.rank], facts));
                }
                None => {}
            }
        }
        let section = |(ranks, facts): (Vec<Rank>, _)| {
            let who = text::ranks(&ranks);
            let who = who.strip_prefix('r').map_or(who.clone(), |rest| format!("R{rest}"));
            let plural = if ranks.len() > 1 { "s" } else { "" };
            Section { title: format!("{who} ({}{plural})", self.blame(ranks[0]).word()), facts }
        };
        alike.into_iter().map(section).collect()
    }

    fn rank_facts(&self, rank: &RankEvidence, names: &Names) -> Vec<Field> {
        let moments = self.moments(rank.rank);
        let describe = |moment: &Moment| {
            let collective = Collective { seq: moment.seq, signature: moment.signature };
            format!("{}, {}", operation(collective, comm_of(rank, moment), names), progress(moment))
        };
        // A timeline includes the oldest unfinished operation, so it may lack a host's latest.
        let is_whole = moments.len() < Timeline::LENGTH || moments.iter().all(|it| it.finished);
        // A bundle's moments have no times, and no order across communicators.
        let is_last =
            |last: &&Moment| last.issued_at > 0 || moments.iter().all(|it| it.comm == last.comm);
        let last = moments.last().filter(|last| is_whole && is_last(last)).map(describe);
        let oldest = moments.iter().find(|moment| !moment.finished).map(describe);
        let oldest = if moments.is_empty() { oldest_by_position(rank, names) } else { oldest };
        let failure = rank.failure.as_ref();
        let process = match rank.process {
            Process::Exited { exit, .. } => Some(exit.to_string()),
            Process::Stopped { .. } => Some("stopped".into()),
            Process::Running | Process::Unknown => None,
        };
        let node = rank.node.as_ref().filter(|_| rank.node != self.verdict.node);
        known([
            ("oldest unfinished", oldest.filter(|oldest| Some(oldest) != last.as_ref())),
            ("last collective", last.or_else(|| last_by_position(rank, names))),
            ("issued at", place(&rank.last_call)),
            ("last seen at", rank.stack.as_deref().and_then(place)),
            ("error", failure.map(|failure| clean(&failure.message, LINE))),
            ("raised at", failure.and_then(|failure| place(&failure.frames))),
            ("process", process),
            ("node", node.map(|node| clean(node, NAME))),
        ])
    }

    /// The evidence that adds to these sections, and a note on what of it is left out.
    pub(crate) fn quotes(
        &self,
        sections: &[Section],
        limit: usize,
        lines: usize,
    ) -> Excerpt<Quote> {
        let mut cited = citations::beyond(self, sections).into_iter();
        let quotes = cited.by_ref().take(limit).map(|citation| Quote {
            source: clean(&citation.source, 2 * NAME),
            lines: text::lines(&citation.detail, lines),
        });
        (quotes.collect(), text::more(cited.count(), "citation"))
    }
}

impl Live {
    pub(crate) fn section(&self) -> Section {
        let facts = self.facts.iter().map(|(label, text)| (*label, clean(text, LINE)));
        Section { title: format!("The job {}", clean(&self.job, LINE)), facts: facts.collect() }
    }

    pub(crate) fn history(&self) -> Vec<String> {
        self.others.iter().map(|line| clean(line, LINE)).collect()
    }
}

fn known<const N: usize>(facts: [(&'static str, Option<String>); N]) -> Vec<Field> {
    facts.into_iter().filter_map(|(label, text)| Some((label, text?))).collect()
}

fn oldest_by_position(rank: &RankEvidence, names: &Names) -> Option<String> {
    let unfinished = rank.comms.iter().filter_map(|comm| {
        let position = comm.position.as_ref()?;
        Some((position.order, position.oldest()?, comm))
    });
    let (_, oldest, comm) = unfinished.min_by_key(|(order, ..)| order.unwrap_or(u64::MAX))?;
    Some(operation(oldest, Some(comm), names))
}

/// Positions do not say which lane came last, so the latest of each is given.
fn last_by_position(rank: &RankEvidence, names: &Names) -> Option<String> {
    let latest = rank.comms.iter().flat_map(|comm| {
        let lanes = comm.position.iter().flat_map(|position| &position.lanes);
        lanes.filter_map(move |lane| {
            let seq = lane.issued.checked_sub(1)?;
            Some(match lane.last {
                Some(signature) => operation(Collective { seq, signature }, Some(comm), names),
                None => format!("#{} in group {}", lane.issued, names.shown(comm)),
            })
        })
    });
    Some(text::at_most(latest, 3, "sequence", |text| text).join("; ")).filter(|all| !all.is_empty())
}

/// Numbers count from 1, as in verdicts and in PyTorch's messages.
fn operation(collective: Collective, comm: Option<&CommState>, names: &Names) -> String {
    let (op, number) = (collective.signature.op.to_string(), collective.seq.saturating_add(1));
    let text = collective.signature.to_string().replacen(&op, &format!("{op} #{number}"), 1);
    match comm {
        Some(comm) => format!("{text} in group {}", names.shown(comm)),
        None => text,
    }
}

/// Without timing, an operation that runs looks like one that never started.
pub fn progress(moment: &Moment) -> &'static str {
    match (moment.finished, moment.started_at) {
        (true, _) => "finished",
        (false, Some(_)) => "started, unfinished",
        (false, None) => "unfinished",
    }
}

pub fn comm_of<'a>(rank: &'a RankEvidence, moment: &Moment) -> Option<&'a CommState> {
    rank.comms.get(moment.comm as usize)
}

pub fn place(frames: &[Frame]) -> Option<String> {
    Frame::place(frames).map(frame)
}

pub fn frame(frame: &Frame) -> String {
    let (file, function) = (clean(&frame.file, 3 * NAME), clean(&frame.function, NAME));
    let code = frame.code.as_ref().map(|code| format!(": {}", clean(code.trim(), 2 * NAME)));
    format!("{file}:{} in {function}{}", frame.line, code.unwrap_or_default())
}
