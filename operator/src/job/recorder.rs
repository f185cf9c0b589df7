//! Records a stored decision outside the job: Events, `Incident`s, bundles and requests for a quarantine.

use std::collections::HashMap;
use std::time::Duration;

use kube::ResourceExt;
use kube::core::object::HasStatus;
use rankwarden_coordinator::{QuarantineDecision, Record};
use rankwarden_protocol::{BundleId, truncate};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::driver::Driver;
use super::status::MAX_TEXT;
use super::{JobBackend, JobProfile, conditions};
use crate::api::{IncidentStatus, JobStatus, QuarantineIncident, seconds};
use crate::events::EventSpec;
use crate::evidence::{BundleIndex, Folder};
use crate::history::{self, CulpritDetails};
use crate::{lock, now};

/// Recovery waits no longer than this for its Events or an `Incident`, or for a quarantine.
const EVENTS_WITHIN: Duration = Duration::from_secs(1);
const RULING_WITHIN: Duration = Duration::from_secs(30);
const ASK_AGAIN: Duration = Duration::from_millis(500);
/// What was decided this many seconds before we took over may lack its Events or bundle.
const RECENT: f64 = 600.0;
/// The pauses before an `Incident` is tried again. One is refused while its CRD is missing.
const AFTER_FAILURE: Duration = Duration::from_secs(5);
const AFTER_REFUSAL: Duration = Duration::from_secs(60);

/// How far a job's `Incident`s have been written. Both maps are by number.
#[derive(Default)]
pub struct RecordedIncidents {
    written: HashMap<u32, IncidentStatus>,
    /// Of those that have yet to be written.
    pub details: HashMap<u32, CulpritDetails>,
    /// When to try again, and whether the last try was refused.
    next_try: Option<(Instant, bool)>,
}

impl<B: JobBackend> Driver<B> {
    /// Writes an `Incident` for each of the stored status's, and returns whether the job may be
    /// deleted: all are written, or the API server refuses them.
    pub async fn record_incidents(&mut self) -> bool {
        let oldest = now().unix - self.context.config.settings.incidents.max_age.as_secs_f64();
        let (due, key): (Vec<_>, _) = {
            let (state, written) = (lock(&self.job.state), &mut self.history.written);
            let Some(status) = state.resource.status() else { return true };
            written.retain(|_, written| status.incidents.contains(written));
            let is_due = |it: &&IncidentStatus| {
                !written.contains_key(&it.number()) && seconds(&it.acted_at) > oldest
            };
            (status.incidents.iter().filter(is_due).cloned().collect(), status.evidence_key.clone())
        };
        if let Some((_, was_refused)) = self.history.next_try.filter(|(at, _)| *at > Instant::now())
        {
            return due.is_empty() || was_refused;
        }
        for incident in due {
            let number = incident.number();
            let details = self.history.details.get(&number).cloned().unwrap_or_default();
            let record =
                history::new(&self.reference, &self.profile(), &incident, details, key.clone());
            let saved = timeout(EVENTS_WITHIN, self.context.history.save(&record, &self.context));
            match saved.await {
                Ok(Ok(())) => self.history.next_try = None,
                Ok(Err(error)) if !error.may_pass() && error.code != Some(409) => {
                    tracing::warn!("cannot record the Incident {}: {error}", record.name_any());
                    self.history.next_try = Some((Instant::now() + AFTER_REFUSAL, true));
                    return true;
                }
                _ => {
                    self.history.next_try = Some((Instant::now() + AFTER_FAILURE, false));
                    return false;
                }
            }
            self.history.details.remove(&number);
            self.history.written.insert(number, incident);
        }
        true
    }

    /// Publishes and saves what an earlier leader may have left unfinished.
    pub async fn take_over(&mut self) {
        let status = lock(&self.job.state).stored();
        let profile = self.profile();
        let is_recent = |time| now().unix - seconds(time) < RECENT;
        self.note_faults(&status, &profile);
        let latest = status.incidents.first();
        if let Some(latest) = latest.filter(|it| is_recent(&it.acted_at) && it.bundle.is_some()) {
            let incident = latest.to_incident();
            self.archive(BundleId::of(&incident), BundleIndex::new(&incident, &[]));
        }
        if !status.conditions.iter().any(|it| is_recent(&it.last_transition_time)) {
            self.published = conditions::events(&status).iter().map(EventSpec::id).collect();
        }
        self.announce(&status, &profile).await;
    }

    /// Publishes the stored status's Events before the next decision can hide them.
    pub async fn announce(&mut self, status: &JobStatus, profile: &JobProfile) {
        let events = conditions::events(status);
        let published =
            std::mem::replace(&mut self.published, events.iter().map(EventSpec::id).collect());
        let (client, own, owner) =
            (self.context.client.clone(), self.reference.clone(), profile.owner.clone());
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

    /// Asks for a quarantine of each node that the stored record blames, if there are any, and returns
    /// the record with the decisions.
    pub async fn request_quarantine(&self) -> Option<Record> {
        let (job, record, incident) = {
            let state = lock(&self.job.state);
            let record =
                Some(state.coordinator.record()).filter(|it| !it.blamed_nodes.is_empty())?;
            let job = format!("{}/{}", state.resource.namespace()?, state.resource.name_any());
            (job, record.clone(), state.stored().incidents.into_iter().next()?)
        };
        let check = record.node_check.as_ref().filter(|it| it.has_blamed(&record.blamed_nodes));
        let source = QuarantineIncident {
            job,
            number: incident.number() as i32,
            time: incident.acted_at,
            cause: incident.verdict.cause,
            failed_check: check.is_some(),
            gpu: incident.verdict.gpu,
            evidence: incident.verdict.evidence,
            bundle: incident.bundle,
            spared_because: None,
        };
        let quarantines = &self.context.quarantines;
        let summary =
            &truncate(check.map_or(&incident.verdict.summary, |it| &it.summary), MAX_TEXT);
        let (deadline, has_gpus) = (Instant::now() + RULING_WITHIN, self.profile().gpus > 0);
        let mut decisions = Vec::new();
        for node in &record.blamed_nodes {
            let mut why = "the quarantine request timed out".to_owned();
            let ask = async {
                if !has_gpus {
                    // Otherwise a tenant with no share of the GPUs could take any node out.
                    return QuarantineDecision::Declined("the job holds no GPUs".into());
                }
                loop {
                    match quarantines.request_quarantine(node, summary, source.clone()).await {
                        Ok(decision) => return decision,
                        Err(error) => why = format!("the quarantine request failed ({error})"),
                    }
                    sleep(ASK_AGAIN).await;
                }
            };
            let decision = timeout_at(deadline, ask).await;
            decisions.push((node.clone(), decision.unwrap_or(QuarantineDecision::Declined(why))));
        }
        Some(record.with_quarantine_decisions(&decisions, now()))
    }

    /// Counts the stored incidents against their nodes.
    pub fn note_faults(&self, status: &JobStatus, profile: &JobProfile) {
        for incident @ IncidentStatus { verdict, acted_at, .. } in &status.incidents {
            let counts = history::counts_against_node(incident, profile);
            if let Some(node) = verdict.node.as_ref().filter(|_| counts) {
                let (program, at) = (&profile.program, seconds(acted_at));
                self.context.quarantines.edit_nodes(|it| it.note_fault(node, program, at));
            }
        }
    }

    /// Saves the evidence of an incident or a dump, in the background.
    pub fn archive(&self, bundle: BundleId, index: BundleIndex) {
        let (context, about) = (self.context.clone(), self.reference.clone());
        let folder = Folder::of(&lock(&self.job.state).resource, bundle);
        let what = format!("{} {}", bundle.kind.name(), bundle.number);
        tokio::spawn(async move {
            if let Err(error) = context.sink.put_index(&folder, index).await {
                let note = format!(
                    "The evidence of {what} could not be stored, and remains only in the pods: {error}"
                );
                let event = EventSpec::warning("EvidenceNotSaved", what, note);
                event.publish(context.client.clone(), about).await;
            }
        });
    }
}
