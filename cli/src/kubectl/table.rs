//! Jobs as kubectl's kind of table. Pure.

use rankwarden_operator::api::{VerdictStatus, seconds};
use rankwarden_render::cell;

use super::jobs::Job;
use super::subject::{Subject, age};

const NONE: &str = "<none>";
const GAP: usize = 3;

/// Columns only ever grow, so rows that are printed later line up as far as they can.
pub struct Table {
    pub has_namespaces: bool,
    pub is_wide: bool,
    pub widths: Vec<usize>,
}

impl Table {
    pub fn header(&self) -> Vec<String> {
        let names = ["NAME", "OWNER", "STATUS", "RANKS", "ATTEMPT", "CAUSE", "CULPRIT", "AGE"];
        self.columns("NAMESPACE", names, ["NODE", "INCIDENTS", "MESSAGE"])
    }

    /// `state` stands in for the job's own. `now` is in Unix seconds.
    pub fn row(&self, job: &Job, state: Option<&str>, now: f64) -> Vec<String> {
        let status = &job.status;
        let of_verdict = |field: fn(&VerdictStatus) -> Option<String>| {
            Subject::latest(status).verdict().and_then(field).unwrap_or_default()
        };
        let number = |number: i32| if number > 0 { number.to_string() } else { String::new() };
        let created = job.object.metadata.creation_timestamp.as_ref();
        let usual = [
            job.title(),
            job.owner().unwrap_or_default(),
            state.unwrap_or(job.display_phase()).into(),
            number(status.ranks.unwrap_or(0)),
            number(status.attempt),
            of_verdict(|it| Some(it.cause.clone())),
            of_verdict(|it| it.culprit_ranks.clone()),
            created.map(|time| age(now - seconds(time))).unwrap_or_default(),
        ];
        let incidents = status.incidents.first().map_or(0, |latest| latest.number());
        let wide =
            [of_verdict(|it| it.node.clone()), incidents.to_string(), status.message.clone()];
        self.columns(job.namespace(), usual, wide)
    }

    pub fn write(&mut self, rows: &[Vec<String>]) -> String {
        align(rows, &mut self.widths)
    }

    fn columns<T: AsRef<str>>(&self, namespace: &str, usual: [T; 8], wide: [T; 3]) -> Vec<String> {
        let rest = usual.iter().chain(wide.iter().filter(|_| self.is_wide)).map(T::as_ref);
        let texts = self.has_namespaces.then_some(namespace).into_iter().chain(rest);
        texts.map(shown).collect()
    }
}

/// Any rows as such a table.
pub fn write(rows: impl Iterator<Item = Vec<String>>) -> String {
    let rows: Vec<_> = rows.map(|row| row.iter().map(|text| shown(text)).collect()).collect();
    align(&rows, &mut Vec::new())
}

fn shown(text: &str) -> String {
    if text.is_empty() { NONE.into() } else { cell(text) }
}

fn align(rows: &[Vec<String>], widths: &mut Vec<usize>) -> String {
    for row in rows {
        widths.resize(row.len(), 0);
        for (width, text) in widths.iter_mut().zip(row) {
            *width = text.chars().count().max(*width);
        }
    }
    let line = |row: &Vec<String>| {
        let cells = row.iter().zip(&*widths);
        let line: String = cells.map(|(text, width)| format!("{text:0$}", width + GAP)).collect();
        format!("{}\n", line.trim_end())
    };
    rows.iter().map(line).collect()
}
