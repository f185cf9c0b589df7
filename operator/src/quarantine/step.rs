//! The next step for one node. Pure. Each step is one write, and follows from the node, its
//! `NodeQuarantine` and its probe alone, so any operator can take over after any of them.
//!
//! ```text
//! created ─▶ taint ─▶ wait ─▶ probe ─pass─▶ untaint ─▶ delete
//!                               └─fail─▶ stays out
//! ```

use kube::ResourceExt;

use super::probe::{Outcome, ProbeView};
use crate::api::{NodeQuarantine, QuarantineStatus, Release, seconds, time};
use crate::nodes::{Mark, NodeView};
use crate::settings;

const DAY: i64 = 24 * 3600;
/// A quarantine this soon after a release is a repeat.
const REMEMBER_FOR: i64 = 7 * DAY;
/// A probe that gave no answer is replaced once it is this old.
const RETRY_AFTER: i64 = 60;

#[derive(Debug, PartialEq)]
pub enum Step {
    /// Write this mark to the node, with the taint unless it says released.
    Mark(Mark),
    /// Take an old mark off the node.
    Forget,
    /// Delete the `NodeQuarantine`.
    Delete,
    Tell(QuarantineStatus),
    /// Start a probe that must find this many GPUs.
    Probe(u32),
    DeleteProbe,
}

#[derive(Default)]
pub struct Case {
    pub node: Option<NodeView>,
    pub quarantine: Option<NodeQuarantine>,
    pub probe: Option<ProbeView>,
}

impl Case {
    pub fn next(&self, settings: &settings::Quarantine, now: i64) -> Option<Step> {
        let quarantine =
            self.quarantine.as_ref().filter(|it| it.metadata.deletion_timestamp.is_none());
        let charge = quarantine.and_then(|it| it.spec.incident.as_ref());
        let Some(node) = &self.node else {
            return if charge.is_some() {
                Some(Step::Delete)
            } else {
                self.tell("NoSuchNode", "There is no node with this name.")
            };
        };
        let Some(quarantine) = quarantine.filter(|it| !it.spec.report_only) else {
            return match (&node.mark, charge) {
                (Some(mark), _) if mark.released.is_none() => Some(Step::Mark(Mark {
                    uid: String::new(),
                    released: Some(now),
                    ..mark.clone()
                })),
                _ if self.probe.is_some() => Some(Step::DeleteProbe),
                (Some(Mark { released: Some(at), .. }), _) if now - at > REMEMBER_FOR => {
                    Some(Step::Forget)
                }
                (_, Some(charge)) if now - seconds(&charge.time) as i64 > DAY => Some(Step::Delete),
                _ => {
                    let why = charge
                        .and_then(|it| it.spared_because.as_deref())
                        .unwrap_or("reportOnly is set");
                    self.tell("Reported", &format!("The node stays in service: {why}."))
                }
            };
        };
        let uid = quarantine.uid().unwrap_or_default();
        match &node.mark {
            Some(mark) if mark.uid == uid && mark.released.is_some() => Some(Step::Delete),
            // Taking the taint off is a release too, and one that needs no operator.
            Some(mark) if mark.uid == uid && !node.is_quarantined() => Some(release(mark, now)),
            Some(mark) if mark.uid == uid => {
                self.test(node, mark, quarantine.spec.release, settings, now)
            }
            last => {
                let last = last
                    .as_ref()
                    .filter(|it| it.released.is_none_or(|at| now - at <= REMEMBER_FOR));
                Some(Step::Mark(Mark {
                    version: 1,
                    uid,
                    offence: last.map_or(0, |it| it.offence) + 1,
                    by_incident: charge.is_some(),
                    gpus: node.gpus,
                    since: now,
                    released: None,
                }))
            }
        }
    }

    fn test(
        &self,
        node: &NodeView,
        mark: &Mark,
        how: Release,
        settings: &settings::Quarantine,
        now: i64,
    ) -> Option<Step> {
        let wait = settings.wait.saturating_mul(1 << mark.offence.saturating_sub(1).min(31));
        let due = mark.since.saturating_add(wait.min(settings.max_wait).as_secs() as i64);
        let hindrance = match &node.condition {
            _ if how == Release::Manual => Some("It stays out until this is deleted.".into()),
            _ if node.is_cordoned => {
                Some("Someone else has cordoned it, and it is left to them.".into())
            }
            Some(condition) => Some(format!("It is not probed while {condition}.")),
            _ if node.gpus.max(mark.gpus) == 0 && settings.probe.command.is_empty() => {
                Some(format!(
                    "It has no {} to probe, and stays out until this is deleted.",
                    settings.gpu_resource
                ))
            }
            _ if node.is_down => Some("It is not probed while it is not ready.".into()),
            _ => (now < due).then(|| format!("It will be probed at {}.", time(due as f64).0)),
        };
        let failed = |probe: &ProbeView, why: &str| {
            let again =
                format!("Delete the pod {} or reboot the node to probe it again.", probe.name);
            self.tell("ProbeFailed", &format!("The probe failed: {why} {again}"))
        };
        match (&self.probe, hindrance) {
            (Some(probe), _) if probe.boot != node.boot => Some(Step::DeleteProbe),
            (Some(probe @ ProbeView { outcome: Outcome::Failed(why), .. }), _) => {
                failed(probe, why)
            }
            // What it has found, or will find, is from before whatever is going on now.
            (Some(_), Some(_)) => Some(Step::DeleteProbe),
            (None, Some(hindrance)) => self.tell("Quarantined", &hindrance),
            (None, None) => Some(Step::Probe(node.gpus.max(mark.gpus))),
            (Some(probe), None) => match &probe.outcome {
                Outcome::Passed => Some(release(mark, now)),
                Outcome::Void if now - probe.created >= RETRY_AFTER => Some(Step::DeleteProbe),
                Outcome::Waiting(why) if !why.is_empty() => {
                    self.tell("Probing", &format!("The pod {} waits: {why}", probe.name))
                }
                _ => self.tell("Probing", &format!("The pod {} tests it.", probe.name)),
            },
        }
    }

    /// The step that brings the status up to date, unless it is.
    pub fn tell(&self, phase: &str, message: &str) -> Option<Step> {
        let mark = self
            .node
            .as_ref()
            .and_then(|node| node.mark.as_ref())
            .filter(|it| it.released.is_none());
        let status = QuarantineStatus {
            phase: phase.into(),
            message: rankwarden_protocol::truncate(message, 1500),
            offence: mark.map(|it| it.offence as i32),
        };
        (self.quarantine.as_ref()?.status.as_ref() != Some(&status)).then_some(Step::Tell(status))
    }
}

fn release(mark: &Mark, now: i64) -> Step {
    Step::Mark(Mark { released: Some(now), ..mark.clone() })
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::Taint;

    use super::*;
    use crate::Settings;
    use crate::api::NodeQuarantineSpec;
    use crate::nodes::QUARANTINED;

    fn quarantine(uid: &str) -> Option<NodeQuarantine> {
        let spec = NodeQuarantineSpec { release: Release::Automatic, ..Default::default() };
        let mut quarantine = NodeQuarantine::new("n", spec);
        quarantine.metadata.uid = Some(uid.into());
        Some(quarantine)
    }

    impl Case {
        fn begun() -> Self {
            let node = Some(NodeView { gpus: 8, ..NodeView::default() });
            let mut case = Self { node, quarantine: quarantine("first"), probe: None };
            assert_eq!(case.settle(0), "taint Quarantined");
            case
        }

        fn node(&mut self) -> &mut NodeView {
            self.node.as_mut().unwrap()
        }

        fn end_probe(&mut self, outcome: Outcome) {
            self.probe.as_mut().unwrap().outcome = outcome;
        }

        /// Takes every step that is due, and names them.
        fn settle(&mut self, now: i64) -> String {
            let (settings, mut steps) = ("{}".parse::<Settings>().unwrap().quarantine, Vec::new());
            while let Some(step) = self.next(&settings, now) {
                steps.push(match step {
                    Step::Mark(mark) => {
                        let taint = Taint { key: QUARANTINED.into(), ..Taint::default() };
                        self.node().taints =
                            mark.released.is_none().then_some(taint).into_iter().collect();
                        self.node().mark = Some(mark);
                        if self.node().is_quarantined() { "taint" } else { "untaint" }.into()
                    }
                    Step::Forget => self.node().mark.take().map(|_| "forget".into()).unwrap(),
                    Step::Delete => {
                        (self.quarantine, self.probe) = (None, None);
                        "delete".into()
                    }
                    Step::Tell(status) => {
                        self.quarantine.as_mut().unwrap().status.insert(status).phase.clone()
                    }
                    Step::Probe(gpus) => {
                        let (boot, outcome) =
                            (self.node().boot.clone(), Outcome::Waiting(String::new()));
                        self.probe =
                            Some(ProbeView { name: "p".into(), boot, created: now, outcome });
                        format!("probe-{gpus}")
                    }
                    Step::DeleteProbe => self.probe.take().map(|_| "unprobe".into()).unwrap(),
                });
                assert!(steps.len() < 10, "{steps:?}");
            }
            steps.join(" ")
        }
    }

    #[test]
    fn a_node_that_passes_comes_back_and_waits_twice_as_long_the_next_time() {
        let mut case = Case::begun();
        case.node().gpus = 7;
        assert_eq!([299, 300].map(|now| case.settle(now)), ["", "probe-8 Probing"]);
        case.end_probe(Outcome::Passed);
        assert_eq!(case.settle(310), "untaint delete");
        case.quarantine = quarantine("second");
        assert_eq!(
            [1000, 1599, 1600].map(|now| case.settle(now)),
            ["taint Quarantined", "", "probe-7 Probing"]
        );
        case.end_probe(Outcome::Passed);
        assert_eq!([2000, 8 * DAY].map(|now| case.settle(now)), ["untaint delete", "forget"]);
    }

    #[test]
    fn a_node_that_fails_stays_out_until_it_is_rebooted_and_passes() {
        let mut case = Case::begun();
        case.settle(300);
        case.end_probe(Outcome::Void);
        assert_eq!([301, 360].map(|now| case.settle(now)), ["", "unprobe probe-8"]);
        case.end_probe(Outcome::Failed("ECC.".into()));
        assert_eq!([400, 30 * DAY].map(|now| case.settle(now)), ["ProbeFailed", ""]);
        case.node().boot = "second".into();
        assert_eq!(case.settle(30 * DAY), "unprobe probe-8 Probing");
    }

    #[test]
    fn nothing_is_released_against_an_administrator_or_a_monitor_and_release_by_hand_always_works()
    {
        let hindrances: [fn(&mut Case); 4] = [
            |case| case.node().is_cordoned = true,
            |case| case.node().is_down = true,
            |case| case.node().condition = Some("GpuMemWatch is true".into()),
            |case| case.quarantine.as_mut().unwrap().spec.release = Release::Manual,
        ];
        let releases: [(fn(&mut Case), _); 3] = [
            (|case| case.quarantine = None, "untaint"),
            (|case| case.node().taints.clear(), "untaint delete"),
            (|case| case.quarantine.as_mut().unwrap().spec.report_only = true, "untaint Reported"),
        ];
        for (hinder, (release, steps)) in
            hindrances.into_iter().flat_map(|it| releases.map(|way| (it, way)))
        {
            let mut case = Case::begun();
            case.settle(300);
            case.end_probe(Outcome::Passed);
            hinder(&mut case);
            assert_eq!(case.settle(DAY), "unprobe Quarantined");
            release(&mut case);
            assert_eq!(case.settle(DAY), steps);
        }
    }

    #[test]
    fn a_taint_that_we_did_not_set_is_left_even_under_our_key() {
        let taints = vec![Taint { key: QUARANTINED.into(), ..Taint::default() }];
        let mut case =
            Case { node: Some(NodeView { taints, ..NodeView::default() }), ..Case::default() };
        assert_eq!(case.settle(0), "");
    }
}
