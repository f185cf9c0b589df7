//! What a trainer says about itself, in two small files of its rank's folder:
//!
//! ```text
//! step    1200
//! phase   checkpoint 20m      the timeout may be left out; no file, or an empty one, is no phase
//! ```

use std::io::Read;
use std::path::Path;

use rankwarden_protocol::{TrainerPhase, parse_duration};

use crate::link::Secrets;
use crate::rank_files;

const MAX_BYTES: u64 = 256;
const MAX_NAME: usize = 40;

#[derive(Debug, Default)]
pub struct Hints {
    pub step: Option<u64>,
    pub phase: Option<TrainerPhase>,
    has_warned: bool,
}

impl Hints {
    /// Returns whether the step has changed.
    pub fn read(&mut self, dir: &Path, secrets: &Secrets) -> bool {
        let (step, phase) = (text(&dir.join("step")), text(&dir.join("phase")));
        let phase = if phase.is_empty() { phase } else { secrets.redact(&phase) };
        let before = self.step;
        if let Some(complaint) = self.take(&step, &phase)
            && !std::mem::replace(&mut self.has_warned, true)
        {
            tracing::warn!("invalid hint in {}: {complaint}", dir.display());
        }
        self.step != before
    }

    /// Returns what is wrong. A file that is being written is empty for a moment, so the step stays.
    fn take(&mut self, step: &str, phase: &str) -> Option<&'static str> {
        self.step = step.parse().ok().or(self.step);
        let (name, last) = phase.rsplit_once(char::is_whitespace).unwrap_or((phase, ""));
        let is_timeout = last.starts_with(|first: char| first.is_ascii_digit());
        let timeout = parse_duration(last).ok().filter(|it| is_timeout && !it.is_zero());
        let name = if timeout.is_some() { name.trim_end() } else { phase };
        let plain = |it: char| if it.is_alphanumeric() || "-_.".contains(it) { it } else { ' ' };
        self.phase = (!name.is_empty()).then(|| TrainerPhase {
            name: name.chars().map(plain).take(MAX_NAME).collect(),
            timeout: timeout.map(|it| it.as_millis().try_into().unwrap_or(u64::MAX)),
        });
        if is_timeout && timeout.is_none() {
            return Some("the phase timeout must look like 90s or 20m; using the busy timeout");
        }
        (!step.is_empty() && step.parse::<u64>().is_err())
            .then_some("the step must be a whole number")
    }
}

fn text(path: &Path) -> String {
    let bytes = rank_files::read(path, MAX_BYTES).unwrap_or_default();
    let mut decoded = Vec::new();
    let _ = rankwarden_evidence::decode(&*bytes).read_to_end(&mut decoded);
    String::from_utf8_lossy(&decoded).trim().into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_phase_is_a_name_and_perhaps_a_timeout() {
        for (text, want, is_wrong) in [
            ("", None, false),
            ("checkpoint", Some(("checkpoint", None)), false),
            ("checkpoint \t20m", Some(("checkpoint", Some(1_200_000))), false),
            ("long eval 1500ms", Some(("long eval", Some(1500))), false),
            ("a\u{1b}[b 1s", Some(("a  b", Some(1000))), false),
            ("compile 20", Some(("compile 20", None)), true),
            ("compile 0s", Some(("compile 0s", None)), true),
        ] {
            let mut hints = Hints::default();
            assert_eq!(hints.take("", text).is_some(), is_wrong, "{text}");
            assert_eq!(hints.phase.as_ref().map(|it| (&*it.name, it.timeout)), want, "{text}");
        }
    }

    #[test]
    fn a_step_outlasts_a_file_that_is_half_written_and_no_link_is_followed() {
        let (dir, mut hints) = (tempfile::tempdir().unwrap(), Hints::default());
        let mut tell = |text: &str| {
            std::fs::write(dir.path().join("step"), text).unwrap();
            (hints.read(dir.path(), &Secrets::default()), hints.step)
        };
        let told = ["7\r\n", "", "x", "8"].map(&mut tell);
        assert_eq!(told, [(true, Some(7)), (false, Some(7)), (false, Some(7)), (true, Some(8))]);
        std::os::unix::fs::symlink("step", dir.path().join("phase")).unwrap();
        hints.read(dir.path(), &Secrets::default());
        assert_eq!(hints.phase, None);
    }
}
