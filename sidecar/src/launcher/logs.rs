//! Where each rank's output goes, by torchrun's flags and in its layout:
//!
//! ```text
//! FOLDER/attempt_N/LOCAL_RANK/{stdout.log,stderr.log,error.json}
//! FOLDER/attempt_N/filtered_{stdout,stderr}.log
//! ```

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::str::FromStr;

use rankwarden_protocol::Plan;

/// The default passes all output through.
#[derive(Clone, Debug, Default)]
pub struct Logs {
    /// This run's folder. Without one, no file is written.
    pub folder: Option<PathBuf>,
    /// What goes only to files.
    pub redirects: Selection,
    /// What goes to files, and with a prefix to the console.
    pub tee: Selection,
    /// The local ranks that are shown on the console; empty for all.
    pub shown: Vec<u32>,
    /// The template of that prefix; `None` for torchrun's default.
    pub prefix: Option<String>,
    /// For each stream: tee'd lines that hold one of these are also collected in one file.
    pub filters: [Vec<String>; 2],
}

/// One of a rank's two streams.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stream {
    Out,
    Err,
}

/// Streams of local ranks: 1 is standard output, 2 standard error and 3 both.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Selection {
    of_all: u8,
    of_each: BTreeMap<u32, u8>,
}

/// Where one stream of one rank goes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Route {
    pub stream: Stream,
    /// The rank's folder of logs, to be made when the rank starts.
    pub folder: Option<PathBuf>,
    pub file: Option<PathBuf>,
    pub console: Console,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Console {
    Unchanged,
    Hidden,
    /// Line by line. Lines that hold one of the texts also go into the file.
    Prefixed {
        prefix: String,
        filter: Option<(Vec<String>, PathBuf)>,
    },
}

impl FromStr for Selection {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let streams = |text: &str| text.trim().parse().ok().filter(|streams| *streams <= 3);
        let of_rank = |pair: &str| {
            let (rank, text) = pair.split_once(':')?;
            Some((rank.trim().parse().ok()?, streams(text)?))
        };
        match (streams(text), text.split(',').map(of_rank).collect()) {
            (Some(of_all), _) => Ok(Self { of_all, ..Self::default() }),
            (None, Some(of_each)) => Ok(Self { of_all: 0, of_each }),
            (None, None) => Err("write 0 (none), 1 (stdout), 2 (stderr), 3 (both), or such a \
                                 number for each local rank, as in 0:1,1:3"
                .into()),
        }
    }
}

impl Selection {
    /// Whether it selects nothing.
    pub fn is_empty(&self) -> bool {
        self.of_all == 0 && self.of_each.values().all(|streams| *streams == 0)
    }

    fn has(&self, local_rank: u32, stream: Stream) -> bool {
        self.of_each.get(&local_rank).unwrap_or(&self.of_all) >> stream as u8 & 1 == 1
    }
}

impl Route {
    pub fn unchanged(stream: Stream) -> Self {
        Self { stream, folder: None, file: None, console: Console::Unchanged }
    }

    pub fn is_unchanged(&self) -> bool {
        self.file.is_none() && self.console == Console::Unchanged
    }
}

impl Logs {
    fn attempt_folder(&self, plan: &Plan) -> Option<PathBuf> {
        Some(self.folder.as_ref()?.join(format!("attempt_{}", plan.attempt.saturating_sub(1))))
    }

    pub(super) fn rank_folder(&self, plan: &Plan, local_rank: u32) -> Option<PathBuf> {
        Some(self.attempt_folder(plan)?.join(local_rank.to_string()))
    }

    /// Those of standard output and error.
    pub(super) fn routes(&self, plan: &Plan, local_rank: u32, role: &str) -> [Route; 2] {
        let is_shown = self.shown.is_empty() || self.shown.contains(&local_rank);
        let route = |(stream, name): (Stream, &str)| {
            let folder = self.rank_folder(plan, local_rank);
            let is_teed = self.tee.has(local_rank, stream);
            let is_saved = is_teed || self.redirects.has(local_rank, stream);
            let file =
                folder.as_ref().filter(|_| is_saved).map(|it| it.join(format!("{name}.log")));
            let console = match (&file, self.attempt_folder(plan)) {
                _ if !is_shown => Console::Hidden,
                (Some(_), Some(attempt)) if is_teed => {
                    let texts = &self.filters[stream as usize];
                    let collected = attempt.join(format!("filtered_{name}.log"));
                    let filter = (!texts.is_empty()).then(|| (texts.clone(), collected));
                    Console::Prefixed { prefix: self.prefix(plan, local_rank, role), filter }
                }
                (Some(_), _) => Console::Hidden,
                (None, _) => Console::Unchanged,
            };
            Route { stream, folder, file, console }
        };
        [(Stream::Out, "stdout"), (Stream::Err, "stderr")].map(route)
    }

    fn prefix(&self, plan: &Plan, local_rank: u32, role: &str) -> String {
        let template = self.prefix.as_deref().unwrap_or("[${role_name}${local_rank}]:");
        // Python's string.Template, where an unknown name stays as it is.
        let pattern = regex::Regex::new(r"(?-u)\$(?:\$|(\w+)|\{(\w+)\})").expect("a valid pattern");
        let value =
            |found: &regex::Captures| match found.get(1).or(found.get(2)).map(|it| it.as_str()) {
                None => "$".into(),
                Some("role_name") => role.into(),
                Some("local_rank") => local_rank.to_string(),
                Some("rank") => (plan.ranks().start + local_rank).to_string(),
                Some("hostname") => rustix::system::uname().nodename().to_string_lossy().into(),
                Some(_) => found[0].to_owned(),
            };
        pattern.replace_all(template, value).into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_prefix_is_filled_in_as_by_pythons_templates() {
        let master = "10.0.0.1:20001".parse().unwrap();
        let plan = Plan {
            attempt: 1,
            slot: 1,
            slots: 2,
            first_rank: 4,
            local_world_size: 4,
            world_size: 8,
            master,
            max_restarts: 0,
        };
        let logs = Logs {
            prefix: Some("$$ ${rank}/$local_rank $role_name ${x} $ ".into()),
            ..Logs::default()
        };
        assert_eq!(logs.prefix(&plan, 2, "trainer"), "$ 6/2 trainer ${x} $ ");
    }

    #[test]
    fn streams_are_selected_for_all_ranks_or_for_each() {
        let selected = |text: &str| {
            let selection: Selection = text.parse().ok()?;
            Some([0, 1].map(|rank| [Stream::Out, Stream::Err].map(|it| selection.has(rank, it))))
        };
        assert_eq!(selected("1"), Some([[true, false]; 2]));
        assert_eq!(selected("1:2"), Some([[false, false], [false, true]]));
        assert_eq!(["4", "0:", "out", ""].map(selected), [None; 4]);
    }
}
