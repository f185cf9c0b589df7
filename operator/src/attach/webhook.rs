//! The admission webhook. Every replica serves it, and it refuses no pod.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::extract::{DefaultBodyLimit, State};
use axum::http::StatusCode;
use axum::routing::post;
use axum::{Json, Router};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use k8s_openapi::api::admissionregistration::v1::MutatingWebhookConfiguration;
use k8s_openapi::api::core::v1::{Pod, ResourceRequirements};
use kube::ResourceExt;
use kube::api::{Api, DynamicObject, ListParams, Patch, PatchParams, PostParams};
use kube::core::admission::{AdmissionRequest, AdmissionResponse, AdmissionReview};
use rankwarden_coordinator::Avoided;
use rankwarden_protocol::truncate;
use serde_json::json;
use tokio::sync::{Semaphore, watch};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::attached_pod::UNWATCHED_ANNOTATION;
use super::sizing::NamespaceLimits;
use super::{PodGroup, WatchOptions};
use crate::api::{WATCH_LABEL, WatchedJob};
use crate::certificate::Credentials;
use crate::meters::METERS;
use crate::pod::{self, JOB_LABEL, PodOptions, Sidecars};
use crate::{CallError, Config, call, lock, now, owners};

/// The API server's own limit on a request.
const MAX_BYTES: usize = 3 << 20;
const MAX_REASON: usize = 600;
/// A pod waits no longer than this for one thing that we need to know.
const LOOK_UP_WITHIN: Duration = Duration::from_secs(1);
/// The API server waits for 3 s.
const ANSWER_WITHIN: Duration = Duration::from_millis(2300);
const LIMITS_HOLD_FOR: Duration = Duration::from_secs(1);
/// Limits of this age still serve if they cannot be read.
const KEEP_LIMITS_FOR: Duration = Duration::from_secs(60);
/// The size that a job is taken to have if its owner does not tell.
const LIKELY_MOST_PODS: u32 = 64;
/// Anyone in the cluster can call the webhook, and must not get to keep the API server busy.
const PARALLEL_LOOK_UPS: usize = 8;
const CHECK_TRUST_EVERY: Duration = Duration::from_secs(30);

pub struct Webhook {
    client: kube::Client,
    config: Arc<Config>,
    credentials: watch::Receiver<Credentials>,
    look_ups: Semaphore,
    dry_runs: Semaphore,
    /// By namespace, with when they were read.
    limits: Mutex<HashMap<String, (Instant, Arc<NamespaceLimits>)>>,
}

impl Webhook {
    pub fn new(
        client: kube::Client,
        config: Arc<Config>,
        credentials: watch::Receiver<Credentials>,
    ) -> Arc<Self> {
        let [look_ups, dry_runs] = [PARALLEL_LOOK_UPS; 2].map(Semaphore::new);
        Arc::new(Self { client, config, credentials, look_ups, dry_runs, limits: Mutex::default() })
    }

    pub fn routes(self: &Arc<Self>) -> Router {
        Router::new()
            .route("/v1/pods", post(review))
            .layer(DefaultBodyLimit::max(MAX_BYTES))
            .with_state(self.clone())
    }

    /// Has the API server trust our certificate. Returns whether it does.
    pub async fn be_trusted(&self) -> bool {
        let trusted = self.set_authority().await;
        trusted.inspect_err(|error| tracing::warn!("cannot set the webhook up: {error}")).is_ok()
    }

    /// Whoever applies the chart again may wipe the authority. Never returns.
    pub async fn stay_trusted(&self, mut is_trusted: bool) {
        let mut credentials = self.credentials.clone();
        loop {
            let pause = if is_trusted { CHECK_TRUST_EVERY } else { CHECK_TRUST_EVERY / 10 };
            tokio::select! {
                () = sleep(pause) => {}
                Ok(()) = credentials.changed() => {}
            }
            is_trusted = self.be_trusted().await;
        }
    }

    async fn set_authority(&self) -> Result<(), CallError> {
        if !self.config.settings.attach.enabled {
            return Ok(());
        }
        let (api, name) =
            (Api::<MutatingWebhookConfiguration>::all(self.client.clone()), &self.config.name);
        let authority = self.credentials.borrow().authority.clone();
        for hook in call(api.get(name)).await?.webhooks.unwrap_or_default() {
            if hook.client_config.ca_bundle.is_none_or(|it| it.0 != authority.as_bytes()) {
                let config = json!({"caBundle": BASE64_STANDARD.encode(&authority)});
                let patch = Patch::Strategic(
                    json!({"webhooks": [{"name": hook.name, "clientConfig": config}]}),
                );
                call(api.patch(name, &PatchParams::default(), &patch)).await?;
            }
        }
        Ok(())
    }

    /// The pod with its agent, if it is to get one, and a warning for whoever creates it.
    async fn admit(&self, pod: &Pod) -> Result<Option<(Pod, Option<String>)>, String> {
        let (settings, label) = (&self.config.settings, pod.labels().get(WATCH_LABEL));
        let is_settled = pod.spec.as_ref().is_some_and(pod::has_agent)
            || pod.labels().contains_key(JOB_LABEL)
            || pod.annotations().contains_key(UNWATCHED_ANNOTATION);
        if !settings.attach.enabled || is_settled || label.is_none_or(|it| it == "off") {
            return Ok(None);
        }
        let options = WatchOptions::of(pod, &settings.quarantine.gpu_resource);
        let options =
            options.ok_or(format!("the label {WATCH_LABEL} must be observe, enforce or off"))?;
        let answer_by = Instant::now() + ANSWER_WITHIN;
        let group = PodGroup::of(pod, options.pods_per_group);
        let (pod_options, resources) = tokio::join!(
            async { Some(options.enforce.then(|| self.pod_options(&group))?.await) },
            self.resources(pod, &group)
        );
        let authority = self.credentials.borrow().authority.clone();
        let (sidecars, mut watched) = (Sidecars { config: &self.config, authority }, pod.clone());
        pod::inject(&mut watched, options.trainer, &sidecars, resources?, pod_options.as_ref())?;
        let dry_runs = async {
            let _permit = self.dry_runs.acquire().await;
            self.refusal(pod, &watched).await
        };
        match timeout_at(answer_by, dry_runs).await.ok().flatten() {
            Some(why) => {
                Err(format!("the API server would reject it if an agent were added: {why}"))
            }
            None => Ok(Some((watched, options.annotation_error))),
        }
    }

    async fn look_up<T>(&self, request: impl Future<Output = Option<T>>) -> Option<T> {
        let in_turn = async {
            let _permit = self.look_ups.acquire().await;
            request.await
        };
        timeout(LOOK_UP_WITHIN, in_turn).await.ok()?
    }

    async fn pod_options(&self, group: &PodGroup) -> PodOptions {
        let api = Api::<WatchedJob>::namespaced(self.client.clone(), &group.namespace);
        let read = async { call(api.get_opt(&group.name)).await.ok()??.status };
        let status = self.look_up(read).await.unwrap_or_default();
        let avoided = status.avoided_nodes.iter().map(Avoided::from);
        let avoided = avoided.filter(|it| it.until > now().unix).collect();
        PodOptions { avoided, ..PodOptions::default() }
    }

    /// A large job's pods come in a burst, and share one read.
    async fn limits(&self, namespace: &str) -> Arc<NamespaceLimits> {
        let known = |age| {
            let known = lock(&self.limits).get(namespace).cloned();
            known.filter(|(at, _)| at.elapsed() < age).map(|(_, limits)| limits)
        };
        if let Some(limits) = known(LIMITS_HOLD_FOR) {
            return limits;
        }
        let read = async {
            if let Some(limits) = known(LIMITS_HOLD_FOR) {
                return Some(limits);
            }
            let (client, all) = (|| self.client.clone(), ListParams::default().match_any());
            let (ranges, quotas) =
                (Api::namespaced(client(), namespace), Api::namespaced(client(), namespace));
            let (ranges, quotas) = tokio::join!(call(ranges.list(&all)), call(quotas.list(&all)));
            let limits = Arc::new(NamespaceLimits {
                ranges: ranges.ok()?.items,
                quotas: quotas.ok()?.items,
            });
            let mut cache = lock(&self.limits);
            cache.retain(|_, (at, _)| at.elapsed() < KEEP_LIMITS_FOR);
            cache.insert(namespace.into(), (Instant::now(), limits.clone()));
            Some(limits)
        };
        self.look_up(read).await.or_else(|| known(KEEP_LIMITS_FOR)).unwrap_or_default()
    }

    /// The owner is read only if the job's size matters.
    async fn resources(&self, pod: &Pod, group: &PodGroup) -> Result<ResourceRequirements, String> {
        let limits = self.limits(&group.namespace).await;
        let for_job_of =
            |pods| limits.resources(pod, &self.config.settings.sidecars.resources, pods);
        if for_job_of(0) == for_job_of(u32::MAX) {
            return for_job_of(0);
        }
        let count = async {
            let owner = group.spec.owner.as_ref()?;
            owners::pod_count(
                owner,
                &owners::read(&self.client, &group.namespace, owner).await.ok()??,
            )
        };
        for_job_of(self.look_up(count).await.unwrap_or(LIKELY_MOST_PODS))
    }

    /// Why the cluster would refuse the `watched` pod, if it would take the `original`. Any admission
    /// policy may, so both are tried in a dry run.
    async fn refusal(&self, original: &Pod, watched: &Pod) -> Option<String> {
        let api = Api::namespaced(self.client.clone(), &original.namespace()?);
        let dry_run = PostParams { dry_run: true, ..PostParams::default() };
        let error = call(api.create(&dry_run, watched)).await.err();
        let error = error.filter(|it| matches!(it.code, Some(400 | 403 | 422)))?;
        call(api.create(&dry_run, &unwatched(original.clone(), ""))).await.ok()?;
        Some(error.message)
    }
}

/// A webhook must have no side effects, so the job's task makes the Event from this.
fn unwatched(mut pod: Pod, why: &str) -> Pod {
    pod.annotations_mut().insert(UNWATCHED_ANNOTATION.into(), truncate(why, MAX_REASON));
    pod
}

async fn review(
    State(webhook): State<Arc<Webhook>>,
    Json(review): Json<AdmissionReview<Pod>>,
) -> Result<Json<AdmissionReview<DynamicObject>>, StatusCode> {
    let request: AdmissionRequest<Pod> = review.try_into().map_err(|_| StatusCode::BAD_REQUEST)?;
    let mut response = AdmissionResponse::from(&request);
    let mut pod = request.object.unwrap_or_default();
    pod.metadata.namespace = request.namespace;
    let before = json!(pod);
    let (outcome, changed, warning) = match webhook.admit(&pod).await {
        Ok(None) => ("skipped", None, None),
        Ok(Some((pod, warning))) => ("injected", Some(pod), warning),
        Err(why) => {
            let warning = format!("This pod will not be watched: {why}.");
            ("failed", Some(unwatched(pod, &why)), Some(warning))
        }
    };
    if let Some(pod) = changed {
        let patch = json_patch::diff(&before, &json!(pod));
        response = response.clone().with_patch(patch).unwrap_or(response);
    }
    METERS.admitted(outcome);
    response.warnings = warning.map(|warning| vec![format!("rankwarden: {warning}")]);
    Ok(Json(response.into_review()))
}
