//! The commands that talk to a cluster, also as `kubectl rankwarden`.
//!
//! They use the caller's credentials and nothing else. What they say of a job comes from its status
//! and its `Incident`s, and what they ask of it goes into an annotation. Only evidence comes from the operator.

mod args;
mod cluster;
mod complete;
mod evidence;
mod incidents;
mod jobs;
mod nodes;
mod recorded;
mod requests;
mod status;
mod subject;
mod table;
mod target;
mod why;

use std::ffi::OsString;
use std::path::Path;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

pub use self::args::Command;
use self::args::Connection;

/// kubectl runs the links with these names.
const PLUGIN: &str = "kubectl-rankwarden";
const PLUGIN_COMPLETER: &str = "kubectl_complete-rankwarden";
/// What the scripts of `completion` run.
const COMPLETE: &str = "__complete";

/// Reads the command line, under whichever name the binary was called. `A` has all its commands.
pub fn parse<A: Parser + From<Command>>() -> A {
    let mut words: Vec<_> = std::env::args_os().collect();
    let name = words.first().and_then(|path| Path::new(path).file_name()?.to_str());
    let (is_plugin, is_completer) = (name == Some(PLUGIN), name == Some(PLUGIN_COMPLETER));
    if is_completer || words.get(1).is_some_and(|word| word == COMPLETE) {
        let typed = words.iter().skip(if is_completer { 1 } else { 2 });
        let words = typed.map(|word| word.to_string_lossy().into_owned()).collect();
        return Command::Complete { words, is_plugin: is_plugin || is_completer }.into();
    }
    put_verb_first(words.get_mut(1..).unwrap_or_default());
    A::from_arg_matches(&grammar::<A>(is_plugin).get_matches_from(words))
        .unwrap_or_else(|error| error.exit())
}

pub async fn run<A: CommandFactory>(command: Command) -> anyhow::Result<ExitCode> {
    rankwarden_transport::use_ring();
    match command {
        Command::Status(args) => status::run(*args).await?,
        Command::Why(args) => why::run(*args).await?,
        Command::Incidents(args) => incidents::list(*args).await?,
        Command::Nodes(args) => incidents::rank_nodes(*args).await?,
        Command::Dump(args) => requests::dump(*args).await?,
        Command::Restart(args) => requests::restart(*args).await?,
        Command::Quarantine(args) => return nodes::quarantine(*args).await,
        Command::Release(args) => return nodes::release(*args).await,
        Command::Completion { shell } => complete::print_script(shell)?,
        Command::Complete { words, is_plugin } => {
            complete::run(grammar::<A>(is_plugin), &words).await?
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// As a plugin, the binary offers what bears on a cluster. The rest still works.
fn grammar<A: CommandFactory>(is_plugin: bool) -> clap::Command {
    let grammar = A::command();
    if !is_plugin {
        return grammar;
    }
    grammar.bin_name("kubectl rankwarden").mut_subcommands(|command| match command.get_name() {
        "analyze" => command,
        name if name != "completion" && Command::has_subcommand(name) => command,
        _ => command.hide(true),
    })
}

/// kubectl takes `-n team status` for `status -n team`.
fn put_verb_first(words: &mut [OsString]) {
    let mut at = 0;
    while let Some(word) = words.get(at).and_then(|word| word.to_str()) {
        if Command::has_subcommand(word) {
            return words[..=at].rotate_right(1);
        } else if !word.starts_with('-') || word == "--" {
            return;
        }
        at += if Connection::flag(word).is_some() { 2 } else { 1 };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn flags_may_come_before_the_verb() {
        for (typed, read) in [
            ("-n status why job", "why -n status job"),
            ("--context=a -nteam --as me status -w", "status --context=a -nteam --as me -w"),
            ("run --nnodes 2 status", "run --nnodes 2 status"),
            ("help status", "help status"),
            ("-n", "-n"),
        ] {
            let mut words: Vec<_> = typed.split(' ').map(OsString::from).collect();
            put_verb_first(&mut words);
            assert_eq!(words.join(" ".as_ref()), read);
        }
    }
}
