//! Whether a blamed node may be quarantined. Pure.

use std::collections::BTreeSet;

use kube::ResourceExt;

use crate::api::{NodeQuarantine, seconds};
use crate::nodes::{NodeView, Nodes};
use crate::settings;

const HOUR: f64 = 3600.0;

/// How much of a limit is taken.
#[derive(Clone, Copy, Debug)]
pub struct LimitUsage {
    pub used: usize,
    pub allowed: usize,
}

pub struct Limits {
    pub at_once: LimitUsage,
    pub per_hour: LimitUsage,
}

/// Why `node` must stay in service, if it must. `quarantines` are all that there are.
pub fn objection(
    node: &NodeView,
    quarantines: &[NodeQuarantine],
    nodes: &Nodes,
    settings: &settings::QuarantineSettings,
    now: f64,
) -> Option<String> {
    let Limits { at_once, per_hour } = limits(quarantines, nodes, settings, now);
    if node.is_cordoned {
        Some("someone else has cordoned the node".into())
    } else if settings.report_only {
        Some("quarantines are only reported in this cluster (quarantine.reportOnly)".into())
    } else if at_once.used >= at_once.allowed {
        Some(format!(
            "the limit of {} quarantined nodes (quarantine.maxNodes) is reached",
            at_once.allowed
        ))
    } else if per_hour.used >= per_hour.allowed {
        Some(format!(
            "the limit of {} quarantines per hour (quarantine.maxPerHour) is reached",
            per_hour.allowed
        ))
    } else {
        None
    }
}

pub fn limits(
    quarantines: &[NodeQuarantine],
    nodes: &Nodes,
    settings: &settings::QuarantineSettings,
    now: f64,
) -> Limits {
    let all = || nodes.by_name.values().map(|node| &**node);
    let has_gpus = |node: &&NodeView| {
        node.gpus > 0 || node.record.as_ref().is_some_and(|it| it.gpus > 0 && !it.by_claim)
    };
    // GPUs that are handed out by claims do not show on their nodes.
    let size =
        Some(all().filter(has_gpus).count()).filter(|count| *count > 0).unwrap_or(all().count());
    let in_force = || quarantines.iter().filter(|it| !it.spec.report_only);
    let is_recent = |since: f64| now - since < HOUR;
    let begun = in_force()
        .filter(|it| it.spec.incident.as_ref().is_some_and(|it| is_recent(seconds(&it.time))));
    let marked = all().filter(|node| {
        node.record.as_ref().is_some_and(|it| it.by_incident && is_recent(it.since as f64))
    });
    let recent: BTreeSet<_> =
        begun.map(|it| it.name_any()).chain(marked.map(|it| it.name.clone())).collect();
    Limits {
        at_once: LimitUsage { used: in_force().count(), allowed: settings.max_nodes.of(size) },
        per_hour: LimitUsage { used: recent.len(), allowed: settings.max_per_hour },
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Settings;
    use crate::api::NodeQuarantineSpec;
    use crate::nodes::QuarantineRecord;

    /// 100 nodes with GPUs and 900 without. Some are out, some reported, and some were let back in.
    fn objection_with(out: usize, reported: usize, released: (usize, i64), values: &str) -> String {
        let settings: Settings = format!(r#"{{"quarantine": {{{values}}}}}"#).parse().unwrap();
        let mut nodes = Nodes::default();
        for n in 0..1000 {
            let record = (n < released.0).then(|| QuarantineRecord {
                by_incident: true,
                since: released.1,
                ..QuarantineRecord::default()
            });
            let node = NodeView {
                name: n.to_string(),
                gpus: if n < 100 { 8 } else { 0 },
                record,
                ..NodeView::default()
            };
            nodes.by_name.insert(n.to_string(), node.into());
        }
        let quarantine = |n| {
            NodeQuarantine::new(
                &format!("q{n}"),
                NodeQuarantineSpec { report_only: n >= out, ..Default::default() },
            )
        };
        let quarantines: Vec<_> = (0..out + reported).map(quarantine).collect();
        objection(&NodeView::default(), &quarantines, &nodes, &settings.quarantine, 10_000.0)
            .unwrap_or_default()
    }

    #[test]
    fn the_cap_the_breaker_and_the_settings_each_keep_a_node_in_service() {
        assert_eq!(objection_with(4, 50, (9, 9000), ""), "");
        assert_eq!(
            objection_with(5, 0, (0, 0), ""),
            "the limit of 5 quarantined nodes (quarantine.maxNodes) is reached"
        );
        assert_eq!(
            objection_with(0, 0, (10, 9000), ""),
            "the limit of 10 quarantines per hour (quarantine.maxPerHour) is reached"
        );
        assert_eq!(objection_with(0, 0, (10, 6000), ""), "");
        assert!(objection_with(0, 0, (0, 0), r#""reportOnly": true"#).contains("only reported"));
    }
}
