//! Hands bundles to `kubectl rankwarden`, on every replica. See [`wire`] for the routes.
//!
//! Anyone in the cluster can reach them, and the proxy does not say who asks. The right to read a
//! job is shown by the key in its status or in one of its `Incident`s, and opens that job's folders and no others.

use std::io;
use std::num::NonZeroU32;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use axum::body::Body;
use axum::extract::{Path, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use futures::channel::mpsc;
use futures::{StreamExt, TryStreamExt};
use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};
use kube::Resource;
use kube::api::{Api, ApiResource, DynamicObject};
use rankwarden_protocol::BundleId;
use rankwarden_transport::is_same_token;
use serde::Deserialize;
use tokio::time::timeout;

use super::wire::{self, Listing};
use super::{EvidenceSink, Folder, SinkError};
use crate::api::{Incident, NcclJob, WatchedJob};
use crate::{call, lock};

/// Each request costs the API server one read.
const RATE: Quota =
    Quota::per_second(NonZeroU32::new(20).unwrap()).allow_burst(NonZeroU32::new(60).unwrap());
/// Downloads are streamed, so each holds only a few chunks in memory.
const DOWNLOADS: usize = 32;
const DOWNLOADS_PER_NAMESPACE: usize = 4;
const DOWNLOAD_WITHIN: Duration = Duration::from_secs(600);

struct BundleServer {
    client: kube::Client,
    sink: Arc<EvidenceSink>,
    rate: DefaultDirectRateLimiter,
    downloads: Downloads,
}

#[derive(Deserialize)]
struct Address {
    resource: String,
    namespace: String,
    job: String,
    folder: String,
    #[serde(default)]
    part: String,
}

#[derive(Debug, thiserror::Error)]
enum BundleError {
    #[error("this is not a valid path of an evidence bundle")]
    Malformed,
    /// One answer for both, so that nobody learns which jobs there are.
    #[error("there is no such job, or this is not its status.evidenceKey")]
    WrongKey,
    #[error("this replica does not have that file")]
    Missing,
    #[error("the operator has too many requests for evidence; try again later")]
    Busy,
    #[error("the operator cannot read {0}; its log says why")]
    Unavailable(&'static str),
}

pub fn routes(client: kube::Client, sink: Arc<EvidenceSink>) -> Router {
    let (rate, downloads) = (RateLimiter::direct(RATE), Downloads::default());
    let server = BundleServer { client, sink, rate, downloads };
    let folder = format!("{}/{{resource}}/{{namespace}}/{{job}}/{{folder}}", wire::PATH);
    Router::new()
        .route(&folder, get(list))
        .route(&format!("{folder}/{{part}}"), get(download))
        .with_state(Arc::new(server))
}

async fn list(
    State(server): State<Arc<BundleServer>>,
    Path(address): Path<Address>,
    headers: HeaderMap,
) -> Result<Json<Listing>, BundleError> {
    let folder = server.admit(&address, &headers).await?;
    Ok(Json(server.sink.list(&folder).await?))
}

async fn download(
    State(server): State<Arc<BundleServer>>,
    Path(address): Path<Address>,
    headers: HeaderMap,
) -> Result<Response, BundleError> {
    if !wire::is_part(&address.part) {
        return Err(BundleError::Malformed);
    }
    let folder = server.admit(&address, &headers).await?;
    let permit = server.downloads.begin(&address.namespace).ok_or(BundleError::Busy)?;
    let file = server.sink.get(&folder, &address.part).await?;
    let headers = [
        (header::CONTENT_LENGTH, file.meta.size.to_string()),
        (header::CONTENT_TYPE, "application/octet-stream".into()),
        (header::CACHE_CONTROL, "no-store".into()),
    ];
    // In a task, since a body that nobody reads is not polled, and would keep its permit for ever.
    let (sender, chunks) = mpsc::channel(0);
    tokio::spawn(async move {
        let copy = file.into_stream().map_err(io::Error::other).map(Ok).forward(sender);
        let _ = timeout(DOWNLOAD_WITHIN, copy).await;
        drop(permit);
    });
    Ok((headers, Body::from_stream(chunks)).into_response())
}

impl BundleServer {
    async fn admit(&self, address: &Address, headers: &HeaderMap) -> Result<Folder, BundleError> {
        let (resource, bundle) = address.check().ok_or(BundleError::Malformed)?;
        let shown = headers.get(wire::KEY_HEADER).and_then(|key| key.to_str().ok());
        let shown =
            shown.filter(|key| wire::service_of(key).is_some()).ok_or(BundleError::WrongKey)?;
        self.rate.check().map_err(|_| BundleError::Busy)?;
        let jobs: Api<DynamicObject> =
            Api::namespaced_with(self.client.clone(), &address.namespace, &resource);
        let job = call(jobs.get_opt(&address.job)).await.map_err(|error| {
            tracing::warn!("cannot read a job whose evidence is asked for: {error}");
            BundleError::Unavailable("the job")
        })?;
        let is_record = resource.kind == Incident::kind(&());
        let opens = |job: &DynamicObject| {
            let key = &job.data[if is_record { "spec" } else { "status" }]["evidenceKey"];
            key.as_str().is_some_and(|key| is_same_token(key, shown))
        };
        let job = job.filter(opens).ok_or(BundleError::WrongKey)?;
        let recorded = |field| job.data["spec"]["job"][field].as_str().unwrap_or_default();
        Ok(match is_record {
            true => Folder::new(&address.namespace, recorded("name"), recorded("uid"), bundle),
            false => Folder::of(&job, bundle),
        })
    }
}

impl Address {
    fn check(&self) -> Option<(ApiResource, BundleId)> {
        let kinds = [
            ApiResource::erase::<NcclJob>(&()),
            ApiResource::erase::<WatchedJob>(&()),
            ApiResource::erase::<Incident>(&()),
        ];
        let resource = kinds.into_iter().find(|kind| kind.plural == self.resource)?;
        let bundle = BundleId::from_folder(&self.folder)?;
        (wire::is_name(&self.namespace) && wire::is_name(&self.job)).then_some((resource, bundle))
    }
}

/// The namespace of each download that runs, so that no tenant takes every permit.
#[derive(Default)]
struct Downloads(Mutex<Vec<Weak<str>>>);

impl Downloads {
    /// A permit, if there is room. The download counts until that is dropped.
    fn begin(&self, namespace: &str) -> Option<Arc<str>> {
        let mut running = lock(&self.0);
        running.retain(|permit| permit.strong_count() > 0);
        let own = running.iter().filter_map(Weak::upgrade).filter(|it| **it == *namespace).count();
        if running.len() >= DOWNLOADS || own >= DOWNLOADS_PER_NAMESPACE {
            return None;
        }
        let permit = Arc::from(namespace);
        running.push(Arc::downgrade(&permit));
        Some(permit)
    }
}

impl From<SinkError> for BundleError {
    fn from(error: SinkError) -> Self {
        if let SinkError::Store(object_store::Error::NotFound { .. }) = error {
            return Self::Missing;
        }
        tracing::warn!("cannot read evidence: {error}");
        Self::Unavailable("its sink")
    }
}

impl IntoResponse for BundleError {
    fn into_response(self) -> Response {
        let status = match self {
            Self::Malformed => StatusCode::BAD_REQUEST,
            Self::WrongKey => StatusCode::FORBIDDEN,
            // A 404 is the API server's, for a Service that is not there.
            Self::Missing => StatusCode::GONE,
            Self::Busy => StatusCode::TOO_MANY_REQUESTS,
            Self::Unavailable(_) => StatusCode::SERVICE_UNAVAILABLE,
        };
        (status, self.to_string()).into_response()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn downloads_are_bounded_for_each_namespace_and_in_all() {
        let downloads = Downloads::default();
        let mut permits: Vec<_> = (0..99).filter_map(|_| downloads.begin("greedy")).collect();
        assert_eq!(permits.len(), DOWNLOADS_PER_NAMESPACE);
        permits.extend((0..99).filter_map(|number| downloads.begin(&format!("team-{number}"))));
        assert_eq!(permits.len(), DOWNLOADS);
        permits.swap_remove(0);
        assert!(downloads.begin("greedy").is_some());
    }
}
