//! The ranks below the processes that our launcher has started. Pure.
//!
//! While no rank has registered, the planned ones are reported. Otherwise the registered ones are,
//! and the command's own end is folded into theirs: they all finish only when it does.

use std::path::PathBuf;
use std::time::Duration;

use rankwarden_protocol::{DiscoveredRanks, Exit, Rank};
use rustix::process::Signal;

use super::groups::{self, Group, Groups};
use super::registration::Registration;
use super::view::{RankProcess, View};
use crate::link::{CommandRole, Location, Supervised};

/// A command that runs on for this many seconds after its last rank has dealt with their failures.
const FORGET_AFTER: f64 = 60.;
/// Of several ranks that vanish, one was the first only if it went this many seconds before the
/// others. Processes that are killed together take different times to end.
const CLEARLY_EARLIER: f64 = 0.5;
/// A killed process closes its sockets first, so it may still look alive for this many seconds after a
/// peer has failed of that.
const DYING: f64 = 0.25;

/// Lets the next start of ranks take the members' place, once it is time to.
pub fn advance(groups: &mut Groups, supervised: &Supervised, now: f64) {
    let Groups { members, pending, .. } = groups;
    for rank in members.values_mut().chain(pending.values_mut()) {
        if let Some((exit, since)) = supervised.process(rank.pid).and_then(|it| it.exit) {
            let at = now - since.as_secs_f64();
            rank.life.gone_at.get_or_insert(at);
            rank.life.exit = Some((exit, rank.life.exit.map_or(at, |(_, told)| told)));
        }
    }
    // Once the attempt is lost, the launcher's own restart must not hide why.
    if is_lost(members, supervised) && !supervised.is_last_attempt {
        return;
    }
    let is_larger =
        groups::any_runs(pending) && groups::world_size(pending) > groups::world_size(members);
    if is_larger || !groups::any_runs(members) && !pending.is_empty() {
        *members = std::mem::take(pending);
    } else if !groups::any_runs(pending) {
        pending.clear();
    }
    let is_long_gone =
        |rank: &Registration| rank.life.gone_at.is_some_and(|at| now - at > FORGET_AFTER);
    let may_forget = supervised.exit().is_none() && !has_launched_failure(members, supervised);
    if may_forget && members.values().all(is_long_gone) {
        members.clear();
    }
}

/// The ranks of `has_several_jobs`, as in a sweep, cannot be told to belong together.
pub fn view(
    members: &Group,
    supervised: &Supervised,
    has_several_jobs: bool,
    planned_dir: impl Fn(Rank) -> PathBuf,
    now: f64,
) -> View {
    let planned = |rank| planned(rank, planned_dir(rank), supervised);
    let present = || members.values().filter(|rank| !rank.life.has_left);
    let is_lost = is_lost(members, supervised);
    if present().next().is_none() || has_several_jobs && !is_lost {
        return View { ranks: supervised.ranks.clone().map(planned).collect(), ..View::default() };
    }
    let mut ranks: Vec<_> =
        present().map(|rank| registered(rank, members, supervised, now)).collect();
    let is_launcher = supervised.role.is_launcher();
    let world_size = groups::world_size(members).unwrap_or_default();
    let is_as_planned = is_launcher
        && world_size == supervised.world_size
        && members.keys().all(|rank| supervised.ranks.contains(rank));
    if is_as_planned {
        let missing =
            supervised.ranks.clone().filter(|rank| ranks.iter().all(|it| it.rank != *rank));
        let missing: Vec<_> =
            missing.map(planned).map(|it| RankProcess { exit: None, ..it }).collect();
        ranks.extend(missing);
        ranks.sort_by_key(|it| it.rank);
    }
    let end = supervised.exit();
    if !is_lost {
        add_end_of_command(&mut ranks, end);
    }
    View {
        ranks,
        discovered: (!is_as_planned)
            .then(|| DiscoveredRanks { world_size, ..DiscoveredRanks::default() }),
        command_handles_failures: (!is_launcher || supervised.is_last_attempt) && end.is_none(),
        master_port: groups::master_port(members),
    }
}

/// Whether a rank has failed under a launcher that `run` stands in for.
fn has_launched_failure(members: &Group, supervised: &Supervised) -> bool {
    supervised.role.is_launcher() && members.values().any(Registration::has_failed)
}

/// Such a failure ends the attempt at once. In the last one, the command may first try again itself.
fn is_lost(members: &Group, supervised: &Supervised) -> bool {
    let may_try_again = supervised.is_last_attempt && supervised.exit().is_none();
    has_launched_failure(members, supervised) && !may_try_again
}

fn planned(rank: Rank, dir: PathBuf, supervised: &Supervised) -> RankProcess {
    let mut planned = RankProcess { rank, dir, ..RankProcess::default() };
    let index =
        if supervised.role == CommandRole::Rank { rank - supervised.ranks.start } else { 0 };
    let Some(process) = supervised.processes.get(index as usize) else { return planned };
    if supervised.role == CommandRole::Rank {
        (planned.pid, planned.exit) = (process.pid, process.exit);
        planned.location = Location::Supervised(index as usize);
        (planned.is_last_step, planned.has_own_output) = (true, true);
    } else {
        planned.is_placeholder = true;
        planned.stand_for_command(process.exit);
    }
    RankProcess { start_error: process.start_error.clone(), ..planned }
}

fn registered(
    rank: &Registration,
    members: &Group,
    supervised: &Supervised,
    now: f64,
) -> RankProcess {
    let mut process = rank.process(now);
    let is_command = supervised.process(rank.pid).is_some();
    process.has_own_output |= is_command;
    process.is_last_step = is_command || supervised.role == CommandRole::Launcher;
    let others =
        || members.values().filter(|other| other.rank != rank.rank && !other.life.has_left);
    if rank.has_vanished() {
        // A parent that tells nothing, such as mpirun, ends all ranks once the first has died. The
        // only rank in sight may have been ended for one on another machine.
        let has_witness =
            others().next().is_some() || supervised.ranks.len() < supervised.world_size as usize;
        let was_first = has_witness && others().all(|other| has_died_before(rank, other));
        if was_first && !rank.life.has_destroyed_groups {
            // mpirun and shells pass an abort on, which is how a watchdog ends a victim.
            let is_abort = |exit: &Exit| exit.signal() == Some(Signal::ABORT.as_raw());
            let abort = supervised.exit().map(|(exit, _)| exit).filter(is_abort);
            process.exit = Some((abort.unwrap_or(Exit::Unknown), rank.dead_for(now)));
        } else {
            process.terminated_at = Some(rank.life.alive_at);
        }
    }
    // Lightning's rank 0 kills itself when it finds that a rank which it has started has failed.
    let was_killed = rank.own_exit() == Some(Exit::Signal(Signal::KILL.as_raw()));
    if was_killed && others().any(|other| other.parent == rank.pid && other.has_failed()) {
        (process.exit, process.terminated_at) = (None, rank.life.gone_at);
    }
    process
}

/// Whether a rank that has vanished is known not to have been ended because of `other`.
fn has_died_before(vanished: &Registration, other: &Registration) -> bool {
    match other.life.exit {
        Some((Exit::SUCCESS, _)) => true,
        Some((_, failed_at)) => vanished.life.alive_at < failed_at + DYING,
        None if other.runs() => true,
        None => vanished.life.gone_at.is_some_and(|at| at + CLEARLY_EARLIER <= other.life.alive_at),
    }
}

fn add_end_of_command(ranks: &mut [RankProcess], end: Option<(Exit, Duration)>) {
    let has_finished = |rank: &RankProcess| matches!(rank.exit, Some((Exit::SUCCESS, _)));
    let has_succeeded = matches!(end, Some((Exit::SUCCESS, _)));
    if !has_succeeded && ranks.iter().any(RankProcess::has_failed) {
        // That explains the command's failure, and the other ranks have no part in it.
        return;
    }
    if ranks.iter().all(has_finished) {
        let last = ranks.iter_mut().rev().min_by_key(|rank| rank.exit.map(|(_, since)| since));
        if let Some(last) = last.filter(|_| !has_succeeded) {
            last.stand_for_command(end);
        }
    } else if end.is_some() {
        for rank in ranks.iter_mut().filter(|rank| !has_finished(rank)) {
            rank.stand_for_command(end);
        }
    }
}

#[cfg(test)]
mod tests;
