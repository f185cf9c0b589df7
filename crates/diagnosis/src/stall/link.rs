//! A stalled link: the sender cannot send its data, while the receiver waits for it.
//!
//! A send also blocks when its receiver is stopped, absent or out of buffers. But then the receiver is
//! not alive and waiting for the sender.

use std::collections::BTreeSet;

use rankwarden_protocol::{Cause, Process, Rank, Stage, Symptom, Transfer, Verdict, name_ranks};

use crate::cite::{MAX_CITED, subject};
use crate::death;
use crate::job::{Job, Member, Positions, STILL};
use crate::waits::{Role, is_stopped};

struct StalledLink<'a> {
    group: &'a str,
    ends: [Rank; 2],
    send: &'a Transfer,
    /// The rank whose process makes the send. With PXN, it is another on the sender's node.
    carrier: Rank,
}

pub fn find(job: &Job, roles: &[Role]) -> Option<Verdict> {
    let mut links = Vec::new();
    for comm in &job.comms {
        let carriers = comm.members.iter().filter(|member| oldest(member).next().is_some());
        let waiting = |local_rank| comm.member(local_rank).filter(|it| is_waiting(job, roles, it));
        for carrier in carriers.filter(|member| is_waiting(job, roles, member)) {
            let is_stuck = |it: &&Transfer| {
                it.route.sending && matches!(it.waits_for, Stage::Network | Stage::Peer)
            };
            for send in oldest(carrier).filter(is_stuck) {
                let origin = send.relayed_for.unwrap_or(carrier.state.local_rank);
                let (Some(sender), Some(receiver)) = (waiting(origin), waiting(send.route.peer))
                else {
                    continue;
                };
                let wanted = (None, origin, send.route.channel, false);
                if oldest(&receiver).any(|it| way(it) == wanted && it.waits_for == Stage::Peer) {
                    let ends = [sender.evidence.rank, receiver.evidence.rank];
                    let carrier = carrier.evidence.rank;
                    links.push(StalledLink { group: &comm.name, ends, send, carrier });
                }
            }
        }
    }
    links.sort_by_key(|link| link.ends);
    links.dedup_by_key(|link| link.ends);
    let StalledLink { group, ends: [from, to], .. } = *links.first()?;

    // One stalled link blames both ends. Several that meet at one rank blame that rank.
    let ends: BTreeSet<_> = links.iter().flat_map(|link| link.ends).collect();
    let (common, others): (Vec<_>, Vec<_>) =
        ends.into_iter().partition(|rank| links.iter().all(|link| link.ends.contains(rank)));
    let summary = match common[..] {
        [_, _] => format!(
            "Rank {from} cannot get its data to rank {to}, which waits for it in group {group}."
        ),
        [_] => format!("{} cannot exchange data with {}.", subject(&common), name_ranks(&others)),
        _ => format!("{} links are stalled, the first from rank {from} to rank {to}.", links.len()),
    };
    let mut verdict = Verdict::new(Cause::Link, summary);
    (verdict.culprit_ranks, verdict.suspect_ranks) = (common, others);
    verdict.group = Some(group.into());
    for StalledLink { ends: [from, to], send, carrier, .. } in links.iter().take(MAX_CITED) {
        let what = if send.waits_for == Stage::Network { "the network" } else { "the receiver" };
        let (step, channel) = (send.step, send.route.channel);
        let relay =
            if carrier == from { String::new() } else { format!(" through rank {carrier}") };
        let detail =
            format!("step {step} to rank {to}{relay} on channel {channel} waits for {what}");
        verdict.cite(format!("transfers of rank {from}"), detail);
    }
    Some(verdict)
}

/// A rank that timed out counts as still waiting.
fn is_waiting(job: &Job, roles: &[Role], member: &Member) -> bool {
    let rank = member.evidence;
    let is_alive = rank.process.exit().is_none() && !is_stopped(rank) && !member.state.closed;
    // One that could not be measured may be stopped.
    let is_seen_waiting = rank.process == Process::Running && rank.quiet >= STILL;
    death::symptom(rank) == Some(Symptom::Timeout)
        || is_alive
            && !roles[member.index].stale
            && (job.positions == Positions::Dumped || is_seen_waiting)
}

fn way(transfer: &Transfer) -> (Option<u32>, u32, u8, bool) {
    (transfer.relayed_for, transfer.route.peer, transfer.route.channel, transfer.route.sending)
}

/// Transfers on one route run in order, so only the oldest can be stuck.
fn oldest<'a>(member: &Member<'a>) -> impl Iterator<Item = &'a Transfer> + use<'a> {
    let all = member.state.position.as_ref().map_or(&[][..], |position| &position.transfers);
    all.iter().filter(|it| !all.iter().any(|o| way(o) == way(it) && o.operation < it.operation))
}
