//! The admission webhook. Every replica serves it, and it refuses no pod.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{DefaultBodyLimit, State};
use axum::http::StatusCode;
use axum::routing::post;
use axum::{Json, Router};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use k8s_openapi::api::admissionregistration::v1::MutatingWebhookConfiguration;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use kube::api::{Api, DynamicObject, Patch, PatchParams};
use kube::core::admission::{AdmissionRequest, AdmissionResponse, AdmissionReview};
use rankwarden_coordinator::Avoided;
use serde_json::json;
use tokio::sync::{Semaphore, watch};
use tokio::time::{sleep, timeout};

use super::{PodGroup, WatchOptions};
use crate::api::{WATCH_LABEL, WatchedJob};
use crate::certificate::Credentials;
use crate::meters::METERS;
use crate::pod::{self, JOB_LABEL, PodOptions, Sidecars};
use crate::{CallError, Config, call, now};

/// The API server's own limit on a request.
const MAX_BYTES: usize = 3 << 20;
/// A pod waits no longer than this for the list of nodes that its job avoids.
const LOOK_UP_WITHIN: Duration = Duration::from_secs(1);
/// Anyone in the cluster can call the webhook, and must not get to keep the API server busy.
const PARALLEL_LOOK_UPS: usize = 8;
const CHECK_TRUST_EVERY: Duration = Duration::from_secs(30);

pub struct Webhook {
    client: kube::Client,
    config: Arc<Config>,
    credentials: watch::Receiver<Credentials>,
    look_ups: Semaphore,
}

impl Webhook {
    pub fn new(
        client: kube::Client,
        config: Arc<Config>,
        credentials: watch::Receiver<Credentials>,
    ) -> Arc<Self> {
        Arc::new(Self { client, config, credentials, look_ups: Semaphore::new(PARALLEL_LOOK_UPS) })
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
    async fn admit(&self, mut pod: Pod) -> Result<Option<(Pod, Option<String>)>, String> {
        let (settings, label) = (&self.config.settings, pod.labels().get(WATCH_LABEL));
        let has_agent =
            pod.spec.as_ref().is_some_and(pod::has_agent) || pod.labels().contains_key(JOB_LABEL);
        if !settings.attach.enabled || has_agent || label.is_none_or(|it| it == "off") {
            return Ok(None);
        }
        let options = WatchOptions::of(&pod, &settings.quarantine.gpu_resource);
        let options =
            options.ok_or(format!("the label {WATCH_LABEL} must be observe, enforce or off"))?;
        let pod_options = match options.enforce {
            true => Some(self.pod_options(&PodGroup::of(&pod, options.pods_per_group)).await),
            false => None,
        };
        let authority = self.credentials.borrow().authority.clone();
        let sidecars = Sidecars { config: &self.config, authority };
        pod::inject(&mut pod, options.trainer, &sidecars, pod_options.as_ref())?;
        Ok(Some((pod, options.annotation_error)))
    }

    /// Nobody would replace a pod that waits for a node, so avoiding one is only ever a preference.
    async fn pod_options(&self, group: &PodGroup) -> PodOptions {
        let look_up = async {
            let _permit = self.look_ups.acquire().await;
            let api = Api::<WatchedJob>::namespaced(self.client.clone(), &group.namespace);
            call(api.get_opt(&group.name)).await.ok()??.status
        };
        let status = timeout(LOOK_UP_WITHIN, look_up).await.ok().flatten().unwrap_or_default();
        let avoided =
            status.avoided_nodes.iter().map(|it| Avoided { is_required: false, ..it.into() });
        let avoided = avoided.filter(|it| it.until > now().unix).collect();
        PodOptions { avoided, ..PodOptions::default() }
    }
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
    let (outcome, warning) = match webhook.admit(pod).await {
        Ok(None) => ("skipped", None),
        Ok(Some((pod, warning))) => {
            let patch = json_patch::diff(&before, &json!(pod));
            response = response.clone().with_patch(patch).unwrap_or(response);
            ("injected", warning)
        }
        Err(why) => ("failed", Some(format!("This pod will not be watched: {why}."))),
    };
    METERS.admitted(outcome);
    response.warnings = warning.map(|warning| vec![format!("rankwarden: {warning}")]);
    Ok(Json(response.into_review()))
}
