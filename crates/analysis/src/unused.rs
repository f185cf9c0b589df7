//! Files that were left out, and what that means for a verdict.

use std::{fmt, io};

use rankwarden_evidence::DumpError;
use rankwarden_evidence::logs::LogError;
use rankwarden_protocol::{Cause, Verdict};

/// Why a file, or a part of it, was left out.
#[derive(Clone, Debug)]
pub enum Unused {
    /// It may have held the job's output.
    Unread(String),
    /// It plainly did not: it is empty, or is something else, such as a checkpoint or a README.
    Unrelated(String),
}

impl Unused {
    /// The reason for a file of which the rest was used.
    pub fn in_part(error: LogError) -> Self {
        Self::Unread(format!("a part, because {}", Self::from(error)))
    }
}

impl fmt::Display for Unused {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (Self::Unread(why) | Self::Unrelated(why)) = self;
        f.write_str(why)
    }
}

impl From<io::Error> for Unused {
    fn from(error: io::Error) -> Self {
        Self::Unread(match error.kind() {
            io::ErrorKind::UnexpectedEof => "it is truncated".into(),
            _ => error.to_string(),
        })
    }
}

impl From<LogError> for Unused {
    fn from(error: LogError) -> Self {
        match error {
            LogError::Io(error) => error.into(),
            _ if error.may_hide_output() => Self::Unread(error.to_string()),
            _ => Self::Unrelated(error.to_string()),
        }
    }
}

impl From<DumpError> for Unused {
    fn from(error: DumpError) -> Self {
        match error.is_foreign() || error.holds_objects() {
            true => Self::Unrelated(error.to_string()),
            false => Self::Unread(error.to_string()),
        }
    }
}

/// A job is not called healthy while a file that may show its failure is unread.
pub fn withhold_none(verdict: Verdict, unused: &[(String, Unused)]) -> Verdict {
    let mut unread = unused.iter().filter(|(_, why)| matches!(why, Unused::Unread(_)));
    let Some((name, why)) = unread.next().filter(|_| verdict.cause == Cause::None) else {
        return verdict;
    };
    let others = match unread.filter(|(other, _)| other != name).count() {
        0 => String::new(),
        more => format!(" and {more} more"),
    };
    let summary = format!(
        "No fault was found in what could be read, but {name}{others} may hold the job's output \
         and could not be read in full."
    );
    let mut verdict = Verdict::new(Cause::Unknown, summary);
    verdict.cite(name, format!("left out: {why}"));
    verdict.advise(
        "get a whole copy of that file as plain text, or leave it out if it is not the job's",
    );
    verdict
}
