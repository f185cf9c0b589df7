//! A job as its `Incident`s tell of it, for when it is deleted or its status no longer has an incident.

use kube::ResourceExt;
use kube::api::{Api, DynamicObject, ListParams};
use rankwarden_operator::CallError;
use rankwarden_operator::api::{INCIDENT_JOB_LABEL, Incident, JobStatus, job_label};
use serde_json::json;

use super::cluster::Cluster;
use super::jobs::{Job, JobKind};
use super::target::Target;

/// The phase of a job that is known only from its records.
pub const DELETED: &str = "Deleted";

/// The records of all jobs that `target` could have meant.
pub async fn of_target(
    cluster: &Cluster,
    scope: Option<&str>,
    target: &Target,
) -> Result<Vec<Incident>, CallError> {
    // A WatchedJob's name begins with its owner's, which is in the label.
    let stems = target.name.match_indices('-').map(|(at, _)| &target.name[..at]);
    let labels: Vec<_> = stems.chain([target.name.as_str()]).map(job_label).collect();
    let mut records = list(cluster, scope, &labels).await?;
    records.retain(|record| target.means(&job_of(record)));
    Ok(records)
}

/// Of the jobs that have these records, the one with the latest incident.
pub fn latest_job(records: Vec<Incident>) -> Option<Job> {
    let latest = records.iter().max_by_key(|it| it.spec.incident.acted_at.0)?;
    Some(with_records(job_of(latest), records))
}

/// The job, with its records if the caller may read them.
pub async fn complete(cluster: &Cluster, job: Job) -> Job {
    let name = job.watches.owner.as_ref().map_or(job.name(), |owner| &owner.name);
    let records = list(cluster, Some(job.namespace()), &[job_label(name)]).await;
    with_records(job, records.unwrap_or_default())
}

async fn list(
    cluster: &Cluster,
    scope: Option<&str>,
    labels: &[&str],
) -> Result<Vec<Incident>, CallError> {
    let client = cluster.client.clone();
    let api = scope.map_or(Api::all(client.clone()), |it| Api::namespaced(client, it));
    let selector = format!("{INCIDENT_JOB_LABEL} in ({})", labels.join(","));
    Ok(cluster.call(api.list(&ListParams::default().labels(&selector))).await?.items)
}

fn job_of(record: &Incident) -> Job {
    let of = &record.spec.job;
    let kind = JobKind::ALL.into_iter().find(|kind| kind.resource().kind == of.kind);
    let kind = kind.unwrap_or(JobKind::Nccl);
    let status = JobStatus { phase: DELETED.into(), ..JobStatus::default() };
    let mut object = DynamicObject::new(&of.name, &kind.resource())
        .within(&record.namespace().unwrap_or_default())
        .data(json!({"spec": {"owner": of.owner}, "status": status}));
    object.metadata.uid = Some(of.uid.clone());
    Job::new(kind, object)
}

fn with_records(mut job: Job, mut records: Vec<Incident>) -> Job {
    records.retain(|it| job.object.metadata.uid.as_ref() == Some(&it.spec.job.uid));
    let incidents = &mut job.status.incidents;
    for record in &records {
        if incidents.iter().all(|it| it.number != record.spec.incident.number) {
            incidents.push(record.spec.incident.clone());
        }
    }
    incidents.sort_by_key(|it| -it.number);
    Job { records, ..job }
}
