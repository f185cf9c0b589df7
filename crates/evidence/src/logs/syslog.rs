//! Services' lines in a system log, as journalctl and syslog write them. One service may be the job.

use std::collections::{BTreeMap, BTreeSet};

use super::activity::Quote;
use super::clock::Timestamp;
use super::event::{EventKind, Segment};
use super::line::Line;
use super::pattern::{regex, short_host};

pub struct Service {
    pub host: String,
    program: String,
}

impl Service {
    /// The name under which its lines are gathered.
    pub fn origin(&self) -> String {
        format!("{} {}", self.host, self.program)
    }
}

/// Strips a prefix such as `Jan 14 08:00:53 node1 torchrun[812]: `.
pub fn strip_prefix(line: &mut Line) -> Option<Service> {
    let prefix =
        regex!(r"^(?:\w{3} +\d+ [\d:.]+ |[\d-]{10}T\S+ )?([\w.-]+) ([\w.-]+)\[\d+\]:(?: |$)");
    let found = prefix.captures(line.text)?;
    line.at = line.at.or_else(|| Timestamp::opening(line.text));
    line.text = &line.text[found[0].len()..];
    line.raw = line.text;
    Some(Service { host: short_host(&found[1]), program: found[2].into() })
}

/// Gives the job's segments their host as origin. A service is the job if it shows steps, ranks, a launcher
/// or an error that a rule knows, or if it is the only one. Only then are the lines of systemd about it too.
///
/// Of other services only the deaths are kept, as lines that look like errors: one may be the job's.
pub fn keep_jobs(segments: &mut Vec<Segment>, hosts: &BTreeMap<String, String>) {
    let programs = hosts.keys().filter_map(|origin| Some(origin.split_once(' ')?.1));
    let programs: BTreeSet<_> = programs.filter(|program| *program != "systemd").collect();
    let worked = segments.iter().filter_map(|it| Some(it.activity.work.as_ref()?.line)).max();
    segments.retain_mut(|segment| {
        let Some(origin) = segment.origin.take_if(|it| hosts.contains_key(it)) else { return true };
        segment.origin = hosts.get(&origin).cloned();
        let shows_job = segment.events.iter().any(|event| match &event.kind {
            EventKind::Error(error) => event.who.rank.is_some() || error.means().cause().is_some(),
            _ => true,
        });
        let shows_job = shows_job || segment.activity.trains();
        if programs.len() == 1 || (shows_job && !origin.ends_with(" systemd")) {
            return true;
        }
        // A log without the job's output says nothing of which programs it ran.
        if worked.is_none() && !origin.ends_with(" systemd") {
            return false;
        }
        let mut deaths = segment.events.iter().filter(|it| it.is_death() && Some(it.line) > worked);
        let Some(death) = deaths.next_back() else { return false };
        let line = (Quote::new(death.line, death.at, &death.text), death.mark);
        *segment = segment.next();
        segment.activity.error_lines.push_back(line);
        true
    });
}
