//! The next step for one node. Pure. Each step is one write, and follows from the node, its
//! `NodeQuarantine` and its probe alone, so any operator can take over after any of them.
//!
//! ```text
//! created ─▶ taint ─▶ wait ─▶ probe ─pass─▶ untaint ─▶ delete
//!                               └─fail─▶ stays out
//! ```

use kube::ResourceExt;
use rankwarden_protocol::Cause;

use self::QuarantineStep::{Delete, DeleteProbe, Probe, RemoveRecord, UpdateStatus, WriteRecord};
use super::probe::{ProbeOutcome, ProbeView};
use crate::api::{
    NodeQuarantine, NodeQuarantineSpec, QuarantineIncident, QuarantineStatus, Release, seconds,
    time, word,
};
use crate::nodes::{NodeView, QuarantineRecord};
use crate::settings::QuarantineSettings;

const DAY: i64 = 24 * 3600;
/// A quarantine this soon after a release is a repeat.
const REMEMBER_FOR: i64 = 7 * DAY;
/// A probe that gave no answer is replaced once it is this old.
const RETRY_AFTER: i64 = 60;

#[derive(Debug, PartialEq)]
pub enum QuarantineStep {
    /// Write this record to the node, with the taint unless it says released.
    WriteRecord(QuarantineRecord),
    /// Remove an old record from the node.
    RemoveRecord,
    /// Delete the `NodeQuarantine`.
    Delete,
    UpdateStatus(QuarantineStatus),
    /// Start a probe that must find this many GPUs.
    Probe(u32),
    DeleteProbe,
}

#[derive(Default)]
pub struct NodeState {
    pub node: Option<NodeView>,
    pub quarantine: Option<NodeQuarantine>,
    pub probe: Option<ProbeView>,
}

impl NodeState {
    pub fn next(&self, settings: &QuarantineSettings, now: i64) -> Option<QuarantineStep> {
        let quarantine =
            self.quarantine.as_ref().filter(|it| it.metadata.deletion_timestamp.is_none());
        let incident = quarantine.and_then(|it| it.spec.incident.as_ref());
        let Some(node) = &self.node else {
            return match incident {
                Some(_) => Some(Delete),
                None => self.update_status("NoSuchNode", "There is no node with this name."),
            };
        };
        let Some(quarantine) = quarantine.filter(|it| !it.spec.report_only) else {
            return self.keep_in_service(node, incident, now);
        };
        let uid = quarantine.uid().unwrap_or_default();
        match node.record.as_ref().filter(|record| record.uid == uid) {
            Some(record) if record.released.is_some() => Some(Delete),
            // Taking the taint off is a release too, and one that needs no operator.
            Some(record) if !node.is_quarantined() => Some(release(record, now)),
            Some(record) => self.test(node, record, &quarantine.spec, settings, now),
            None => {
                let last = node.record.as_ref();
                let last = last.filter(|it| it.released.is_none_or(|at| now - at <= REMEMBER_FOR));
                Some(WriteRecord(QuarantineRecord {
                    version: 1,
                    uid,
                    offence: last.map_or(0, |it| it.offence) + 1,
                    by_incident: incident.is_some(),
                    gpus: node.gpus,
                    by_claim: false,
                    since: now,
                    released: None,
                }))
            }
        }
    }

    /// For a node with no quarantine, or one that is only reported.
    fn keep_in_service(
        &self,
        node: &NodeView,
        incident: Option<&QuarantineIncident>,
        now: i64,
    ) -> Option<QuarantineStep> {
        let released = node.record.as_ref().and_then(|record| record.released);
        if let Some(record) = node.record.clone().filter(|_| released.is_none()) {
            Some(release(&QuarantineRecord { uid: String::new(), ..record }, now))
        } else if self.probe.is_some() {
            Some(DeleteProbe)
        } else if released.is_some_and(|at| now - at > REMEMBER_FOR) {
            Some(RemoveRecord)
        } else if incident.is_some_and(|it| now - seconds(&it.time) as i64 > DAY) {
            Some(Delete)
        } else {
            let why = incident.and_then(|it| it.spared_because.as_deref());
            let why = why.unwrap_or("reportOnly is set");
            self.update_status("Reported", &format!("The node stays in service: {why}."))
        }
    }

    fn test(
        &self,
        node: &NodeView,
        record: &QuarantineRecord,
        spec: &NodeQuarantineSpec,
        settings: &QuarantineSettings,
        now: i64,
    ) -> Option<QuarantineStep> {
        let wait = settings.wait.saturating_mul(1 << record.offence.saturating_sub(1).min(31));
        let due = record.since.saturating_add(wait.min(settings.max_wait).as_secs() as i64);
        let obstacle = match &node.condition {
            _ if spec.release == Release::Manual => {
                Some("The node stays quarantined until this NodeQuarantine is deleted.".into())
            }
            _ if spec.incident.as_ref().is_some_and(|it| !can_probe(it, settings)) => Some(
                "The probe does not test the node's network or speed, so the node stays quarantined \
                 until this NodeQuarantine is deleted."
                    .into(),
            ),
            _ if node.is_cordoned => {
                Some("The node is not probed or released while it is cordoned.".into())
            }
            Some(condition) => Some(format!("The node is not probed while {condition}.")),
            _ if node.gpus.max(record.gpus) == 0 && settings.probe.command.is_empty() => {
                Some(format!(
                    "The node has no {} to probe, and stays quarantined until this NodeQuarantine is deleted.",
                    settings.gpu_resource
                ))
            }
            _ if node.is_down => Some("The node is not probed while it is not ready.".into()),
            _ => (now < due).then(|| format!("The node will be probed at {}.", time(due as f64).0)),
        };
        let Some(ProbeView { name, boot, created, outcome }) = &self.probe else {
            return match obstacle {
                Some(obstacle) => self.update_status("Quarantined", &obstacle),
                None => Some(Probe(node.gpus.max(record.gpus))),
            };
        };
        match outcome {
            _ if *boot != node.boot => Some(DeleteProbe),
            ProbeOutcome::Failed(why) => {
                let again = format!(
                    "To probe again, delete the pod {name} in the operator's namespace, or reboot the node."
                );
                self.update_status("ProbeFailed", &format!("The probe failed: {why} {again}"))
            }
            // What it has found, or will find, is from before whatever is going on now.
            _ if obstacle.is_some() => Some(DeleteProbe),
            ProbeOutcome::Passed => Some(release(record, now)),
            ProbeOutcome::Inconclusive if now - created >= RETRY_AFTER => Some(DeleteProbe),
            ProbeOutcome::Waiting(why) if !why.is_empty() => {
                self.update_status("Probing", &format!("The probe pod {name} is pending: {why}"))
            }
            _ => self.update_status("Probing", &format!("The pod {name} is testing the node.")),
        }
    }

    /// The step that brings the status up to date, unless it is.
    pub fn update_status(&self, phase: &str, message: &str) -> Option<QuarantineStep> {
        let record = self.node.as_ref().and_then(|node| node.record.as_ref());
        let record = record.filter(|it| it.released.is_none());
        let status = QuarantineStatus {
            phase: phase.into(),
            message: rankwarden_protocol::truncate(message, 1500),
            offence: record.map(|it| it.offence as i32),
        };
        (self.quarantine.as_ref()?.status.as_ref() != Some(&status)).then_some(UpdateStatus(status))
    }
}

/// Whether the probe tests what has failed. Ours stays within the node, and times no computation.
fn can_probe(incident: &QuarantineIncident, settings: &QuarantineSettings) -> bool {
    let needs_peer =
        incident.failed_check || matches!(word(&incident.cause), Cause::Link | Cause::Straggler);
    !needs_peer || settings.probe.tests_network && !settings.probe.command.is_empty()
}

fn release(record: &QuarantineRecord, now: i64) -> QuarantineStep {
    WriteRecord(QuarantineRecord { released: Some(now), ..record.clone() })
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::Taint;

    use super::*;
    use crate::Settings;
    use crate::nodes::QUARANTINED;

    fn quarantine(uid: &str) -> Option<NodeQuarantine> {
        let spec = NodeQuarantineSpec { release: Release::Automatic, ..Default::default() };
        let mut quarantine = NodeQuarantine::new("n", spec);
        quarantine.metadata.uid = Some(uid.into());
        Some(quarantine)
    }

    impl NodeState {
        fn begun() -> Self {
            let node = Some(NodeView { gpus: 8, ..NodeView::default() });
            let mut state = Self { node, quarantine: quarantine("first"), probe: None };
            assert_eq!(state.reconcile(0), "taint Quarantined");
            state
        }

        fn node(&mut self) -> &mut NodeView {
            self.node.as_mut().unwrap()
        }

        fn end_probe(&mut self, outcome: ProbeOutcome) {
            self.probe.as_mut().unwrap().outcome = outcome;
        }

        /// Takes every step that is due, and names them.
        fn reconcile(&mut self, now: i64) -> String {
            let (settings, mut steps) = ("{}".parse::<Settings>().unwrap().quarantine, Vec::new());
            while let Some(step) = self.next(&settings, now) {
                steps.push(match step {
                    QuarantineStep::WriteRecord(record) => {
                        let taint = Taint { key: QUARANTINED.into(), ..Taint::default() };
                        self.node().taints =
                            record.released.is_none().then_some(taint).into_iter().collect();
                        self.node().record = Some(record);
                        if self.node().is_quarantined() { "taint" } else { "untaint" }.into()
                    }
                    QuarantineStep::RemoveRecord => {
                        self.node().record.take().map(|_| "forget".into()).unwrap()
                    }
                    QuarantineStep::Delete => {
                        (self.quarantine, self.probe) = (None, None);
                        "delete".into()
                    }
                    QuarantineStep::UpdateStatus(status) => {
                        self.quarantine.as_mut().unwrap().status.insert(status).phase.clone()
                    }
                    QuarantineStep::Probe(gpus) => {
                        let (boot, outcome) =
                            (self.node().boot.clone(), ProbeOutcome::Waiting(String::new()));
                        self.probe =
                            Some(ProbeView { name: "p".into(), boot, created: now, outcome });
                        format!("probe-{gpus}")
                    }
                    QuarantineStep::DeleteProbe => {
                        self.probe.take().map(|_| "unprobe".into()).unwrap()
                    }
                });
                assert!(steps.len() < 10, "{steps:?}");
            }
            steps.join(" ")
        }
    }

    #[test]
    fn a_node_that_passes_comes_back_and_waits_twice_as_long_the_next_time() {
        let mut state = NodeState::begun();
        state.node().gpus = 7;
        assert_eq!([299, 300].map(|now| state.reconcile(now)), ["", "probe-8 Probing"]);
        state.end_probe(ProbeOutcome::Passed);
        assert_eq!(state.reconcile(310), "untaint delete");
        state.quarantine = quarantine("second");
        assert_eq!(
            [1000, 1599, 1600].map(|now| state.reconcile(now)),
            ["taint Quarantined", "", "probe-7 Probing"]
        );
        state.end_probe(ProbeOutcome::Passed);
        assert_eq!([2000, 8 * DAY].map(|now| state.reconcile(now)), ["untaint delete", "forget"]);
    }

    #[test]
    fn a_node_that_fails_stays_out_until_it_is_rebooted_and_passes() {
        let mut state = NodeState::begun();
        state.reconcile(300);
        state.end_probe(ProbeOutcome::Inconclusive);
        assert_eq!([301, 360].map(|now| state.reconcile(now)), ["", "unprobe probe-8"]);
        state.end_probe(ProbeOutcome::Failed("ECC.".into()));
        assert_eq!([400, 30 * DAY].map(|now| state.reconcile(now)), ["ProbeFailed", ""]);
        state.node().boot = "second".into();
        assert_eq!(state.reconcile(30 * DAY), "unprobe probe-8 Probing");
    }

    #[test]
    fn nothing_is_released_against_an_administrator_or_a_monitor_and_release_by_hand_always_works()
    {
        let hindrances: [fn(&mut NodeState); 4] = [
            |state| state.node().is_cordoned = true,
            |state| state.node().is_down = true,
            |state| state.node().condition = Some("GpuMemWatch is true".into()),
            |state| state.quarantine.as_mut().unwrap().spec.release = Release::Manual,
        ];
        let releases: [(fn(&mut NodeState), _); 3] = [
            (|state| state.quarantine = None, "untaint"),
            (|state| state.node().taints.clear(), "untaint delete"),
            (
                |state| state.quarantine.as_mut().unwrap().spec.report_only = true,
                "untaint Reported",
            ),
        ];
        for (hinder, (release, steps)) in
            hindrances.into_iter().flat_map(|it| releases.map(|way| (it, way)))
        {
            let mut state = NodeState::begun();
            state.reconcile(300);
            state.end_probe(ProbeOutcome::Passed);
            hinder(&mut state);
            assert_eq!(state.reconcile(DAY), "unprobe Quarantined");
            release(&mut state);
            assert_eq!(state.reconcile(DAY), steps);
        }
    }

    #[test]
    fn a_node_is_not_probed_for_what_the_probe_does_not_test() {
        for (cause, failed_check, steps) in [
            ("gpu-fault", false, "probe-8 Probing"),
            ("link", false, "Quarantined"),
            ("straggler", false, "Quarantined"),
            ("unknown", true, "Quarantined"),
        ] {
            let mut state = NodeState::begun();
            let incident = serde_json::json!({"job": "a/b", "number": 1, "time": time(0.), "cause": cause, "failedCheck": failed_check});
            state.quarantine.as_mut().unwrap().spec.incident = Some(crate::pod::object(incident));
            assert_eq!(state.reconcile(DAY), steps, "{cause}");
        }
    }

    #[test]
    fn a_taint_that_we_did_not_set_is_left_even_under_our_key() {
        let taints = vec![Taint { key: QUARANTINED.into(), ..Taint::default() }];
        let mut state = NodeState {
            node: Some(NodeView { taints, ..NodeView::default() }),
            ..NodeState::default()
        };
        assert_eq!(state.reconcile(0), "");
    }
}
