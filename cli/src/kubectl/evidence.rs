//! Fetches a bundle from the operator, through the API server's proxy to its Service.
//!
//! The proxy picks a random replica for each request, and by default each has only what it received
//! while it led. So a miss proves nothing until there have been many. And the pods' parts of a new
//! bundle are still on their way.

use std::collections::BTreeMap;
use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use futures::AsyncReadExt;
use jiff::Timestamp;
use kube::api::GetParams;
use kube::core::Request;
use kube::{Resource, ResourceExt};
use rankwarden_operator::CallError;
use rankwarden_operator::api::Incident;
use rankwarden_operator::wire::{self, INDEX, Listing};
use tempfile::TempDir;
use tokio::time::{Instant, sleep};

use super::cluster::Cluster;
use super::jobs::Job;
use super::recorded::DELETED;
use super::subject::Subject;

/// That one of three replicas is never drawn in this many has a chance of 1 in 17,000.
const DRAWS: u32 = 24;
/// Pods have this long to send their parts, and are taken to be done after this long without a new one.
const ARRIVE_WITHIN: Duration = Duration::from_secs(30);
const QUIET: Duration = Duration::from_secs(2);
/// The first slots, up to this many, are always asked for their parts.
const FIRST_SLOTS: u64 = 4;
const PAUSE: Duration = Duration::from_millis(200);
/// How often a request is made to an operator that says that it is busy, and to one that says nothing.
const TRIES_IF_BUSY: u32 = 100;
const TRIES_IF_DOWN: u32 = 5;

/// A bundle's parts, as the operator stores them.
pub struct Download {
    pub folder: TempDir,
    pub warning: Option<String>,
}

/// `is_new` says that it was saved just now, whatever our clock says.
pub async fn fetch(
    cluster: &Cluster,
    job: &Job,
    subject: Subject<'_>,
    is_new: bool,
) -> anyhow::Result<Download> {
    let (folder, incident) = subject.saved().context(
        "there is no saved evidence, because this is not an incident. `kubectl rankwarden dump` \
         saves the evidence of a running job",
    )?;
    // A deleted job has only the record to show.
    let (resource, name, key) = match job.record(incident.number) {
        Some(record) if job.status.phase == DELETED => {
            (Incident::plural(&()).into_owned(), record.name_any(), &record.spec.evidence_key)
        }
        _ => (job.kind.resource().plural, job.name().into(), &job.status.evidence_key),
    };
    let key = key.as_deref().unwrap_or_default();
    let (namespace, service) = wire::service_of(key)
        .context("the job has no valid status.evidenceKey, so its evidence cannot be fetched")?;
    let url = format!(
        "/api/v1/namespaces/{namespace}/services/https:{service}:443/proxy{}/{resource}/{}/{name}",
        wire::PATH,
        job.namespace()
    );
    let age = if is_new { 0.0 } else { Timestamp::now().as_second() as f64 - incident.acted_at };
    let search = Search {
        pods: job.object.data["spec"]["replicas"].as_u64(),
        patience: ARRIVE_WITHIN.saturating_sub(Duration::from_secs(age as u64)),
        ..Search::default()
    };
    let client = BundleClient { cluster, url, key };
    let found = client.download(&folder, search).await;
    let found = found.map_err(|error| anyhow!("cannot fetch the evidence: {error:#}"))?;
    let place = subject.place().unwrap_or("the operator");
    found.with_context(|| format!("the evidence is no longer in {place}, or never got there"))
}

/// What the replicas have shown of a bundle so far. Times count from the first request.
#[derive(Default)]
struct Search {
    /// How many the job has, if that is known.
    pods: Option<u64>,
    /// For how long more parts may come.
    patience: Duration,
    parts: BTreeMap<String, u64>,
    grew_at: Duration,
    answers: u32,
    is_shared: bool,
}

impl Search {
    fn add_listing(&mut self, listing: Listing, now: Duration) {
        (self.answers, self.is_shared) = (self.answers + 1, listing.shared);
        for (name, size) in listing.parts.into_iter().filter(|(name, _)| wire::is_part(name)) {
            // A leader that takes over writes a short index, with no ranks in it.
            if self.parts.get(&name).is_none_or(|known| *known < size) {
                self.parts.insert(name, size);
                self.grew_at = now;
            }
        }
    }

    fn slots(&self) -> u64 {
        self.parts.keys().filter(|name| *name != INDEX).count() as u64
    }

    fn is_over(&self, now: Duration) -> bool {
        let has = |slots| self.parts.contains_key(INDEX) && self.slots() >= slots;
        let has_enough = has(self.pods.map_or(1, |pods| pods.min(FIRST_SLOTS)));
        if now < self.patience {
            self.pods.is_some_and(has) || has_enough && now >= self.grew_at + QUIET
        } else {
            has_enough || self.is_shared || self.answers >= DRAWS
        }
    }
}

/// One job's evidence.
struct BundleClient<'a> {
    cluster: &'a Cluster,
    url: String,
    key: &'a str,
}

impl BundleClient<'_> {
    async fn download(&self, folder: &str, mut search: Search) -> anyhow::Result<Option<Download>> {
        let began = Instant::now();
        loop {
            search.add_listing(serde_json::from_slice(&self.get(folder).await?)?, began.elapsed());
            if search.is_over(began.elapsed()) {
                break;
            } else if began.elapsed() < search.patience {
                sleep(PAUSE).await;
            }
        }
        if !search.parts.contains_key(INDEX) {
            return Ok(None);
        }
        let files =
            tempfile::Builder::new().permissions(Permissions::from_mode(0o700)).tempdir()?;
        for (name, size) in &search.parts {
            let bytes = self.part(&format!("{folder}/{name}"), *size).await?;
            std::fs::write(files.path().join(name), bytes)?;
        }
        let warning = (search.slots() == 0)
            .then(|| "no pod has sent its files, so there are only the ranks' last reports".into());
        Ok(Some(Download { folder: files, warning }))
    }

    /// Asks until it meets the replica that has listed it.
    async fn part(&self, path: &str, size: u64) -> anyhow::Result<Vec<u8>> {
        let mut shorter = None;
        for _ in 0..2 * DRAWS {
            match self.get(path).await {
                Ok(bytes) if bytes.len() as u64 >= size => return Ok(bytes),
                Ok(bytes) => shorter = Some(bytes),
                Err(error) if code(&error) == Some(410) => {}
                Err(error) => return Err(error),
            }
        }
        shorter.with_context(|| format!("{path} has just been deleted"))
    }

    async fn get(&self, path: &str) -> anyhow::Result<Vec<u8>> {
        let (mut busy, mut down) = (0, 0);
        loop {
            let error = match self.get_once(path).await {
                Ok(bytes) => return Ok(bytes),
                Err(error) => error,
            };
            match code(&error) {
                Some(429) if busy < TRIES_IF_BUSY => busy += 1,
                None | Some(500..) if down < TRIES_IF_DOWN => down += 1,
                _ => return Err(error),
            }
            sleep(PAUSE).await;
        }
    }

    async fn get_once(&self, path: &str) -> anyhow::Result<Vec<u8>> {
        let url = format!("{}/{path}", self.url);
        let (folder, name) = url.rsplit_once('/').unwrap_or_default();
        let mut request = Request::new(folder).get(name, &GetParams::default())?;
        request.headers_mut().insert(wire::KEY_HEADER, self.key.parse()?);
        let body = self.cluster.call(self.cluster.client.request_stream(request)).await?;
        let (mut body, mut bytes, mut chunk) = (Box::pin(body), Vec::new(), vec![0; 64 << 10]);
        loop {
            // A large part may take long, so the limit is on silence.
            match tokio::time::timeout(self.cluster.request_timeout, body.read(&mut chunk)).await {
                Ok(Ok(0)) => return Ok(bytes),
                Ok(Ok(count)) => bytes.extend(&chunk[..count]),
                Ok(Err(_)) | Err(_) => bail!("the download of {path} broke off"),
            }
        }
    }
}

fn code(error: &anyhow::Error) -> Option<u16> {
    error.downcast_ref::<CallError>()?.code
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many answers it takes, if one comes each second and the last is repeated.
    fn asked(pods: Option<u64>, patience: u64, shared: bool, slots: &[Option<u32>]) -> usize {
        let mut search =
            Search { pods, patience: Duration::from_secs(patience), ..Search::default() };
        let answers = slots.iter().chain(std::iter::repeat(&slots[slots.len() - 1]));
        let is_last = |(second, slots): (u64, &Option<u32>)| {
            let names = (0..slots.unwrap_or(0)).map(|slot| format!("slot-{slot}.tar.gz"));
            let parts = names.chain(slots.map(|_| INDEX.into())).map(|name| (name, 1)).collect();
            search.add_listing(Listing { parts, shared }, Duration::from_secs(second));
            search.is_over(Duration::from_secs(second))
        };
        1 + (0..).zip(answers).position(is_last).unwrap()
    }

    #[test]
    fn asking_ends_once_no_more_can_be_expected() {
        for (case, pods, patience, shared, slots, answers) in [
            ("the third replica has it", Some(2), 0, false, &[None, None, Some(2)][..], 3),
            ("no replica has it", Some(2), 0, false, &[None], DRAWS as usize),
            ("the store has not", Some(2), 0, true, &[None], 1),
            ("every pod has sent", Some(2), 30, true, &[None, Some(0), Some(1), Some(2)], 4),
            ("culprits may follow", Some(99), 30, true, &[Some(4), Some(5)], 4),
            ("its size is unknown", None, 30, true, &[Some(0), Some(0), Some(0), Some(1)], 6),
            ("a pod never sends", Some(2), 30, true, &[Some(1)], 31),
        ] {
            assert_eq!(asked(pods, patience, shared, slots), answers, "{case}");
        }
    }
}
