//! Takes the agents' reports. A token is bound to one pod, and speaks only for that pod's slot.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use k8s_openapi::api::authentication::v1::{TokenReview, TokenReviewSpec};
use kube::api::{Api, PostParams};
use rankwarden_protocol::{Directive, Report};
use rankwarden_transport::{Handler, Refusal};

use crate::pod::{TOKEN_AUDIENCE, TOKEN_LIFE};
use crate::registry::{Registry, lock};

const POD_UID: &str = "authentication.kubernetes.io/pod-uid";
const REVIEW_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Endpoint {
    reviews: Api<TokenReview>,
    registry: Arc<Registry>,
    /// The one token of each pod that passed review, and when. Whether the pod still holds a slot
    /// is checked on every report.
    reviewed: Mutex<HashMap<String, (String, Instant)>>,
}

impl Endpoint {
    pub fn new(client: kube::Client, registry: Arc<Registry>) -> Self {
        Self { reviews: Api::all(client), registry, reviewed: Mutex::default() }
    }

    async fn review(&self, token: &str) -> Result<String, Refusal> {
        let spec = TokenReviewSpec {
            token: Some(token.into()),
            audiences: Some(vec![TOKEN_AUDIENCE.into()]),
        };
        let request = TokenReview { spec, ..TokenReview::default() };
        let review = tokio::time::timeout(
            REVIEW_TIMEOUT,
            self.reviews.create(&PostParams::default(), &request),
        )
        .await;
        let review = review.map_err(|_| Refusal::Unavailable)?.map_err(|error| {
            tracing::warn!("cannot review a token: {error}");
            Refusal::Unavailable
        })?;
        let valid = review.status.filter(|status| {
            status.authenticated == Some(true)
                && status.audiences.iter().flatten().any(|a| a == TOKEN_AUDIENCE)
        });
        valid
            .and_then(|status| status.user?.extra?.remove(POD_UID)?.pop())
            .ok_or(Refusal::Unauthenticated)
    }
}

impl Handler for Endpoint {
    /// A pod's UID.
    type Sender = String;

    async fn authenticate(&self, token: &str) -> Result<String, Refusal> {
        let known =
            lock(&self.reviewed).get(token).filter(|(_, at)| at.elapsed() < TOKEN_LIFE).cloned();
        if let Some((pod, _)) = known {
            return Ok(pod);
        }
        let pod = self.review(token).await?;
        self.registry.job_of(&pod).ok_or(Refusal::Forbidden)?;
        let mut reviewed = lock(&self.reviewed);
        reviewed.retain(|_, (other, at)| *other != pod && at.elapsed() < TOKEN_LIFE);
        reviewed.insert(token.into(), (pod.clone(), Instant::now()));
        Ok(pod)
    }

    fn report(&self, pod: String, report: Report) -> Result<Directive, Refusal> {
        self.registry
            .job_of(&pod)
            .and_then(|job| job.report(&pod, report))
            .ok_or(Refusal::Forbidden)
    }
}
