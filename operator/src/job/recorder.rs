//! Records a stored decision outside the job: Events, bundles and requests for a quarantine.

use std::collections::HashSet;
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use kube::{Resource, ResourceExt};
use rankwarden_coordinator::{QuarantineDecision, may_be_the_nodes_fault};
use rankwarden_protocol::{BundleId, BundleKind};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::{JobBackend, JobProfile, conditions};
use crate::api::{IncidentStatus, QuarantineIncident, seconds, word};
use crate::context::Context;
use crate::events::EventSpec;
use crate::evidence::{BundleIndex, Folder};
use crate::now;

/// Recovery waits no longer than this for its Events, or for a quarantine.
const EVENTS_WITHIN: Duration = Duration::from_secs(1);
const RULING_WITHIN: Duration = Duration::from_secs(30);
const ASK_AGAIN: Duration = Duration::from_millis(500);
/// What was decided this many seconds before we took over may lack its Events or bundle.
const RECENT: f64 = 600.0;

pub struct IncidentRecorder<B> {
    context: Arc<Context>,
    /// The ids of the Events of the stored status.
    published: HashSet<u64>,
    backend: PhantomData<fn(B)>,
}

impl<B: JobBackend> IncidentRecorder<B> {
    pub fn new(context: Arc<Context>) -> Self {
        Self { context, published: HashSet::new(), backend: PhantomData }
    }

    /// Publishes and saves what an earlier leader may have left unfinished.
    pub async fn take_over(&mut self, job: &B::Resource, profile: &JobProfile) {
        let status = B::status(job).cloned().unwrap_or_default();
        let is_recent = |time| now().unix - seconds(time) < RECENT;
        self.note_faults(job, profile);
        let latest = status.incidents.first();
        if let Some(latest) = latest.filter(|it| is_recent(&it.acted_at) && it.bundle.is_some()) {
            let incident = latest.to_incident();
            self.archive(job, BundleId::of(&incident), BundleIndex::new(&incident, &[]));
        }
        if !status.conditions.iter().any(|it| is_recent(&it.last_transition_time)) {
            self.published = conditions::events(&status).iter().map(EventSpec::id).collect();
        }
        self.announce(job, profile).await;
    }

    /// Saves the evidence of a new incident or dump.
    pub fn file(
        &self,
        job: &B::Resource,
        bundle: BundleId,
        index: BundleIndex,
        profile: &JobProfile,
    ) {
        if bundle.kind == BundleKind::Incident {
            self.note_faults(job, profile);
        }
        self.archive(job, bundle, index);
    }

    /// Publishes the stored status's Events before the next decision can hide them.
    pub async fn announce(&mut self, job: &B::Resource, profile: &JobProfile) {
        let events = B::status(job).map(conditions::events).unwrap_or_default();
        let published =
            std::mem::replace(&mut self.published, events.iter().map(EventSpec::id).collect());
        let (client, own, owner) =
            (self.context.client.clone(), job.object_ref(&()), profile.owner.clone());
        let publish = async move {
            for mut event in events.into_iter().filter(|it| !published.contains(&it.id())) {
                // An owner can have several groups of pods.
                if owner.is_some() {
                    event.key += own.uid.as_deref().unwrap_or_default();
                }
                event.publish(client.clone(), owner.as_ref().unwrap_or(&own).clone()).await;
            }
        };
        let _ = timeout(EVENTS_WITHIN, tokio::spawn(publish)).await;
    }

    /// Asks for a quarantine of each node that the latest incident blames, and returns the decisions.
    pub async fn request_quarantine(
        &self,
        job: &B::Resource,
        nodes: &[String],
        profile: &JobProfile,
    ) -> Option<Vec<(String, QuarantineDecision)>> {
        let incident = B::status(job)?.incidents.first()?.clone();
        if profile.gpus == 0 {
            // Otherwise a tenant with no share of the GPUs could take any node out.
            let spared = QuarantineDecision::Declined("the job holds no GPUs".into());
            return Some(nodes.iter().map(|node| (node.clone(), spared.clone())).collect());
        }
        let source_incident = QuarantineIncident {
            job: format!("{}/{}", job.namespace().unwrap_or_default(), job.name_any()),
            number: incident.number() as i32,
            time: incident.acted_at,
            cause: incident.verdict.cause,
            gpu: incident.verdict.gpu,
            evidence: incident.verdict.evidence,
            bundle: incident.bundle,
            spared_because: None,
        };
        let (quarantines, summary) = (&self.context.quarantines, &incident.verdict.summary);
        let (deadline, mut decisions) = (Instant::now() + RULING_WITHIN, Vec::new());
        for node in nodes {
            let mut why = "that took too long".to_owned();
            let ask = async {
                loop {
                    match quarantines
                        .request_quarantine(node, summary, source_incident.clone())
                        .await
                    {
                        Ok(quarantine_decision) => return quarantine_decision,
                        Err(error) => why = format!("that failed ({error})"),
                    }
                    sleep(ASK_AGAIN).await;
                }
            };
            let quarantine_decision = timeout_at(deadline, ask).await;
            decisions.push((
                node.clone(),
                quarantine_decision.unwrap_or(QuarantineDecision::Declined(why)),
            ));
        }
        Some(decisions)
    }

    fn note_faults(&self, job: &B::Resource, profile: &JobProfile) {
        let incidents = B::status(job).into_iter().flat_map(|status| &status.incidents);
        for IncidentStatus { verdict, acted_at, .. } in
            incidents.filter(|it| profile.is_spread && !it.observed)
        {
            if let Some(node) =
                verdict.node.as_ref().filter(|_| may_be_the_nodes_fault(word(&verdict.cause)))
            {
                let quarantines = &self.context.quarantines;
                quarantines
                    .edit_nodes(|it| it.note_fault(node, &profile.program, seconds(acted_at)));
            }
        }
    }

    /// Saves it in the background.
    fn archive(&self, job: &B::Resource, bundle: BundleId, index: BundleIndex) {
        let (context, about) = (self.context.clone(), job.object_ref(&()));
        let folder = Folder::of(job, bundle);
        let (what, number) = (bundle.kind.name(), bundle.number);
        tokio::spawn(async move {
            if let Err(error) = context.sink.put_index(&folder, index).await {
                let note = format!(
                    "The evidence of {what} {number} could not be stored, and remains only in the pods: {error}"
                );
                EventSpec::warning("EvidenceNotSaved", format!("{what} {number}"), note)
                    .publish(context.client.clone(), about)
                    .await;
            }
        });
    }
}
