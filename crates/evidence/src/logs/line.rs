//! Strips the prefixes that log collectors, launchers and loggers put on a line.

use std::borrow::Cow;

use rankwarden_protocol::{MAX_RANKS, Rank};

use super::clock::Timestamp;
use super::pattern::{count, number, regex, short_host};

/// Who wrote a line, as far as the line says.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Writer {
    /// Slurm's or MPI's task.
    pub label: Option<u32>,
    pub rank: Option<Rank>,
    /// Its rank in some group, which need not be the whole job.
    pub member: Option<u32>,
    pub local: Option<u32>,
    /// Its CUDA device, which is usually its local rank.
    pub device: Option<u32>,
    pub host: Option<String>,
    pub pid: Option<u32>,
}

#[derive(Debug, Default)]
pub struct Line<'a> {
    /// From 1.
    pub number: u64,
    /// The pod or host that a collector names.
    pub origin: Option<&'a str>,
    pub who: Writer,
    /// Whether PyTorch itself put `[rankN]:` on it, as it does on uncaught exceptions.
    pub is_from_hook: bool,
    /// The rank whose output a launcher repeats on it.
    pub quoted_rank: Option<Rank>,
    /// Whether the whole text is known to be the output of one rank.
    pub is_of_one_rank: bool,
    pub at: Option<Timestamp>,
    /// The whole line, without colours.
    pub raw: &'a str,
    /// The part before `text` that a logger or a parent process has added.
    pub prefix: &'a str,
    pub text: &'a str,
}

pub fn without_colours(line: &str) -> Cow<'_, str> {
    if line.contains('\x1b') {
        regex!(r"\x1b\[[0-9;?]*[A-Za-z]").replace_all(line, "")
    } else {
        line.into()
    }
}

impl<'a> Line<'a> {
    /// Strips the prefixes of kubectl, container runtimes, Docker Compose, pdsh, Slurm and MPI, in any order.
    pub fn collected(text: &'a str) -> Self {
        let mut line = Self { raw: text, text, ..Self::default() };
        let prefix = regex!(
            r"^(?:\[pod/[^\]]+\] ?|\d{4}-\d\d-\d\dT[\d:.]+(?:Z|[+-]\d\d:\d\d)(?: std(?:out|err) [FP])?(?: |$)| *\d+:(?: |$)|(?:\[?\w{3} \w{3} [ \d:]{16}\]?)?\[(?:[\w.@-]+,)?\d+\](?:\[[\w.:-]+\])?<std(?:out|err)>:|[a-z][a-z.-]*\d[a-z\d.-]*:(?: |$)|[a-z][\w.-]*[-_]\d+ +\|(?: |$))"
        );
        for _ in 0..4 {
            let Some(found) = prefix.find(line.text) else { break };
            let word = found.as_str().trim().trim_end_matches([':', '|', ' ']);
            if let Some(pod) = word.strip_prefix("[pod/") {
                line.origin = pod.split(['/', ']']).next();
            } else if word.ends_with('>') {
                line.who.label = count(regex!(r"[\[,](\d+)\]"), word);
            } else if let Ok(label) = word.parse::<u32>() {
                if line.who.label.is_some() {
                    break;
                }
                line.who.label = Some(label).filter(|label| *label < MAX_RANKS);
            } else if word.starts_with(|c: char| c.is_ascii_digit()) {
                line.at = line.at.or(Timestamp::opening(word));
            } else if ["rank", "step", "epoch", "iter", "python"]
                .iter()
                .any(|it| word.starts_with(it))
            {
                break;
            } else {
                line.origin = line.origin.or(Some(word));
            }
            line.text = &line.text[found.end()..];
        }
        line
    }

    /// A writer with only this line's task, for a launcher's line about another process.
    pub fn task(&self) -> Writer {
        Writer { label: self.who.label, ..Writer::default() }
    }

    /// Strips the prefixes of torchrun and PyTorch, and reads the writer and the time.
    pub fn identify(&mut self) {
        if let Some(found) = regex!(r"^\[default(\d+)\]:").captures(self.text) {
            self.who.local = number(&found, 1);
            self.text = &self.text[found[0].len()..];
        }
        // It may follow a progress bar, or torchrun's own `[rankN]:`, which gives the local rank.
        let head = &self.text[..self.text.floor_char_boundary(400)];
        if let Some(found) = regex!(r"(?:\[rank\d+\]:)+ ?").find(head) {
            self.who.rank = count(regex!(r"(\d+)\]: ?$"), found.as_str());
            self.is_from_hook = found.as_str().ends_with(' ');
            self.text = &self.text[found.end()..];
        }
        self.at = self.at.or_else(|| Timestamp::opening(self.text));
        let head = &self.text[..self.text.floor_char_boundary(160)];
        if self.text.contains(" NCCL ")
            && let Some(found) = regex!(r"([\w.-]+):(\d+):\d+ \[(\d+)\] ").captures(self.text)
        {
            self.who.host = Some(short_host(&found[1]));
            (self.who.pid, self.who.device) = (number(&found, 2), number(&found, 3));
            return;
        }
        let tag = regex!(
            r"\[(?:rank ?|RANK ?|r)(\d+)(?:/\d+)?\]|\| (?:r|rank[ =]?)(\d+) \||^rank[ =]?(\d+)\b|init \(rank (\d+)\)|^\[[\d :.-]+ TP(\d+)(?: EP\d+)?\]|^\(\w*Worker(?:_TP| TP| rank=)(\d+)(?:_EP\d+)? pid="
        );
        self.who.rank = self.who.rank.or_else(|| count(tag, head));
        if self.who.member.is_none() {
            self.who.member = count(regex!(r"\b[Rr]ank[ =](\d+)[\]:]"), head);
        }
    }
}
