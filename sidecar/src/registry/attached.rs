//! The ranks of a pod that has no launcher of ours. Pure.
//!
//! Only the operator learns how the container has ended, so it is left to explain ranks that vanish.

use rankwarden_protocol::DiscoveredRanks;

use super::groups::{self, Groups};
use super::registration::Registration;
use super::view::View;

pub fn view(Groups { members, pending, .. }: &Groups, now: f64) -> View {
    let any_failed = members.values().any(Registration::has_failed);
    let has_vanished = |rank: &&Registration| {
        // A failure explains why a launcher ends the other ranks.
        let is_explained = any_failed && rank.by_launcher && rank.terminated_at().is_some();
        !rank.runs() && rank.own_exit().is_none() && !is_explained
    };
    View {
        ranks: members.values().map(|rank| rank.process(now)).collect(),
        discovered: Some(DiscoveredRanks {
            world_size: groups::world_size(members).unwrap_or(0),
            vanished: members.values().filter(has_vanished).map(|it| it.rank).collect(),
            pending: groups::world_size(pending),
            pending_run: groups::any_runs(pending),
            ..DiscoveredRanks::default()
        }),
        master_port: groups::master_port(members),
        ..View::default()
    }
}

#[cfg(test)]
mod tests {
    use rankwarden_protocol::Exit;

    use super::*;

    #[test]
    fn only_an_end_that_nothing_explains_is_a_vanishing() {
        let ended = |rank, signals: &[i32], exit| {
            Registration::of(rank, 4).after(signals, exit).gone(7., 8.)
        };
        let (failed, terminated) = (Some(Exit::Code(1)), Some(Exit::Signal(15)));
        for (case, ranks, want) in [
            ("container killed", [ended(0, &[], None), ended(1, &[], None)], vec![0, 1]),
            (
                "launcher told to end",
                [ended(0, &[15], failed), ended(1, &[15], terminated)],
                vec![0, 1],
            ),
            ("after a failure", [ended(0, &[], failed), ended(1, &[15], terminated)], vec![]),
            ("no launcher", [ended(0, &[], failed), ended(1, &[], None)], vec![1]),
        ] {
            let discovered = view(&Groups::watching(ranks), 9.).discovered.unwrap();
            assert_eq!(discovered.vanished, want, "{case}");
        }
    }
}
