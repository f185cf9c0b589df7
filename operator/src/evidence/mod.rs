//! Where bundles go: a folder on the operator's volume, or an object store. No recovery waits for it.
//!
//! ```text
//! NAMESPACE/JOB-UID/incident-N/incident.json   the verdict and every rank's last report
//!                              slot-S.tar.gz   what a pod saved, for a few slots
//! NAMESPACE/JOB-UID/dump-N/                    the same, on request
//! ```

mod export;
mod handover;
mod index;
mod retention;
mod serve;
pub mod wire;

use std::path::PathBuf;
use std::time::{Duration, UNIX_EPOCH};

use futures::TryStreamExt;
use kube::{Resource, ResourceExt};
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use object_store::{GetResult, ObjectStore, ObjectStoreExt, PutPayload};
use rankwarden_evidence::Secrets;
use rankwarden_protocol::{BundleId, Slot};
use rankwarden_transport::{Bytes, Refusal};
use rustix::fs::Mode;
use tokio::sync::{Mutex, Notify, Semaphore};
use tokio::time::timeout;

pub use self::export::export;
pub use self::handover::Handover;
pub use self::index::BundleIndex;
use self::retention::Stored;
pub use self::serve::routes;
use self::wire::Listing;
use crate::{now, settings};

const DEADLINE: Duration = Duration::from_secs(30);
const SWEEP_EVERY: Duration = Duration::from_secs(3600);
/// Each is held in memory.
const PARALLEL_UPLOADS: usize = 4;

/// Why evidence cannot be stored.
#[derive(Debug, thiserror::Error)]
pub enum SinkError {
    /// The URL cannot be read.
    #[error("evidence.url must be like s3://BUCKET/FOLDER, gs://... or az://...: {0}")]
    Url(String),
    /// The store said no. Its words can quote a signed URL or a key, and end up in a job's Events.
    #[error("{}", Secrets::own().redact(&.0.to_string()))]
    Store(object_store::Error),
    /// It said nothing.
    #[error("the evidence storage did not answer within {DEADLINE:?}")]
    TooSlow,
    /// It would not fit even alone.
    #[error("it is larger than evidence.maxMebibytes")]
    TooLarge,
}

impl From<object_store::Error> for SinkError {
    fn from(error: object_store::Error) -> Self {
        Self::Store(error)
    }
}

/// One incident's place, below the sink's root.
pub struct Folder(String);

impl Folder {
    /// A job's name can be used again, so part of its UID goes with it.
    pub fn of(job: &impl Resource, bundle: BundleId) -> Self {
        let (namespace, uid) = (job.namespace().unwrap_or_default(), job.uid().unwrap_or_default());
        Self::new(&namespace, &job.name_any(), &uid, bundle)
    }

    fn new(namespace: &str, job: &str, uid: &str, bundle: BundleId) -> Self {
        Self(format!("{namespace}/{job}-{uid:.8}/{bundle}"))
    }
}

pub struct EvidenceSink {
    store: Box<dyn ObjectStore>,
    /// As users are shown it.
    root: String,
    /// Unless it is an object store.
    volume: Option<PathBuf>,
    settings: settings::EvidenceSettings,
    uploads: Semaphore,
    /// Held from making room until that room is filled.
    writing: Mutex<()>,
    sweep_now: Notify,
}

impl EvidenceSink {
    /// An object store's credentials and options come from its usual variables.
    pub fn open(
        settings: &settings::EvidenceSettings,
        volume: &std::path::Path,
        pod: &str,
    ) -> Result<Self, SinkError> {
        let (store, root): (Box<dyn ObjectStore>, _) = if settings.url.is_empty() {
            // The store has no setting for its files' modes, and the operator writes no others.
            rustix::process::umask(Mode::RWXG | Mode::RWXO);
            let store = LocalFileSystem::new_with_prefix(volume)?.with_automatic_cleanup(true);
            (Box::new(store), format!("{pod}:{}", volume.display()))
        } else {
            let url = settings.url.parse().map_err(|error| SinkError::Url(format!("{error}")))?;
            let is_option =
                |name: &str| ["aws_", "google_", "azure_"].iter().any(|it| name.starts_with(it));
            let options = std::env::vars().map(|(name, value)| (name.to_lowercase(), value));
            let (store, prefix) =
                object_store::parse_url_opts(&url, options.filter(|(name, _)| is_option(name)))?;
            let root = Secrets::default().redact(settings.url.trim_end_matches('/'));
            (Box::new(PrefixStore::new(store, prefix)), root)
        };
        let (uploads, writing) = (Semaphore::new(PARALLEL_UPLOADS), Mutex::new(()));
        let (volume, settings) = (settings.url.is_empty().then(|| volume.into()), settings.clone());
        Ok(Self { store, root, volume, settings, uploads, writing, sweep_now: Notify::new() })
    }

    pub fn locate(&self, folder: &Folder) -> String {
        format!("{}/{}", self.root, folder.0)
    }

    /// An index without ranks is stored only if there is none.
    pub async fn put_index(&self, folder: &Folder, index: BundleIndex) -> Result<(), SinkError> {
        let path = Path::from(format!("{}/{}", folder.0, wire::INDEX));
        if !index.has_ranks {
            match timeout(DEADLINE, self.store.head(&path)).await.map_err(|_| SinkError::TooSlow)? {
                Err(object_store::Error::NotFound { .. }) => {}
                found => return Ok(found.map(drop)?),
            }
        }
        self.put(&path, index.json).await
    }

    pub async fn put_slot(
        &self,
        folder: &Folder,
        slot: Slot,
        archive: impl Future<Output = Result<Bytes, Refusal>>,
    ) -> Result<(), Refusal> {
        let _permit = self.uploads.acquire().await;
        let path = Path::from(format!("{}/slot-{slot}.tar.gz", folder.0));
        self.put(&path, archive.await?.into()).await.map_err(|error| {
            tracing::warn!("cannot store {path}: {error}");
            Refusal::Unavailable("the evidence cannot be stored at present".into())
        })
    }

    /// Stores another replica's file. Room is made afterwards, as thousands may come in a row.
    async fn adopt(&self, path: &str, bytes: Bytes, modified: u32) -> Result<(), SinkError> {
        let path = Path::from(path);
        // Of two indexes, the shorter one has no ranks.
        if self.store.head(&path).await.is_ok_and(|ours| ours.size >= bytes.len() as u64) {
            return Ok(());
        }
        self.store.put(&path, bytes.into()).await?;
        if let Some(volume) = &self.volume {
            // If this fails, the bundle is only kept for longer.
            let modified = UNIX_EPOCH + Duration::from_secs(modified.into());
            let _ =
                std::fs::File::open(volume.join(path.as_ref())).map(|it| it.set_modified(modified));
        }
        self.sweep_now.notify_one();
        Ok(())
    }

    async fn stored(&self) -> Result<Vec<Stored>, SinkError> {
        let listing = self.store.list(None).map_ok(|it| Stored {
            path: it.location.into(),
            bytes: it.size,
            modified: it.last_modified.timestamp(),
        });
        Ok(listing.try_collect().await?)
    }

    async fn list(&self, folder: &Folder) -> Result<Listing, SinkError> {
        let files = self.store.list(Some(&Path::from(folder.0.as_str()))).try_collect::<Vec<_>>();
        let files = timeout(DEADLINE, files).await.map_err(|_| SinkError::TooSlow)??;
        let parts = files.iter().filter_map(|file| {
            let name = file.location.filename().filter(|name| wire::is_part(name))?;
            Some((name.to_owned(), file.size))
        });
        Ok(Listing { parts: parts.collect(), shared: self.volume.is_none() })
    }

    async fn get(&self, folder: &Folder, part: &str) -> Result<GetResult, SinkError> {
        let path = Path::from(format!("{}/{part}", folder.0));
        Ok(timeout(DEADLINE, self.store.get(&path)).await.map_err(|_| SinkError::TooSlow)??)
    }

    /// Deletes what has grown old. Never returns.
    pub async fn sweep(&self) {
        loop {
            self.make_room(self.max_bytes()).await;
            let _ = timeout(SWEEP_EVERY, self.sweep_now.notified()).await;
        }
    }

    async fn put(&self, path: &Path, bytes: PutPayload) -> Result<(), SinkError> {
        let room = self.max_bytes().checked_sub(bytes.content_length() as u64);
        let room = room.ok_or(SinkError::TooLarge)?;
        let put = async {
            let _turn = self.writing.lock().await;
            self.make_room(room).await;
            self.store.put(path, bytes).await
        };
        Ok(timeout(DEADLINE, put).await.map_err(|_| SinkError::TooSlow)?.map(drop)?)
    }

    /// A store that may be written to but not listed still gets its evidence.
    async fn make_room(&self, max_bytes: u64) {
        let prune = async {
            let stored = self.stored().await?;
            let oldest = now().unix - self.settings.max_age.as_secs_f64();
            for path in retention::to_delete(&stored, oldest as i64, max_bytes) {
                self.store.delete(&Path::from(path)).await?;
            }
            Ok(())
        };
        if let Err(error) = timeout(DEADLINE / 2, prune).await.unwrap_or(Err(SinkError::TooSlow)) {
            tracing::warn!("cannot delete old evidence: {error}");
        }
    }

    fn max_bytes(&self) -> u64 {
        self.settings.max_mebibytes.saturating_mul(1 << 20)
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;

    fn sink(volume: &std::path::Path) -> EvidenceSink {
        let settings = settings::EvidenceSettings {
            url: String::new(),
            max_age: SWEEP_EVERY,
            max_mebibytes: 1,
        };
        EvidenceSink::open(&settings, volume, "operator").unwrap()
    }

    #[tokio::test]
    async fn only_the_operators_user_can_read_its_volume() {
        let (volume, folder) = (tempfile::tempdir().unwrap(), Folder("team/job/dump-1".into()));
        sink(volume.path()).put_slot(&folder, 0, async { Ok("files".into()) }).await.unwrap();
        let mode = |path: &str| volume.path().join(path).metadata().unwrap().mode() & 0o777;
        assert_eq!(["team", "team/job/dump-1/slot-0.tar.gz"].map(mode), [0o700, 0o600]);
    }

    #[tokio::test]
    async fn an_adopted_file_keeps_its_age_and_replaces_only_a_shorter_one() {
        let volume = tempfile::tempdir().unwrap();
        let sink = sink(volume.path());
        for (text, modified) in [("{}", 10), ("{ranks}", 20), ("{}", 30)] {
            sink.adopt("team/job/dump-1/incident.json", text.into(), modified).await.unwrap();
        }
        let [file] = &sink.stored().await.unwrap()[..] else { panic!("not one file") };
        assert_eq!((file.bytes, file.modified), (7, 20));
    }

    #[test]
    fn a_stores_error_keeps_its_signature_to_itself() {
        let source = "PUT https://store.example/a?sv=1&sig=abc failed".into();
        let error = SinkError::from(object_store::Error::Generic { store: "Azure", source });
        assert!(error.to_string().ends_with("/a?sv=1&sig=[redacted] failed"), "{error}");
    }

    #[tokio::test]
    async fn a_full_volume_makes_room_and_refuses_what_can_never_fit() {
        let volume = tempfile::tempdir().unwrap();
        let sink = sink(volume.path());
        let put = async |number: u32, kibibytes: usize| {
            let archive = async { Ok(vec![0; kibibytes << 10].into()) };
            sink.put_slot(&Folder(format!("team/job/incident-{number}")), 0, archive).await.is_ok()
        };
        assert_eq!([put(1, 600).await, put(2, 600).await, put(3, 1025).await], [true, true, false]);
        let left = std::fs::read_dir(volume.path().join("team/job"))
            .unwrap()
            .map(|it| it.unwrap().file_name());
        assert_eq!(left.collect::<Vec<_>>(), ["incident-2"]);
    }
}
