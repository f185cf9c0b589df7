//! A job's task: decide, store the decision in status, and only then carry it out.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use kube::api::{Api, PostParams};
use kube::{Resource, ResourceExt};
use rankwarden_coordinator::{Phase, Reason, Record, Ruling, may_be_the_nodes_fault};
use rankwarden_protocol::RankEvidence;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::pace::Pace;
use super::plan::Changes;
use super::{Job, State, account, pods, program, status};
use crate::api::{Charge, IncidentStatus, NcclJob, NcclJobStatus, seconds, word};
use crate::events::Notice;
use crate::evidence::Folder;
use crate::registry::Context;
use crate::{CallError, call, lock, now, only, watch};

/// A job is looked at no more often than the first, and no less often than the second; a finished
/// one, than the third.
const FASTEST: Duration = Duration::from_millis(50);
const SLOWEST: Duration = Duration::from_millis(500);
const AT_REST: Duration = Duration::from_secs(2);
/// Changes of status that store no decision are written at most this often. The details of a
/// suspicion that stands change all the time, and are refreshed more rarely still.
const RETELL: Duration = Duration::from_secs(1);
const RETELL_SUSPICION: Duration = Duration::from_secs(30);
/// A new leader waits this much longer, as what it knows before every agent has found it is no news.
const HEAR_ALL: Duration = Duration::from_secs(4);
/// After a failure.
const RETRY: Duration = Duration::from_secs(2);
/// Recovery waits no longer than this for its Events, or for a quarantine.
const EVENTS_WITHIN: Duration = Duration::from_secs(1);
const RULING_WITHIN: Duration = Duration::from_secs(30);
/// What was decided this many seconds before we took over may not have been told, or saved.
const RECENT: f64 = 600.0;

struct Driver {
    job: Arc<Job>,
    context: Arc<Context>,
    name: String,
    jobs: Api<NcclJob>,
    pods: Api<Pod>,
    written_at: Instant,
    pace: Pace,
    /// Why the last pod could not be made.
    trouble: Option<CallError>,
    /// The ids of the notices of the stored status.
    told: HashSet<u64>,
}

/// A status to write, and the record that it stores.
struct Proposal {
    resource: NcclJob,
    record: Record,
    /// Of a new incident, from before any rank was stopped.
    evidence: Option<Vec<RankEvidence>>,
}

impl Job {
    /// Runs until it is aborted.
    pub async fn drive(self: Arc<Self>, context: Arc<Context>) {
        let resource = lock(&self.state).resource.clone();
        let (client, namespace) =
            (context.client.clone(), resource.namespace().unwrap_or_default());
        let mut driver = Driver {
            job: self.clone(),
            context,
            name: resource.name_any(),
            jobs: Api::namespaced(client.clone(), &namespace),
            pods: Api::namespaced(client, &namespace),
            written_at: Instant::now()
                + if resource.status.is_some() { HEAR_ALL } else { Duration::ZERO },
            pace: Pace::default(),
            trouble: None,
            told: HashSet::new(),
        };
        driver.take_over(&resource).await;
        loop {
            if let Err(error) = driver.step().await {
                tracing::warn!(
                    job = driver.name,
                    namespace,
                    "a step failed, and will be tried again: {error}"
                );
                sleep(RETRY).await;
            }
            sleep(FASTEST).await;
            let is_over = lock(&self.state).coordinator.record().phase.is_final();
            let _ = timeout(if is_over { AT_REST } else { SLOWEST }, self.news.notified()).await;
        }
    }
}

impl Driver {
    /// Finishes the telling and the saving that another operator may have died in.
    async fn take_over(&mut self, resource: &NcclJob) {
        let status = resource.status.clone().unwrap_or_default();
        let is_recent = |time| now().unix - seconds(time) < RECENT;
        self.note_faults(resource);
        if status.incidents.first().is_some_and(|it| is_recent(&it.acted_at) && it.bundle.is_some())
        {
            self.archive(resource, &status::to_record(&status), None);
        }
        if !status.conditions.iter().any(|it| is_recent(&it.last_transition_time)) {
            self.told = account::notices(&status).iter().map(Notice::id).collect();
        }
        self.announce(resource).await;
    }

    async fn step(&mut self) -> Result<(), CallError> {
        let is_behind = |state: &State| state.seen > watch::version(&state.resource);
        if is_behind(&lock(&self.job.state)) {
            self.refresh().await?;
        }
        let ruled = self.accuse().await;
        if let Some(proposal) = self.propose(ruled) {
            self.store(proposal).await?;
        }
        self.change_pods().await?;
        self.expire().await
    }

    /// The record with the rulings on the nodes that the stored one accuses, if it accuses any.
    async fn accuse(&self) -> Option<Record> {
        let (record, incident, job, uses_gpus) = {
            let state = lock(&self.job.state);
            let record = Some(state.coordinator.record()).filter(|it| !it.accused.is_empty())?;
            let job = format!("{}/{}", state.resource.namespace().unwrap_or_default(), self.name);
            let uses_gpus = state
                .resource
                .spec
                .uses_gpus(&self.context.config.settings.quarantine.gpu_resource);
            (record.clone(), state.stored().incidents.into_iter().next()?, job, uses_gpus)
        };
        if !uses_gpus {
            // Otherwise a tenant with no share of the GPUs could take any node out.
            let spared =
                |node: &String| (node.clone(), Ruling::Spared("the job holds no GPUs".into()));
            return Some(
                record.ruled(&record.accused.iter().map(spared).collect::<Vec<_>>(), now()),
            );
        }
        let charge = Charge {
            job,
            number: incident.number() as i32,
            time: incident.acted_at,
            cause: incident.verdict.cause,
            gpu: incident.verdict.gpu,
            evidence: incident.verdict.evidence,
            bundle: incident.bundle,
            spared_because: None,
        };
        let (deadline, mut rulings) = (Instant::now() + RULING_WITHIN, Vec::new());
        for node in &record.accused {
            let mut why = "that took too long".to_owned();
            let ask = async {
                loop {
                    match self
                        .context
                        .warden
                        .accuse(node, &incident.verdict.summary, charge.clone())
                        .await
                    {
                        Ok(ruling) => return ruling,
                        Err(error) => why = format!("that failed ({error})"),
                    }
                    sleep(SLOWEST).await;
                }
            };
            let ruling = timeout_at(deadline, ask).await;
            rulings.push((node.clone(), ruling.unwrap_or(Ruling::Spared(why))));
        }
        Some(record.ruled(&rulings, now()))
    }

    fn propose(&self, ruled: Option<Record>) -> Option<Proposal> {
        let mut state = lock(&self.job.state);
        if state.coordinator.record().phase.is_final() {
            return self.propose_final(&state.resource, state.coordinator.record());
        }
        let (nodes, settings) = (self.context.warden.nodes(), &self.context.config.settings);
        let too_many = (state.resource.spec.slots() > settings.max_replicas)
            .then(|| format!("this cluster allows a job {} replicas", settings.max_replicas));
        let is_new = state.coordinator.record().started_at.is_none();
        // What has been made before, or is only a spare, is refused by a policy and not for its shape.
        let is_invalid = self.trouble.as_ref().is_some_and(|it| it.code == Some(422))
            && state.roster.all().next().is_none();
        let decided = match is_new && (is_invalid || too_many.is_some()) {
            true => Some(state.coordinator.record().enter(Phase::Failed, Reason::InvalidPod)),
            false => ruled.or_else(|| state.decide(&nodes, settings.quarantine.jobs_to_blame)),
        };
        let stored = state.coordinator.record();
        let record = decided.unwrap_or_else(|| stored.clone());
        let trouble =
            too_many.as_deref().filter(|_| is_new).or(self.trouble.as_ref().map(|it| &*it.message));
        let (old, new) =
            (state.stored(), state.status(&record, &nodes, &self.context.sink, trouble));
        let gist = |it: &NcclJobStatus| {
            it.suspicion.clone().map(|s| (s.cause, s.culprit_ranks, it.observed_generation))
        };
        let gap = if gist(&new).is_some() && gist(&new) == gist(&old) {
            RETELL_SUSPICION
        } else {
            RETELL
        };
        let is_due = new != old && self.written_at.elapsed() >= gap;
        if record == *stored && !is_due {
            return None;
        }
        let mark = |record: &Record| record.incident.as_ref().map(|it| it.mark());
        let evidence = (mark(&record) != mark(stored))
            .then(|| state.coordinator.evidence(record.attempt, now()).cloned().collect());
        Some(Proposal {
            resource: NcclJob { status: Some(new), ..state.resource.clone() },
            record,
            evidence,
        })
    }

    /// A finished job's status stands, but for what an edit or a lifetime needs.
    fn propose_final(&self, resource: &NcclJob, record: &Record) -> Option<Proposal> {
        let old = resource.status.as_ref()?;
        let is_current = old.observed_generation == resource.metadata.generation
            && old.completion_time.is_some();
        (!is_current).then(|| {
            let completion_time =
                old.completion_time.clone().or(Some(crate::api::time(now().unix)));
            let status = NcclJobStatus {
                observed_generation: resource.metadata.generation,
                completion_time,
                ..old.clone()
            };
            Proposal {
                resource: NcclJob { status: Some(status), ..resource.clone() },
                record: record.clone(),
                evidence: None,
            }
        })
    }

    async fn store(
        &mut self,
        Proposal { resource, record, evidence }: Proposal,
    ) -> Result<(), CallError> {
        match call(self.jobs.replace_status(&self.name, &PostParams::default(), &resource)).await {
            Ok(written) => {
                self.written_at = self.written_at.max(Instant::now());
                if evidence.is_some() {
                    self.note_faults(&written);
                    self.archive(&written, &record, evidence);
                }
                self.adopt(written.clone(), record);
                self.announce(&written).await;
                Ok(())
            }
            Err(error) if error.code == Some(409) => self.refresh().await.map(drop),
            Err(error) => Err(error),
        }
    }

    /// Reads the job, and returns whether we had its status already. If not, another operator has
    /// written one, or a write of ours went through unanswered, and that decision stands.
    async fn refresh(&mut self) -> Result<bool, CallError> {
        let current = call(self.jobs.get(&self.name)).await?;
        let (ours, record) = {
            let state = lock(&self.job.state);
            (state.resource.clone(), state.coordinator.record().clone())
        };
        if current.uid() != ours.uid() || current.metadata.deletion_timestamp.is_some() {
            return Ok(false);
        }
        let is_same = current.status == ours.status;
        let read = || current.status.as_ref().map(status::to_record).unwrap_or_default();
        self.adopt(current.clone(), if is_same { record } else { read() });
        if !is_same {
            self.take_over(&current).await;
        }
        Ok(is_same)
    }

    fn adopt(&self, resource: NcclJob, record: Record) {
        let mut state = lock(&self.job.state);
        state.coordinator.commit(record, now());
        state.coordinator.configure(resource.spec.config());
        state.resource = resource;
        self.job.news.notify_one();
    }

    /// Publishes the stored status's Events before the next decision can hide them.
    async fn announce(&mut self, resource: &NcclJob) {
        let notices = resource.status.as_ref().map(account::notices).unwrap_or_default();
        let told = std::mem::replace(&mut self.told, notices.iter().map(Notice::id).collect());
        let (client, about) = (self.context.client.clone(), resource.object_ref(&()));
        let publish = async move {
            for notice in notices.into_iter().filter(|it| !told.contains(&it.id())) {
                notice.publish(client.clone(), about.clone()).await;
            }
        };
        let _ = timeout(EVENTS_WITHIN, tokio::spawn(publish)).await;
    }

    fn note_faults(&self, resource: &NcclJob) {
        let is_spread = lock(&self.job.state).roster.is_spread();
        let incidents = resource.status.iter().flat_map(|status| &status.incidents);
        for IncidentStatus { verdict, acted_at, .. } in
            incidents.filter(|it| is_spread && !it.observed)
        {
            if let Some(node) =
                verdict.node.as_ref().filter(|_| may_be_the_nodes_fault(word(&verdict.cause)))
            {
                self.context
                    .warden
                    .edit_nodes(|it| it.note_fault(node, &program(resource), seconds(acted_at)));
            }
        }
    }

    /// Saves the latest incident beside the job's task. Without evidence, it replaces nothing.
    fn archive(&self, resource: &NcclJob, record: &Record, evidence: Option<Vec<RankEvidence>>) {
        let Some(incident) = record.incident.clone() else { return };
        let (context, about) = (self.context.clone(), resource.object_ref(&()));
        let (number, folder) = (incident.number, Folder::of(resource, incident.number));
        tokio::spawn(async move {
            if let Err(error) = context.sink.put_incident(&folder, incident, evidence).await {
                let note =
                    format!("The evidence of incident {number} stays only in the pods: {error}");
                Notice::warning("EvidenceNotSaved", number, note)
                    .publish(context.client.clone(), about)
                    .await;
            }
        });
    }

    /// The changes that are due, and the attempt that they are for.
    fn plan(&mut self) -> (Changes, u32) {
        let state = lock(&self.job.state);
        let record = state.coordinator.record();
        let mut changes = state.scene(record, &self.context.warden.nodes()).changes();
        self.trouble.take_if(|_| changes.create.is_empty());
        if !self.pace.allows(record, now().monotonic) {
            changes.create.clear();
        }
        (changes, record.attempt)
    }

    async fn change_pods(&mut self) -> Result<(), CallError> {
        // Leaders can overlap. One whose record is out of date must not touch a pod.
        if self.plan().0.is_empty() || !self.refresh().await? {
            return Ok(());
        }
        let (changes, attempt) = self.plan();
        let (job, wanted) = (lock(&self.job.state).resource.clone(), changes.create.len());
        let outcome =
            pods::apply(changes, attempt, &job, &self.pods, &self.context.sidecars()).await;
        if wanted > 0 {
            self.pace.note(
                outcome.trouble.is_none().then_some(wanted),
                job.spec.size(),
                now().monotonic,
            );
            self.trouble = outcome.trouble;
        }
        // The next plan must be made on what this one did.
        let _ = timeout(5 * RETRY, self.context.pods_seen.reached(outcome.version)).await;
        outcome.failure.map_or(Ok(()), Err)
    }

    async fn expire(&self) -> Result<(), CallError> {
        let due = |resource: &NcclJob| {
            let finished = seconds(resource.status.as_ref()?.completion_time.as_ref()?);
            (now().unix - finished >= resource.spec.ttl_seconds_after_finished? as f64)
                .then(|| resource.uid())
        };
        let Some(uid) = due(&lock(&self.job.state).resource) else { return Ok(()) };
        call(self.jobs.delete(&self.name, &only(uid))).await.map(drop)
    }
}
