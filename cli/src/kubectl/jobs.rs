//! Both kinds of job as one, and finding them with whichever rights the caller has.

use anyhow::{Context, bail};
use kube::api::{Api, ApiResource, DynamicObject, ListParams};
use rankwarden_coordinator::Phase;
use rankwarden_operator::api::{Incident, JobStatus, NcclJob, WatchedJob, WatchedJobSpec, word};
use rankwarden_operator::wire::is_name;
use rankwarden_operator::{CallError, short_names};
use serde::Deserialize;

use super::cluster::{Cluster, NOT_INSTALLED};
use super::target::Target;

const MAX_CHOICES: usize = 12;
const PAGE: u32 = 500;
/// Stands for the owner of pods that only the label `rankwarden.dev/group` joins.
const GROUP: &str = "group";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum JobKind {
    Nccl,
    Watched,
}

#[derive(Clone, Debug)]
pub struct Job {
    pub kind: JobKind,
    /// With the fields that a newer operator may have added.
    pub object: DynamicObject,
    pub status: JobStatus,
    /// Empty for an `NcclJob`.
    pub watches: WatchedJobSpec,
    /// Its `Incident`s, if they have been read.
    pub records: Vec<Incident>,
}

/// The jobs that the caller may see.
#[derive(Default)]
pub struct Found {
    pub jobs: Vec<Job>,
    /// The kinds that were read.
    pub kinds: Vec<JobKind>,
    /// Why there may be more.
    pub refusals: Vec<CallError>,
}

/// The API server has answered, and has no such job among those that the caller may see.
#[derive(Debug)]
pub struct NoSuchJob(String);

impl std::fmt::Display for NoSuchJob {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl JobKind {
    pub const ALL: [Self; 2] = [Self::Nccl, Self::Watched];

    pub fn word(self) -> &'static str {
        match self {
            Self::Nccl => "nccljob",
            Self::Watched => "watchedjob",
        }
    }

    pub fn resource(self) -> ApiResource {
        match self {
            Self::Nccl => ApiResource::erase::<NcclJob>(&()),
            Self::Watched => ApiResource::erase::<WatchedJob>(&()),
        }
    }

    pub fn api(self, cluster: &Cluster, scope: Option<&str>) -> Api<DynamicObject> {
        let (client, resource) = (cluster.client.clone(), self.resource());
        match scope {
            Some(namespace) => Api::namespaced_with(client, namespace, &resource),
            None => Api::all_with(client, &resource),
        }
    }
}

impl Job {
    pub fn new(kind: JobKind, mut object: DynamicObject) -> Self {
        object.metadata.managed_fields = None;
        let status = JobStatus::deserialize(&object.data["status"]).unwrap_or_default();
        let watches = WatchedJobSpec::deserialize(&object.data["spec"]).unwrap_or_default();
        Self { kind, object, status, watches, records: Vec::new() }
    }

    pub fn name(&self) -> &str {
        self.object.metadata.name.as_deref().unwrap_or_default()
    }

    pub fn namespace(&self) -> &str {
        self.object.metadata.namespace.as_deref().unwrap_or_default()
    }

    /// Such as `nccljob/demo`.
    pub fn title(&self) -> String {
        format!("{}/{}", self.kind.word(), self.name())
    }

    /// As kubectl names what it has changed.
    pub fn full_name(&self) -> String {
        format!("{}.{}/{}", self.kind.word(), self.kind.resource().group, self.name())
    }

    /// Such as `job/train`.
    pub fn owner(&self) -> Option<String> {
        owner(self).map(|(kind, name)| format!("{kind}/{name}"))
    }

    /// The resource of the incident with this number.
    pub fn record(&self, number: u32) -> Option<&Incident> {
        self.records.iter().find(|it| it.spec.incident.number() == number)
    }

    pub fn phase(&self) -> Phase {
        word(&self.status.phase)
    }

    /// Whether the condition holds, and its message.
    pub fn condition(&self, name: &str) -> Option<(bool, &str)> {
        let condition = self.status.conditions.iter().find(|it| it.type_ == name)?;
        Some((condition.status == "True", &condition.message))
    }

    /// The phase, but for a running job that is not getting on.
    pub fn display_phase(&self) -> &str {
        match (self.status.phase.as_str(), self.status.reason.as_deref()) {
            ("", _) => "Pending",
            ("Running", Some("Holding")) => "Held",
            ("Running", _) if matches!(self.condition("Stalled"), Some((true, _))) => "Stalled",
            (phase, _) => phase,
        }
    }

    /// Such as `Starting: Slot 1 has no node`.
    pub fn state(&self) -> String {
        match self.status.message.trim_end_matches('.') {
            _ if self.status.phase.is_empty() => "not yet known to the operator".into(),
            "" => self.display_phase().into(),
            message => format!("{}: {message}", self.display_phase()),
        }
    }

    pub fn api(&self, cluster: &Cluster) -> Api<DynamicObject> {
        self.kind.api(cluster, Some(self.namespace()))
    }

    pub async fn read_again(&self, cluster: &Cluster) -> anyhow::Result<Self> {
        let now = cluster.call(self.api(cluster).get_opt(self.name())).await?;
        let same = now.filter(|now| now.metadata.uid == self.object.metadata.uid);
        Ok(Self::new(self.kind, same.with_context(|| format!("{} was deleted", self.title()))?))
    }

    #[cfg(test)]
    pub fn sample(
        kind: JobKind,
        name: &str,
        spec: serde_json::Value,
        status: serde_json::Value,
    ) -> Self {
        let data = serde_json::json!({"spec": spec, "status": status});
        Self::new(kind, DynamicObject::new(name, &kind.resource()).within("team").data(data))
    }
}

impl Target {
    fn could_be(&self, kind: JobKind) -> bool {
        match kind {
            JobKind::Nccl => self.allows(JobKind::Nccl.word()),
            JobKind::Watched => self.kind.is_none() || !self.allows(JobKind::Nccl.word()),
        }
    }

    /// Whether a job of this kind would be meant if it had the target's name.
    fn names(&self, kind: JobKind) -> bool {
        self.allows(kind.word()) && is_name(&self.name)
    }

    pub fn means(&self, job: &Job) -> bool {
        let short_names = job.watches.owner.as_ref().map_or(&[][..], short_names);
        let allows = |kind: &str| self.allows(kind) || short_names.iter().any(|it| self.allows(it));
        self.names(job.kind) && self.name == job.name()
            || owner(job).is_some_and(|(kind, name)| allows(&kind) && name == self.name)
    }
}

/// The kind, in lower case, and the name by which users know a watched job.
pub fn owner(job: &Job) -> Option<(String, &str)> {
    match (&job.watches.owner, &job.watches.group) {
        (Some(owner), _) => Some((owner.kind.to_lowercase(), &owner.name)),
        (None, group) => Some((GROUP.into(), group.as_ref()?)),
    }
}

/// One kind is enough: the other's CRD, or the right to read it, may be missing.
pub async fn list(cluster: &Cluster, scope: Option<&str>, labels: &str) -> anyhow::Result<Found> {
    let mut found = Found::default();
    for kind in JobKind::ALL {
        found.add(kind, list_kind(cluster, kind, scope, labels).await)?;
    }
    if found.kinds.is_empty() {
        found.refusals.drain(..).next().map_or(Ok(()), Err)?;
        bail!(NOT_INSTALLED);
    }
    Ok(found)
}

/// Every job that `target` could mean, and at least one.
pub async fn find_all(
    cluster: &Cluster,
    scope: Option<&str>,
    target: &Target,
) -> anyhow::Result<Vec<Job>> {
    let mut found = Found::default();
    for kind in JobKind::ALL.into_iter().filter(|kind| target.could_be(*kind)) {
        // Some may read a job, and not list them.
        let is_named = scope.is_some() && target.names(kind);
        if is_named {
            found.add(kind, get(cluster, kind, scope, &target.name).await)?;
        }
        if !is_named || kind == JobKind::Watched {
            found.add(kind, list_kind(cluster, kind, scope, "").await)?;
        }
    }
    found.jobs.retain(|job| target.means(job));
    found.sort();
    if !found.jobs.is_empty() {
        return Ok(found.jobs);
    }
    let place = scope.map_or("any namespace".into(), |name| format!("the namespace {name}"));
    match found.refusals.first() {
        Some(refusal) if found.kinds.is_empty() => bail!("{refusal}"),
        Some(refusal) => {
            bail!(NoSuchJob(format!("found no job {target} in {place}, but {refusal}")))
        }
        None if found.kinds.is_empty() && target.could_be(JobKind::Nccl) => bail!(NOT_INSTALLED),
        None if found.kinds.is_empty() => {
            bail!("there is no job {target}, and the WatchedJob CRD is not installed")
        }
        None => bail!(NoSuchJob(format!("there is no job {target} in {place}"))),
    }
}

/// The one job that `target` means.
pub async fn find(cluster: &Cluster, scope: Option<&str>, target: &Target) -> anyhow::Result<Job> {
    only_one(find_all(cluster, scope, target).await?, scope, target)
}

pub fn only_one(mut jobs: Vec<Job>, scope: Option<&str>, target: &Target) -> anyhow::Result<Job> {
    if jobs.len() == 1 {
        return Ok(jobs.remove(0));
    }
    let choice = |job: &Job| {
        let flag = if scope.is_none() { format!("-n {} ", job.namespace()) } else { String::new() };
        let group = job.watches.owner.as_ref().and(job.watches.group.as_ref());
        let group = group.map(|group| format!(", group {group}")).unwrap_or_default();
        let owner = job.owner().map(|owner| format!(" ({owner}{group})")).unwrap_or_default();
        format!("{flag}{}{owner}", job.title())
    };
    let mut choices: Vec<_> = jobs.iter().take(MAX_CHOICES).map(choice).collect();
    choices.extend((jobs.len() > MAX_CHOICES).then(|| "and more that `status` lists".into()));
    bail!("{target} could mean {} jobs; name one of them: {}", jobs.len(), choices.join(", "))
}

/// The job, if it exists. As in a list, what is missing is the kind.
async fn get(
    cluster: &Cluster,
    kind: JobKind,
    scope: Option<&str>,
    name: &str,
) -> Result<Vec<Job>, CallError> {
    match cluster.call(kind.api(cluster, scope).get(name)).await {
        Err(it) if it.is_missing() && it.message.contains(&format!("{name:?}")) => Ok(Vec::new()),
        object => Ok(vec![Job::new(kind, object?)]),
    }
}

async fn list_kind(
    cluster: &Cluster,
    kind: JobKind,
    scope: Option<&str>,
    labels: &str,
) -> Result<Vec<Job>, CallError> {
    let (api, mut jobs) = (kind.api(cluster, scope), Vec::new());
    let mut params = ListParams::default().labels(labels).limit(PAGE);
    loop {
        let page = cluster.call(api.list(&params)).await?;
        jobs.extend(page.items.into_iter().map(|object| Job::new(kind, object)));
        params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if params.continue_token.is_none() {
            return Ok(jobs);
        }
    }
}

impl Found {
    /// By namespace, kind and name, and each job once.
    pub fn sort(&mut self) {
        let key = |job: &Job| (job.namespace().to_owned(), job.kind, job.name().to_owned());
        self.jobs.sort_by_cached_key(key);
        self.jobs.dedup_by_key(|job| key(job));
        self.kinds.sort();
        self.kinds.dedup();
    }

    fn add(&mut self, kind: JobKind, jobs: Result<Vec<Job>, CallError>) -> Result<(), CallError> {
        match jobs {
            Ok(jobs) => {
                self.jobs.extend(jobs);
                self.kinds.push(kind);
            }
            Err(failure) if failure.is_forbidden() => self.refusals.push(failure),
            Err(failure) if failure.is_missing() => {}
            Err(failure) => return Err(failure),
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_job_is_known_by_its_own_name_its_owners_or_its_groups() {
        let owner = |kind| json!({"apiVersion": "v1", "kind": kind, "name": "train"});
        let set = json!({"apiVersion": "leaderworkerset.x-k8s.io/v1", "kind": "LeaderWorkerSet", "name": "train"});
        let jobs = [
            Job::sample(JobKind::Nccl, "train", json!({}), json!(null)),
            Job::sample(JobKind::Watched, "a", json!({"owner": owner("Job")}), json!(null)),
            Job::sample(JobKind::Watched, "b", json!({"owner": owner("JobSet")}), json!(null)),
            Job::sample(JobKind::Watched, "c", json!({"group": "My_Run"}), json!(null)),
            Job::sample(JobKind::Watched, "d", json!({"owner": set, "group": "0"}), json!(null)),
        ];
        for (text, meant) in [
            ("train", "train a b d"),
            ("nccljobs.rankwarden.dev/train", "train"),
            ("job.batch/train", "a"),
            ("JobSet/train", "b"),
            ("lws/train", "d"),
            ("group/My_Run", "c"),
            ("My_Run", "c"),
            ("watchedjob/d", "d"),
            ("watchedjob/train", ""),
            ("job/a", ""),
            ("0", ""),
        ] {
            let target: Target = text.parse().unwrap();
            let found = jobs.iter().filter(|job| target.could_be(job.kind) && target.means(job));
            assert_eq!(found.map(Job::name).collect::<Vec<_>>().join(" "), meant, "{text}");
        }
        assert!(["", "job/", "/a", "a/b/c"].iter().all(|text| text.parse::<Target>().is_err()));
    }
}
