//! The quarantine controller: takes requests from jobs, and carries out every `NodeQuarantine`.
//!
//! Its watches only show where there may be work. Each step is decided on objects that were just
//! read, and one node is dealt with at a time, so the cap cannot be raced.

mod admission;
mod dra;
mod probe;
mod step;

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use k8s_openapi::api::core::v1::{Node, ObjectReference, Pod, Taint};
use kube::api::{Api, DeleteParams, ListParams, Patch, PatchParams, PostParams};
use kube::runtime::watcher;
use kube::{Resource, ResourceExt};
use rankwarden_coordinator::QuarantineDecision;
use serde_json::json;
use tokio::time::{sleep, timeout};

use self::admission::Limits;
use self::probe::{ProbeOutcome, ProbeView};
use self::step::{NodeState, QuarantineStep};
use crate::api::{NodeQuarantine, NodeQuarantineSpec, QuarantineIncident, seconds};
use crate::events::EventSpec;
use crate::nodes::{NodeView, Nodes, QUARANTINE_ANNOTATION, QUARANTINED, QuarantineRecord};
use crate::watch::{WatchProgress, follow, version};
use crate::{CallError, Config, call, lock, now, only};

const LOOK_EVERY: Duration = Duration::from_millis(500);
const RETRY: Duration = Duration::from_secs(2);
/// No case needs more steps at one time.
const MAX_STEPS: usize = 6;

pub struct QuarantineController {
    config: Arc<Config>,
    client: kube::Client,
    nodes: Mutex<Arc<Nodes>>,
    pub nodes_seen: WatchProgress,
    quarantines: Mutex<HashMap<String, NodeQuarantine>>,
    probes: Mutex<HashMap<String, ProbeView>>,
    turn: tokio::sync::Mutex<()>,
}

impl QuarantineController {
    pub fn new(client: kube::Client, config: Arc<Config>) -> Self {
        let (nodes, nodes_seen, quarantines, probes, turn) = Default::default();
        Self { config, client, nodes, nodes_seen, quarantines, probes, turn }
    }

    pub fn nodes(&self) -> Arc<Nodes> {
        lock(&self.nodes).clone()
    }

    pub fn edit_nodes(&self, edit: impl FnOnce(&mut Nodes)) {
        edit(Arc::make_mut(&mut lock(&self.nodes)));
    }

    /// Every quarantine that the watch has shown, and how much of the limits they take.
    pub fn usage(&self) -> (Vec<NodeQuarantine>, Limits) {
        let all: Vec<_> = lock(&self.quarantines).values().cloned().collect();
        let settings = &self.config.settings.quarantine;
        let limits = admission::limits(&all, &self.nodes(), settings, now().unix);
        (all, limits)
    }

    /// Never returns.
    pub async fn run(&self) {
        let (all, unwatched) = (watcher::Config::default, WatchProgress::default());
        let nodes =
            follow(self.node_api(), all(), &self.nodes_seen, Node::name_any, |name, node| {
                let node = node.map(|node| Arc::new(self.view(&node)));
                self.edit_nodes(|nodes| set(&mut nodes.by_name, name, node));
            });
        let quarantines =
            follow(self.api(), all(), &unwatched, NodeQuarantine::name_any, |name, it| {
                set(&mut lock(&self.quarantines), name, it);
            });
        let ours = all().labels(probe::LABEL);
        let probes = follow(self.pod_api(), ours, &unwatched, Pod::name_any, |name, pod| {
            set(&mut lock(&self.probes), name, pod.as_ref().and_then(ProbeView::of));
        });
        tokio::join!(nodes, quarantines, probes, self.reconcile_all());
    }

    /// Quarantines the node if that is allowed, and otherwise reports it. Returns once it is tainted.
    /// Asking again for the same incident changes nothing.
    pub async fn request_quarantine(
        &self,
        name: &str,
        reason: &str,
        mut incident: QuarantineIncident,
    ) -> Result<QuarantineDecision, CallError> {
        let _turn = self.turn.lock().await;
        let Some(node) = self.read_node(name).await? else {
            return Ok(QuarantineDecision::Declined("the node is gone".into()));
        };
        let all = call(self.api().list(&ListParams::default())).await?.items;
        let old = all.iter().find(|it| it.name_any() == name);
        let released = node.record.as_ref().and_then(|record| record.released);
        let has_served = released.is_some_and(|at| at as f64 > seconds(&incident.time));
        let mut objection = None;
        if !has_served && old.is_none_or(|old| old.spec.report_only) {
            let settings = &self.config.settings.quarantine;
            objection = admission::objection(&node, &all, &self.nodes(), settings, now().unix);
            incident.spared_because.clone_from(&objection);
            let spec = NodeQuarantineSpec {
                reason: reason.into(),
                release: settings.release,
                report_only: objection.is_some(),
                incident: Some(incident),
            };
            let (api, params) = (self.api(), PostParams::default());
            match old.cloned() {
                Some(old) => {
                    call(api.replace(name, &params, &NodeQuarantine { spec, ..old })).await?
                }
                None => call(api.create(&params, &NodeQuarantine::new(name, spec))).await?,
            };
        }
        let state = self.read(name).await?;
        if let Some(step @ QuarantineStep::WriteRecord(_)) = self.next(&state) {
            self.take(step, &state).await?;
        }
        Ok(objection.map_or(QuarantineDecision::Quarantined, QuarantineDecision::Declined))
    }

    async fn reconcile_all(&self) {
        self.nodes_seen.synced().await;
        loop {
            let mut pause = LOOK_EVERY;
            for node in self.with_work() {
                let _turn = self.turn.lock().await;
                if let Err(error) = self.reconcile(&node).await {
                    tracing::warn!(
                        node,
                        "a step of its quarantine failed, and will be tried again: {error}"
                    );
                    pause = RETRY;
                }
            }
            sleep(pause).await;
        }
    }

    /// The nodes for which, going by the watches, a step is due.
    fn with_work(&self) -> BTreeSet<String> {
        let (nodes, quarantines, probes) =
            (self.nodes(), lock(&self.quarantines), lock(&self.probes));
        let marked =
            nodes.by_name.values().filter(|node| node.record.is_some()).map(|node| &node.name);
        let has_work = |name: &&String| {
            let quarantine = quarantines.get(*name).cloned();
            let probe = quarantine.as_ref().and_then(|it| probes.get(&probe::name(it))).cloned();
            self.next(&NodeState { node: nodes.get(Some(name)).cloned(), quarantine, probe })
                .is_some()
        };
        marked.chain(quarantines.keys()).filter(has_work).cloned().collect()
    }

    async fn reconcile(&self, name: &str) -> Result<(), CallError> {
        for _ in 0..MAX_STEPS {
            let state = self.read(name).await?;
            let Some(step) = self.next(&state) else { break };
            self.take(step, &state).await?;
        }
        Ok(())
    }

    fn next(&self, state: &NodeState) -> Option<QuarantineStep> {
        state.next(&self.config.settings.quarantine, now().unix as i64)
    }

    async fn read(&self, name: &str) -> Result<NodeState, CallError> {
        let quarantine = call(self.api().get_opt(name)).await?;
        let node = self.read_node(name).await?;
        let probe = match &quarantine {
            Some(it) => call(self.pod_api().get_opt(&probe::name(it))).await?,
            None => None,
        };
        Ok(NodeState { node, quarantine, probe: probe.as_ref().and_then(ProbeView::of) })
    }

    async fn read_node(&self, name: &str) -> Result<Option<NodeView>, CallError> {
        Ok(call(self.node_api().get_opt(name)).await?.map(|node| self.view(&node)))
    }

    async fn take(&self, step: QuarantineStep, state: &NodeState) -> Result<(), CallError> {
        let (params, dra) = (PostParams::default(), &self.config.settings.quarantine.dra);
        match (step, &state.node, &state.quarantine) {
            (QuarantineStep::WriteRecord(mut record), Some(node), _) => {
                if record.gpus == 0 && record.released.is_none() {
                    record.gpus = dra::count_gpus(self.client.clone(), &node.name, dra).await?;
                    record.by_claim = record.gpus > 0;
                }
                let node = self.write_record(node, Some(&record)).await?;
                self.announce(&node, state).await;
            }
            (QuarantineStep::RemoveRecord, Some(node), _) => {
                drop(self.write_record(node, None).await?)
            }
            (QuarantineStep::Delete, node, Some(quarantine)) => {
                // An operator that died just after its last step has not published its Event.
                if let Some(node) = node {
                    self.announce(node, state).await;
                }
                call(self.api().delete(&quarantine.name_any(), &only(quarantine.uid()))).await?;
            }
            (QuarantineStep::UpdateStatus(status), node, Some(quarantine)) => {
                if let Some(node) = node.as_ref().filter(|_| quarantine.status.is_none()) {
                    self.announce(node, state).await;
                }
                if ["Reported", "ProbeFailed"].contains(&status.phase.as_str()) {
                    let event = EventSpec::warning(&status.phase, &status.message, &status.message);
                    event.publish(self.client.clone(), quarantine.object_ref(&())).await;
                }
                let next = NodeQuarantine { status: Some(status), ..quarantine.clone() };
                call(self.api().replace_status(&next.name_any(), &params, &next)).await?;
            }
            (QuarantineStep::Probe(gpus), Some(node), Some(quarantine)) => {
                let pod = probe::build(quarantine, node, gpus, &self.config);
                let start = async {
                    if probe::is_by_claim(node) {
                        dra::claim_gpus(
                            self.client.clone(),
                            &self.config.namespace,
                            quarantine,
                            dra,
                        )
                        .await?;
                    }
                    call(self.pod_api().create(&params, &pod)).await
                };
                if let Err(error) = start.await {
                    let message = format!("The probe cannot be started: {error}");
                    let step = state.update_status("Quarantined", &message);
                    if let Some(step) = step.filter(|_| error.code != Some(409)) {
                        Box::pin(self.take(step, state)).await?;
                    }
                    return Err(error);
                }
            }
            (QuarantineStep::DeleteProbe, _, Some(quarantine)) => {
                call(self.pod_api().delete(&probe::name(quarantine), &DeleteParams::default()))
                    .await?;
            }
            _ => {}
        }
        Ok(())
    }

    /// The list of taints can only be written whole. The version keeps anyone else's from being lost.
    async fn write_record(
        &self,
        node: &NodeView,
        record: Option<&QuarantineRecord>,
    ) -> Result<NodeView, CallError> {
        let annotation = record.map(|record| json!(record).to_string());
        let annotations = json!({QUARANTINE_ANNOTATION: annotation});
        let mut patch =
            json!({"metadata": {"resourceVersion": node.version, "annotations": annotations}});
        if let Some(record) = record {
            let is_out = record.released.is_none();
            let ours =
                Taint { key: QUARANTINED.into(), effect: "NoSchedule".into(), ..Taint::default() };
            let theirs = node.taints.iter().filter(|taint| taint.key != QUARANTINED);
            patch["spec"] =
                json!({"taints": theirs.chain(is_out.then_some(&ours)).collect::<Vec<_>>()});
            patch["metadata"]["labels"] = json!({QUARANTINED: is_out.then_some("true")});
        }
        let (params, patch) = (PatchParams::default(), Patch::Merge(patch));
        let written = call(self.node_api().patch(&node.name, &params, &patch)).await?;
        // Jobs choose their spares by what the watch has shown.
        let _ = timeout(RETRY, self.nodes_seen.reached(version(&written))).await;
        Ok(self.view(&written))
    }

    /// Publishes an Event on the node about its latest quarantine or release.
    async fn announce(&self, node: &NodeView, state: &NodeState) {
        let Some(record) = &node.record else { return };
        let key = format!("{:?}", (record.since, record.offence));
        let note = match state.probe.as_ref().map(|it| &it.outcome) {
            Some(ProbeOutcome::Passed) => "The node has passed its probe.",
            _ => "The node was released by hand.",
        };
        let event = match (&state.quarantine, record.released) {
            (Some(it), None) => EventSpec::warning("NodeQuarantined", key, &it.spec.reason),
            // Events are kept for an hour. An older release must not be published again.
            (_, Some(at)) if now().unix as i64 - at < 600 => {
                EventSpec::normal("NodeReleased", key, note)
            }
            _ => return,
        };
        // `kubectl describe node` looks for Events that have the node's name as their UID.
        let name = Some(node.name.clone());
        let about = ObjectReference { uid: name.clone(), name, ..Node::default().object_ref(&()) };
        event.publish(self.client.clone(), about).await;
    }

    fn view(&self, node: &Node) -> NodeView {
        NodeView::of(node, &self.config.settings.quarantine)
    }

    fn api(&self) -> Api<NodeQuarantine> {
        Api::all(self.client.clone())
    }

    fn node_api(&self) -> Api<Node> {
        Api::all(self.client.clone())
    }

    fn pod_api(&self) -> Api<Pod> {
        Api::namespaced(self.client.clone(), &self.config.namespace)
    }
}

fn set<T>(map: &mut HashMap<String, T>, name: &str, value: Option<T>) {
    match value {
        Some(value) => map.insert(name.into(), value),
        None => map.remove(name),
    };
}
