//! What each rank's sidecar, or its dump and its log, says about it.

use std::time::Duration;

use rankwarden_protocol::{CommState, Exit, Failure, Frame, Process, RankEvidence, Symptom, Wants};

use crate::fault::Kind;
use crate::position::View;
use crate::program::Micros;
use crate::scene::{Scene, Source};

/// The evidence of the ranks that reported, sorted.
pub fn gather(scene: &Scene, wants: &Wants) -> Vec<RankEvidence> {
    (0..scene.job.world()).filter_map(|rank| report(scene, rank, wants)).collect()
}

pub fn comm_id(group: usize) -> String {
    format!("{:016x}", (group as u64 + 1).wrapping_mul(0x2545_f491_4f6c_dd1d))
}

fn report(scene: &Scene, rank: usize, wants: &Wants) -> Option<RankEvidence> {
    let now = scene.reporters[rank].at?;
    let calls = scene.run.issued(rank, now);
    let (process, failure) = fate(scene, rank, now);
    let known = RankEvidence { rank: rank as u32, process, failure, ..RankEvidence::default() };
    if scene.source == Source::Dumps {
        return match scene.halt(rank, now) {
            // Neither writes a dump, but a crash shows in the launcher's log.
            Some(Kind::Frozen { .. }) => None,
            Some(_) => Some(known),
            None => Some(RankEvidence {
                process: if process == Process::Running { Process::Unknown } else { process },
                operations: calls.len() as u64,
                outside_collectives: scene.reporters[rank].lost_end.is_none()
                    && calls.last().is_none_or(|call| call.finished <= now),
                comms: comms(scene, rank, now, wants),
                ..known
            }),
        };
    }
    let quiet = Duration::from_millis((now - scene.run.last_event(rank, now)) / 1000);
    let strayed = scene.faults.iter().any(|fault| {
        fault.kind == Kind::Absent && fault.rank() == rank && fault.place.index == calls.len()
    });
    let busy = strayed && process == Process::Running && scene.reporters[rank].whim & 2 == 0;
    let readable = scene.reporters[rank].readable_stack;
    let stack = || if readable { stack(strayed) } else { Vec::new() };
    Some(RankEvidence {
        node: Some(format!("node-{}", scene.job.node(rank))),
        quiet,
        idle: if busy { Duration::ZERO } else { quiet },
        silent: quiet,
        operations: calls.len() as u64,
        comms: comms(scene, rank, now, wants),
        stack: (process.exit().is_none() && wants.stacks.contains(&known.rank)).then(stack),
        ..known
    })
}

fn comms(scene: &Scene, rank: usize, now: Micros, wants: &Wants) -> Vec<CommState> {
    let groups = scene.job.groups.iter().enumerate();
    let comms = groups.filter_map(|(index, group)| {
        let local_rank = group.local(rank)?;
        let (id, view) = (comm_id(index), View::new(scene, rank, index, now));
        let position = match scene.source {
            Source::Dumps => view.dump(),
            _ => Some(view.page(wants.histories.contains(&id))),
        };
        let (name, size) = (Some(group.name.clone()), group.members.len() as u32);
        Some(CommState { id, name, size, local_rank, position, ..CommState::default() })
    });
    comms.collect()
}

fn fate(scene: &Scene, rank: usize, now: Micros) -> (Process, Option<Failure>) {
    let since = |at: Micros| Duration::from_millis((now - at) / 1000);
    let exited = |exit, at| Process::Exited { exit, since: since(at) };
    let failure = |message: &str, symptom| {
        Some(Failure { message: message.into(), symptom, ..Failure::default() })
    };
    match (scene.halt(rank, now), scene.deaths[rank].filter(|(at, _)| *at <= now)) {
        (Some(Kind::Frozen { at }), _) => (Process::Stopped { since: since(at) }, None),
        (Some(Kind::Crashed { at }), _) => match scene.reporters[rank].whim >> 8 & 3 {
            0 => (exited(Exit::Signal(9), at), None),
            1 => (exited(Exit::Signal(11), at), None),
            _ => (exited(Exit::Code(1), at), failure("KeyError: 'labels'", None)),
        },
        (_, Some((at, Symptom::Timeout))) => (
            exited(Exit::Signal(6), at),
            failure("Watchdog caught collective operation timeout", Some(Symptom::Timeout)),
        ),
        (_, Some((at, symptom))) => {
            (exited(Exit::Code(1), at), failure("remote process exited", Some(symptom)))
        }
        _ => (Process::Running, None),
    }
}

fn stack(strayed: bool) -> Vec<Frame> {
    let frame = |file: &str, line, function: &str| Frame {
        file: file.into(),
        line,
        function: function.into(),
        code: None,
    };
    if strayed {
        vec![frame("data.py", 31, "next_batch"), frame("train.py", 70, "main")]
    } else {
        let file = "site-packages/torch/cuda/__init__.py";
        vec![frame(file, 1040, "synchronize"), frame("train.py", 78, "main")]
    }
}
