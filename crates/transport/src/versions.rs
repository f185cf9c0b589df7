//! Reads a message of any protocol version. Of another version than ours, only the stable part is
//! read, because the rest may have changed its form or its meaning.

use std::time::Duration;

use rankwarden_protocol::{
    Directive, Launcher, Order, PROTOCOL_VERSION, Process, Rank, RankEvidence, Report, Version,
};
use serde::Deserialize;

#[derive(Deserialize)]
struct StableReport {
    version: Version,
    launcher: Option<Launcher>,
    #[serde(default)]
    ranks: Vec<StableRank>,
    sequence: u64,
    #[serde(default)]
    boot: u64,
}

#[derive(Deserialize)]
struct StableRank {
    rank: Rank,
    #[serde(default)]
    process: Process,
}

#[derive(Deserialize)]
struct StableDirective {
    version: Version,
    order: StableOrder,
}

#[derive(Deserialize)]
#[serde(tag = "kind", rename_all = "kebab-case")]
enum StableOrder {
    /// `grace` is in milliseconds.
    Stop {
        attempt: u32,
        grace: u64,
    },
    Exit {
        success: bool,
    },
    #[serde(other)]
    Wait,
}

pub fn read_report(json: &str) -> serde_json::Result<Report> {
    let whole = serde_json::from_str::<Report>(json);
    if whole.as_ref().is_ok_and(|report| report.version == PROTOCOL_VERSION) {
        return whole;
    }
    let StableReport { version, launcher, ranks, sequence, boot } = serde_json::from_str(json)?;
    if version == PROTOCOL_VERSION {
        return whole;
    }
    let evidence =
        |StableRank { rank, process }| RankEvidence { rank, process, ..Default::default() };
    let ranks = ranks.into_iter().map(evidence).collect();
    Ok(Report { version, launcher, ranks, sequence, boot, ..Report::default() })
}

pub fn read_directive(json: &str) -> serde_json::Result<Directive> {
    let StableDirective { version, order } = serde_json::from_str(json)?;
    let order = match order {
        _ if version == PROTOCOL_VERSION => return serde_json::from_str(json),
        StableOrder::Stop { attempt, grace } => Order::Stop {
            attempt,
            grace: Duration::from_millis(grace),
            how: Default::default(),
            is_last: false,
        },
        StableOrder::Exit { success } => Order::Exit { success },
        StableOrder::Wait => Order::Wait,
    };
    Ok(Directive { version, order, ..Directive::default() })
}

#[cfg(test)]
mod tests {
    use rankwarden_protocol::{Exit, StopKind};
    use serde_json::json;

    use super::*;

    #[test]
    fn of_another_versions_report_only_the_stable_part_is_read() {
        let report = |version: u32, comms| {
            let process = json!({"state": "exited", "exit": {"code": 3}, "since": 0});
            let rank = json!({"rank": 5, "process": process, "quiet": 9000, "comms": comms});
            let launcher = json!({"attempt": 2, "empty": true});
            let report =
                json!({"version": version, "sequence": 7, "launcher": launcher, "ranks": [rank]});
            read_report(&report.to_string())
        };
        for other in [report(1, json!([])).unwrap(), report(99, json!("changed")).unwrap()] {
            let (launcher, rank) = (other.launcher.unwrap(), &other.ranks[0]);
            assert_eq!((other.sequence, launcher.attempt, launcher.empty), (7, 2, true));
            assert_eq!((rank.rank, rank.process.exit()), (5, Some(Exit::Code(3))));
            assert_eq!(rank.quiet, Duration::ZERO);
        }
        assert_eq!(report(PROTOCOL_VERSION.0, json!([])).unwrap().ranks[0].quiet.as_secs(), 9);
        assert!(report(PROTOCOL_VERSION.0, json!("malformed")).is_err());
    }

    #[test]
    fn another_version_can_stop_and_end_a_job_but_start_nothing() {
        let stop = Order::Stop {
            attempt: 4,
            grace: Duration::from_secs(30),
            how: StopKind::Planned,
            is_last: false,
        };
        let exit = Order::Exit { success: true };
        for (order, want) in [
            (json!(stop), stop),
            (json!(exit), exit),
            (json!({"kind": "run", "attempt": 1, "ranks_per_slot": 8}), Order::Wait),
        ] {
            let directive = json!({"version": 99, "order": order, "wants": "changed"});
            let directive = read_directive(&directive.to_string()).unwrap();
            assert_eq!((directive.version, directive.order), (Version(99), want));
        }
    }
}
