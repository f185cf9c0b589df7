//! Everything that text says: logs of jobs and of kernels, pod lists and RAS replies.
//!
//! This is the interface. The readers behind it recognise nothing yet.

use std::io::Read;

use rankwarden_protocol::{Case, Clue, Fact, Rank};

/// Log rules and the Xid table.
#[derive(Debug)]
pub struct Rules;

/// What is wrong with a site's rules.
#[derive(Debug, thiserror::Error)]
#[error("site rules are not read yet")]
pub struct RulesError;

impl Rules {
    /// The rules that are built in.
    pub fn builtin() -> &'static Self {
        &Self
    }

    /// The built-in rules, extended and overridden by a site's.
    pub fn with_site(_yaml: &str) -> Result<Self, RulesError> {
        Err(RulesError)
    }
}

/// What one file says.
#[derive(Debug)]
pub struct Log;

/// Why a file says nothing.
#[derive(Debug, thiserror::Error)]
pub enum LogError {
    /// It is text of some other kind.
    #[error("it is not a log, a pod list or a RAS reply")]
    Foreign,
}

/// Reads one file. `name` is its path, relative to what the user gave.
pub fn read(_name: &str, _input: impl Read, _rules: &Rules) -> Result<Log, LogError> {
    Err(LogError::Foreign)
}

/// Joins files into the job's attempts, oldest first.
pub fn assemble(_logs: Vec<Log>) -> Vec<Case> {
    Vec::new()
}

/// What the end of a live rank's output says.
pub fn scan_tail(_rank: Rank, _text: &str) -> Vec<Clue> {
    Vec::new()
}

/// An Xid that the GPU of a live rank has raised during this attempt.
pub fn xid_clue(rank: Rank, xid: u32, gpu: &str) -> Clue {
    let fact = Fact::Gpu { xid: Some(xid), class: Default::default() };
    Clue { fact, ranks: vec![rank], gpu: Some(gpu.into()), ..Clue::default() }
}

/// A port of a live rank's node that has gone down during this attempt.
pub fn port_clue(rank: Rank, port_name: &str, times_down: u32) -> Clue {
    let fact = Fact::PortDown { times: times_down };
    Clue { fact, ranks: vec![rank], source: format!("port {port_name}"), ..Clue::default() }
}

/// What a RAS reply says, in text or in JSON.
pub fn ras_clues(_reply: &str) -> Vec<Clue> {
    Vec::new()
}
