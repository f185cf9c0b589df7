//! A replica whose volume ends with its pod moves its bundles to another replica before it exits.
//!
//! ```text
//! PUT /v1/handover/UNIX-TIME/NAMESPACE/JOB-UID/FOLDER/PART   one file, with the time it was written
//! ```

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use axum::Router;
use axum::body::{Body, to_bytes};
use axum::extract::{Path, State};
use axum::http::HeaderMap;
use axum::routing::put;
use k8s_openapi::api::coordination::v1::Lease;
use kube::Api;
use object_store::ObjectStoreExt;
use rankwarden_transport::{Refusal, https_client, is_same_token};
use tokio::sync::watch::Receiver;
use tokio::time::{Instant, sleep};

use super::retention::{Stored, bundle_of};
use super::{DEADLINE, EvidenceSink};
use crate::certificate::Credentials;
use crate::{Config, call};

const PATH: &str = "/v1/handover";
const TOKEN_HEADER: &str = "rankwarden-replica-token";
/// How long it waits for another replica to become ready. The pod's grace period is twice this.
const PATIENCE: Duration = Duration::from_secs(60);
const RETRY_AFTER: Duration = Duration::from_millis(500);

/// Why a file was not moved. It is only logged.
type HandoverError = Box<dyn std::error::Error + Send + Sync>;

pub struct Handover {
    sink: Arc<EvidenceSink>,
    credentials: Receiver<Credentials>,
    is_leaving: AtomicBool,
}

impl Handover {
    pub fn new(sink: Arc<EvidenceSink>, credentials: Receiver<Credentials>) -> Arc<Self> {
        Arc::new(Self { sink, credentials, is_leaving: false.into() })
    }

    pub fn routes(self: &Arc<Self>) -> Router {
        let route = format!("{PATH}/{{modified}}/{{*path}}");
        Router::new().route(&route, put(receive)).with_state(self.clone())
    }

    /// Returns once the volume is empty, or no replica can be expected to take the rest.
    pub async fn leave(&self, client: kube::Client, config: &Config) {
        self.is_leaving.store(true, Ordering::SeqCst);
        if !config.is_volume_temporary {
            return;
        }
        let leases = Api::<Lease>::namespaced(client, &config.namespace);
        let mut moved_at = Instant::now();
        while let Err(error) = self.send_all(config, &mut moved_at).await {
            // An uninstall deletes the Lease, and the right to read it.
            let is_uninstalled =
                call(leases.get(&config.name)).await.is_err_and(|it| !it.may_pass());
            if is_uninstalled || moved_at.elapsed() > PATIENCE {
                return tracing::warn!(
                    "evidence bundles are lost, because no other replica took them: {error}. To \
                     keep them without one, set the Helm value evidence.storageClass or evidence.url"
                );
            }
            sleep(RETRY_AFTER).await;
        }
    }

    /// Newest first. Each call has a new connection, for which the Service picks a replica anew.
    async fn send_all(&self, config: &Config, moved_at: &mut Instant) -> Result<(), HandoverError> {
        let Credentials { authority, replica_token, .. } = self.credentials.borrow().clone();
        let url = format!("https://{}", config.host());
        let http = https_client(&url, config.service_address, authority.as_bytes())?;
        loop {
            let mut files = self.sink.stored().await?;
            files.retain(|file| bundle_of(&file.path).is_some());
            files.sort_by_key(|file| -file.modified);
            if files.is_empty() {
                return Ok(());
            }
            for Stored { path, modified, .. } in files {
                let request = http.put(format!("{url}{PATH}/{modified}/{path}"));
                let (request, path) = (request.header(TOKEN_HEADER, &replica_token), path.into());
                let bytes = self.sink.store.get(&path).await?.bytes().await?;
                request.body(bytes).timeout(DEADLINE).send().await?.error_for_status()?;
                self.sink.store.delete(&path).await?;
                *moved_at = Instant::now();
            }
        }
    }

    fn check_staying(&self) -> Result<(), Refusal> {
        match self.is_leaving.load(Ordering::SeqCst) {
            true => Err(Refusal::Unavailable("this replica is about to exit".into())),
            false => Ok(()),
        }
    }
}

async fn receive(
    State(handover): State<Arc<Handover>>,
    Path((modified, path)): Path<(u32, String)>,
    headers: HeaderMap,
    body: Body,
) -> Result<(), Refusal> {
    let shown = headers.get(TOKEN_HEADER).and_then(|it| it.to_str().ok()).unwrap_or_default();
    if !is_same_token(shown, &handover.credentials.borrow().replica_token) {
        return Err(Refusal::Unauthenticated);
    }
    bundle_of(&path).ok_or(Refusal::Unwanted)?;
    handover.check_staying()?;
    let bytes =
        to_bytes(body, usize::MAX).await.map_err(|it| Refusal::Malformed(it.to_string()))?;
    handover.sink.adopt(&path, bytes, modified).await.map_err(|error| {
        tracing::warn!("cannot store {path}: {error}");
        Refusal::Unavailable("the evidence cannot be stored at present".into())
    })?;
    // It may have listed its own files for the last time meanwhile.
    handover.check_staying()
}
