//! Completion, in the form that kubectl asks a plugin for: a line for each candidate, with its help
//! after a tab, and then one that says whether files will do. Our own scripts read the same.

use std::collections::BTreeSet;
use std::time::Duration;

use clap::{Arg, FromArgMatches, ValueHint};
use k8s_openapi::api::core::v1::{Namespace, Node};
use kube::api::{Api, ListParams};
use kube::{Resource, ResourceExt};
use rankwarden_operator::api::NodeQuarantine;
use serde::de::DeserializeOwned;

use super::args::{Connection, Shell, is_spelt};
use super::cluster::{Cluster, kubeconfig};
use super::jobs::{self, owner};
use crate::output::print;

/// Cobra's directives.
const FILES: &str = ":0\n";
const NO_FILES: &str = ":4\n";
/// The user's shell is blocked meanwhile.
const PATIENCE: Duration = Duration::from_secs(5);

/// What the last word can be.
#[derive(Debug, PartialEq)]
enum Wanted {
    /// Each with its help.
    Words(Vec<(String, String)>),
    Files,
    Names(NameKind),
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum NameKind {
    Jobs,
    Nodes,
    Quarantines,
    Namespaces,
    Contexts,
    Clusters,
    Users,
}

/// A command line, read as far as it goes.
#[derive(Debug)]
struct CommandLine<'a> {
    wanted: Wanted,
    /// What has been typed of it.
    start: &'a str,
    /// The flags that say which cluster is meant.
    connection: Vec<String>,
}

pub fn print_script(shell: Shell) -> anyhow::Result<()> {
    print(match shell {
        Shell::Bash => include_str!("shells/rankwarden.bash"),
        Shell::Zsh => include_str!("shells/rankwarden.zsh"),
        Shell::Fish => include_str!("shells/rankwarden.fish"),
    })?;
    Ok(())
}

/// A cluster that cannot be asked gives no candidates, and no error.
pub async fn run(grammar: clap::Command, words: &[String]) -> anyhow::Result<()> {
    let line = CommandLine::read(grammar, words);
    let candidates = match line.wanted {
        Wanted::Files => return Ok(print(FILES).map(drop)?),
        Wanted::Words(ref words) => words.clone(),
        Wanted::Names(names) => {
            let found = tokio::time::timeout(PATIENCE, look_up(names, &line, words)).await;
            let found = found.ok().and_then(Result::ok).unwrap_or_default();
            // Others choose these names, and a shell would run what it is given.
            let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_./:@+".contains(c);
            let plain = found.into_iter().filter(|name| name.chars().all(is_plain));
            plain.map(|name| (name, String::new())).collect()
        }
    };
    let fitting = candidates.iter().filter(|(word, _)| word.starts_with(line.start));
    let lines = fitting.map(|(word, help)| format!("{word}\t{help}").trim_end().to_owned() + "\n");
    Ok(print(&(lines.collect::<String>() + NO_FILES)).map(drop)?)
}

impl<'a> CommandLine<'a> {
    fn read(mut grammar: clap::Command, words: &'a [String]) -> Self {
        grammar.build();
        let (last, before) = words.split_last().map_or(("", words), |(last, rest)| (last, rest));
        let (mut command, mut connection, mut operands) = (&grammar, Vec::new(), 0);
        let flag = |command: &clap::Command, word: &str| {
            let own = command.get_arguments().find(|flag| is_spelt(flag, word)).cloned();
            own.or_else(|| Connection::flag(word))
        };
        let mut before = before.iter();
        let (wanted, start) = loop {
            let Some(word) = before.next() else {
                break match last.split_once('=').filter(|_| last.starts_with('-')) {
                    Some((name, start)) => (values(command, flag(command, name).as_ref()), start),
                    None if last.starts_with('-') => (flags(command), last),
                    None => (operand(command, operands), last),
                };
            };
            let takes_next =
                |it: &Arg| it.get_action().takes_values() && !it.is_require_equals_set();
            if let Some(flag) = flag(command, word).filter(takes_next) {
                let Some(value) = before.next() else { break (values(command, Some(&flag)), last) };
                connection.extend(Connection::flag(word).map(|_| format!("{word}={value}")));
            } else if word.starts_with('-') {
                // The value is attached, as in `--context=a` and `-nteam`.
                let names = [word.split('=').next(), word.get(..2)];
                let is_ours = names.into_iter().flatten().any(|it| Connection::flag(it).is_some());
                connection.extend(is_ours.then(|| word.clone()));
            } else if let Some(next) = command.find_subcommand(word) {
                command = next;
            } else {
                operands += 1;
            }
        };
        Self { wanted, start, connection }
    }
}

fn flags(command: &clap::Command) -> Wanted {
    let shown = command.get_arguments().filter(|flag| !flag.is_hide_set());
    let words = shown.filter_map(|it| Some((format!("--{}", it.get_long()?), help(it.get_help()))));
    Wanted::Words(words.collect())
}

/// What comes after this many words that are no flags.
fn operand(command: &clap::Command, before: usize) -> Wanted {
    if command.has_subcommands() && before == 0 {
        let shown = command.get_subcommands().filter(|command| !command.is_hide_set());
        return Wanted::Words(
            shown.map(|it| (it.get_name().into(), help(it.get_about()))).collect(),
        );
    }
    let repeats = |it: &&Arg| matches!(it.get_action(), clap::ArgAction::Append);
    let next = command.get_positionals().nth(before);
    values(command, next.or_else(|| command.get_positionals().last().filter(repeats)))
}

fn values(command: &clap::Command, argument: Option<&Arg>) -> Wanted {
    let Some(argument) = argument else { return Wanted::Words(Vec::new()) };
    Wanted::Names(match (command.get_name(), argument.get_id().as_str()) {
        ("status", "jobs") | ("why" | "incidents" | "dump" | "restart", "job") => NameKind::Jobs,
        ("quarantine", "nodes") | ("incidents", "node") => NameKind::Nodes,
        ("release", "nodes") => NameKind::Quarantines,
        (_, "namespace") => NameKind::Namespaces,
        (_, "context") => NameKind::Contexts,
        (_, "cluster") => NameKind::Clusters,
        (_, "user") => NameKind::Users,
        ("run", _) if argument.is_positional() => return Wanted::Files,
        _ if argument.get_value_hint() == ValueHint::AnyPath => return Wanted::Files,
        _ => {
            let values = argument.get_possible_values();
            let words = values.iter().map(|it| (it.get_name().into(), help(it.get_help())));
            return Wanted::Words(words.collect());
        }
    })
}

fn help(text: Option<&clap::builder::StyledStr>) -> String {
    text.map(|text| text.to_string().replace('\n', " ")).unwrap_or_default()
}

async fn look_up(
    names: NameKind,
    line: &CommandLine<'_>,
    words: &[String],
) -> anyhow::Result<BTreeSet<String>> {
    let matches = Connection::grammar().try_get_matches_from(&line.connection)?;
    let flags = Connection::from_arg_matches(&matches)?;
    let file = || kubeconfig(&flags).map(Option::unwrap_or_default);
    Ok(match names {
        NameKind::Contexts => file()?.contexts.into_iter().map(|it| it.name).collect(),
        NameKind::Clusters => file()?.clusters.into_iter().map(|it| it.name).collect(),
        NameKind::Users => file()?.auth_infos.into_iter().map(|it| it.name).collect(),
        NameKind::Namespaces => all::<Namespace>(&flags).await?,
        NameKind::Nodes => all::<Node>(&flags).await?,
        NameKind::Quarantines => all::<NodeQuarantine>(&flags).await?,
        NameKind::Jobs => {
            let cluster = Cluster::connect(&flags).await?;
            let is_all = words.iter().any(|word| word == "-A" || word == "--all-namespaces");
            let jobs = jobs::list(&cluster, cluster.scope(is_all), "").await?.jobs;
            let names = jobs.iter().flat_map(|job| match line.start.contains('/') {
                true => [Some(job.title()), job.owner()],
                false => [Some(owner(job).map_or(job.name(), |(_, name)| name).into()), None],
            });
            names.flatten().collect()
        }
    })
}

async fn all<K>(flags: &Connection) -> anyhow::Result<BTreeSet<String>>
where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + std::fmt::Debug,
{
    let api = Api::<K>::all(Cluster::connect(flags).await?.client);
    Ok(api.list_metadata(&ListParams::default()).await?.iter().map(|it| it.name_any()).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_says_what_comes_next_and_in_which_cluster() {
        for (typed, wanted, connection) in [
            ("re", "restart release", ""),
            ("-n why d", "dump", "-n=why"),
            ("why --context=a -nb --as c --incident 2 ", "Names(Jobs)", "--context=a -nb --as=c"),
            ("why train ", "", ""),
            ("status a b ", "Names(Jobs)", ""),
            ("status -o ", "wide json yaml name", ""),
            ("why --output=y", "yaml", ""),
            ("why --ht", "--html", ""),
            ("why --html ", "Files", ""),
            ("release --wait n1 ", "Names(Quarantines)", ""),
            ("--context ", "Names(Contexts)", ""),
        ] {
            let words: Vec<_> = typed.split(' ').map(String::from).collect();
            let line = CommandLine::read(super::super::grammar::<crate::args::Args>(true), &words);
            let found = match line.wanted {
                Wanted::Words(words) => {
                    let words = words.into_iter().map(|(word, _)| word);
                    words.filter(|word| word.starts_with(line.start)).collect::<Vec<_>>().join(" ")
                }
                other => format!("{other:?}"),
            };
            assert_eq!((&*found, &*line.connection.join(" ")), (wanted, connection), "{typed}");
        }
    }
}
