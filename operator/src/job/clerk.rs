//! What follows from a stored status for all but the job's pods: Events, bundles and accusations.

use std::collections::HashSet;
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use kube::{Resource, ResourceExt};
use rankwarden_coordinator::{Ruling, may_be_the_nodes_fault};
use rankwarden_protocol::{BundleId, BundleKind};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::{Crew, Profile, conditions};
use crate::api::{Charge, IncidentStatus, seconds, word};
use crate::context::Context;
use crate::events::Notice;
use crate::evidence::{Folder, Index};
use crate::now;

/// Recovery waits no longer than this for its Events, or for a quarantine.
const EVENTS_WITHIN: Duration = Duration::from_secs(1);
const RULING_WITHIN: Duration = Duration::from_secs(30);
const ASK_AGAIN: Duration = Duration::from_millis(500);
/// What was decided this many seconds before we took over may not have been told, or saved.
const RECENT: f64 = 600.0;

pub struct Clerk<C> {
    context: Arc<Context>,
    /// The ids of the notices of the stored status.
    told: HashSet<u64>,
    crew: PhantomData<fn(C)>,
}

impl<C: Crew> Clerk<C> {
    pub fn new(context: Arc<Context>) -> Self {
        Self { context, told: HashSet::new(), crew: PhantomData }
    }

    /// Finishes the telling and the saving that another operator may have died in.
    pub async fn take_over(&mut self, job: &C::Resource, profile: &Profile) {
        let status = C::status(job).cloned().unwrap_or_default();
        let is_recent = |time| now().unix - seconds(time) < RECENT;
        self.note_faults(job, profile);
        let latest = status.incidents.first();
        if let Some(latest) = latest.filter(|it| is_recent(&it.acted_at) && it.bundle.is_some()) {
            let incident = latest.to_incident();
            self.archive(job, BundleId::of(&incident), Index::new(&incident, &[]));
        }
        if !status.conditions.iter().any(|it| is_recent(&it.last_transition_time)) {
            self.told = conditions::notices(&status).iter().map(Notice::id).collect();
        }
        self.announce(job, profile).await;
    }

    /// Saves the evidence of a new incident or dump.
    pub fn file(&self, job: &C::Resource, bundle: BundleId, index: Index, profile: &Profile) {
        if bundle.kind == BundleKind::Incident {
            self.note_faults(job, profile);
        }
        self.archive(job, bundle, index);
    }

    /// Publishes the stored status's Events before the next decision can hide them.
    pub async fn announce(&mut self, job: &C::Resource, profile: &Profile) {
        let notices = C::status(job).map(conditions::notices).unwrap_or_default();
        let told = std::mem::replace(&mut self.told, notices.iter().map(Notice::id).collect());
        let (client, own, owner) =
            (self.context.client.clone(), job.object_ref(&()), profile.owner.clone());
        let publish = async move {
            for mut notice in notices.into_iter().filter(|it| !told.contains(&it.id())) {
                // An owner can have several groups of pods.
                if owner.is_some() {
                    notice.key += own.uid.as_deref().unwrap_or_default();
                }
                notice.publish(client.clone(), owner.as_ref().unwrap_or(&own).clone()).await;
            }
        };
        let _ = timeout(EVENTS_WITHIN, tokio::spawn(publish)).await;
    }

    /// The warden's rulings on the nodes that the latest incident blames.
    pub async fn accuse(
        &self,
        job: &C::Resource,
        nodes: &[String],
        profile: &Profile,
    ) -> Option<Vec<(String, Ruling)>> {
        let incident = C::status(job)?.incidents.first()?.clone();
        if profile.gpus == 0 {
            // Otherwise a tenant with no share of the GPUs could take any node out.
            let spared = Ruling::Spared("the job holds no GPUs".into());
            return Some(nodes.iter().map(|node| (node.clone(), spared.clone())).collect());
        }
        let charge = Charge {
            job: format!("{}/{}", job.namespace().unwrap_or_default(), job.name_any()),
            number: incident.number() as i32,
            time: incident.acted_at,
            cause: incident.verdict.cause,
            gpu: incident.verdict.gpu,
            evidence: incident.verdict.evidence,
            bundle: incident.bundle,
            spared_because: None,
        };
        let (warden, summary) = (&self.context.warden, &incident.verdict.summary);
        let (deadline, mut rulings) = (Instant::now() + RULING_WITHIN, Vec::new());
        for node in nodes {
            let mut why = "that took too long".to_owned();
            let ask = async {
                loop {
                    match warden.accuse(node, summary, charge.clone()).await {
                        Ok(ruling) => return ruling,
                        Err(error) => why = format!("that failed ({error})"),
                    }
                    sleep(ASK_AGAIN).await;
                }
            };
            let ruling = timeout_at(deadline, ask).await;
            rulings.push((node.clone(), ruling.unwrap_or(Ruling::Spared(why))));
        }
        Some(rulings)
    }

    fn note_faults(&self, job: &C::Resource, profile: &Profile) {
        let incidents = C::status(job).into_iter().flat_map(|status| &status.incidents);
        for IncidentStatus { verdict, acted_at, .. } in
            incidents.filter(|it| profile.is_spread && !it.observed)
        {
            if let Some(node) =
                verdict.node.as_ref().filter(|_| may_be_the_nodes_fault(word(&verdict.cause)))
            {
                let warden = &self.context.warden;
                warden.edit_nodes(|it| it.note_fault(node, &profile.program, seconds(acted_at)));
            }
        }
    }

    /// Saves it beside the job's task.
    fn archive(&self, job: &C::Resource, bundle: BundleId, index: Index) {
        let (context, about) = (self.context.clone(), job.object_ref(&()));
        let folder = Folder::of(job, bundle);
        let (what, number) = (bundle.kind.name(), bundle.number);
        tokio::spawn(async move {
            if let Err(error) = context.sink.put_index(&folder, index).await {
                let note =
                    format!("The evidence of {what} {number} stays only in the pods: {error}");
                Notice::warning("EvidenceNotSaved", format!("{what} {number}"), note)
                    .publish(context.client.clone(), about)
                    .await;
            }
        });
    }
}
