//! Takes the agents' requests. A token is bound to one pod, and is valid only for that pod's slot.

use std::collections::HashMap;
use std::net::IpAddr;
use std::num::NonZeroU32;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use governor::{DefaultKeyedRateLimiter, Quota, RateLimiter};
use k8s_openapi::api::authentication::v1::{TokenReview, TokenReviewSpec};
use kube::api::{Api, PostParams};
use rankwarden_protocol::{BundleId, Directive, Report};
use rankwarden_transport::{Bytes, Caller, Handler, Refusal, is_same_token};
use tokio::sync::Semaphore;

use crate::meters::METERS;
use crate::pod::{TOKEN_AUDIENCE, TOKEN_LIFE};
use crate::registry::{AnyJob, Registry};
use crate::{call, lock};

const POD_UID: &str = "authentication.kubernetes.io/pod-uid";
/// A pod may send this many requests a second, and four seconds' worth at once. A report counts as
/// one more for each `UNIT` of its size.
const RATE: u32 = 25;
const UNIT: usize = 256 << 10;
const PARALLEL_REVIEWS: usize = 32;
const TIDY_EVERY: Duration = Duration::from_secs(60);

pub struct Endpoint {
    /// Set while this replica leads, and knows the jobs.
    pub registry: Mutex<Option<Arc<Registry>>>,
    reviews: Api<TokenReview>,
    /// The one token of each pod that passed review, and when. Whether the pod still holds a slot
    /// is checked on every request.
    reviewed: Mutex<HashMap<String, (String, Instant)>>,
    reviewing: Semaphore,
    /// By the pod that a token claims and by its sender, so that a forger cannot lock that pod out.
    review_rate: DefaultKeyedRateLimiter<(String, IpAddr)>,
    request_rate: DefaultKeyedRateLimiter<String>,
}

pub struct Sender {
    pod: String,
    job: AnyJob,
}

impl Endpoint {
    pub fn new(client: kube::Client) -> Self {
        let quota = |rate, burst| Quota::per_second(count(rate)).allow_burst(count(burst));
        Self {
            registry: Mutex::default(),
            reviews: Api::all(client),
            reviewed: Mutex::default(),
            reviewing: Semaphore::new(PARALLEL_REVIEWS),
            review_rate: RateLimiter::keyed(quota(1, 5)),
            request_rate: RateLimiter::keyed(quota(RATE, 4 * RATE)),
        }
    }

    /// Forgets the pods that have stopped asking. Never returns.
    pub async fn tidy(&self) {
        loop {
            tokio::time::sleep(TIDY_EVERY).await;
            lock(&self.reviewed).retain(|_, (_, at)| at.elapsed() < TOKEN_LIFE);
            self.review_rate.retain_recent();
            self.request_rate.retain_recent();
        }
    }

    async fn admit(&self, caller: Caller<'_>) -> Result<Sender, Refusal> {
        let registry = lock(&self.registry).clone().ok_or(Refusal::NotLeader)?;
        // What does not even claim to be one of our pods costs the API server nothing.
        let pod = claimed_pod(caller.token).ok_or(Refusal::Unauthenticated)?;
        let job = registry.job_of(&pod)?;
        // A review takes time, and must not keep the jobs' tasks running after the term has ended.
        drop(registry);
        let is_known = |(token, at): &(String, Instant)| {
            is_same_token(token, caller.token) && at.elapsed() < TOKEN_LIFE
        };
        if !lock(&self.reviewed).get(&pod).is_some_and(is_known) {
            self.review(&caller, &pod).await?;
        }
        let cost = count(1 + (caller.report_bytes / UNIT) as u32);
        match self.request_rate.check_key_n(&pod, cost) {
            Ok(Ok(())) => Ok(Sender { pod, job }),
            _ => Err(Refusal::TooOften),
        }
    }

    async fn review(&self, caller: &Caller<'_>, pod: &str) -> Result<(), Refusal> {
        self.review_rate.check_key(&(pod.into(), caller.address)).map_err(|_| Refusal::TooOften)?;
        let _permit = self.reviewing.acquire().await;
        let spec = TokenReviewSpec {
            token: Some(caller.token.into()),
            audiences: Some(vec![TOKEN_AUDIENCE.into()]),
        };
        let request = TokenReview { spec, ..TokenReview::default() };
        let review =
            call(self.reviews.create(&PostParams::default(), &request)).await.map_err(|error| {
                tracing::warn!("cannot review a token: {error}");
                Refusal::Unavailable("the token cannot be checked at present".into())
            })?;
        let valid = review.status.filter(|status| {
            status.authenticated == Some(true)
                && status.audiences.iter().flatten().any(|it| it == TOKEN_AUDIENCE)
        });
        let bound = valid.and_then(|status| status.user?.extra?.remove(POD_UID)?.pop());
        bound.filter(|bound| bound == pod).ok_or(Refusal::Unauthenticated)?;
        lock(&self.reviewed).insert(pod.into(), (caller.token.into(), Instant::now()));
        Ok(())
    }
}

impl Handler for Endpoint {
    type Sender = Sender;

    async fn authenticate(&self, caller: Caller<'_>) -> Result<Sender, Refusal> {
        self.admit(caller).await.inspect_err(|refusal| METERS.count_report(Some(refusal)))
    }

    async fn report(&self, sender: Sender, report: Report) -> Result<Directive, Refusal> {
        let Sender { pod, job } = sender;
        let answer = match &job {
            AnyJob::Owned(job) => job.report(&pod, report),
            AnyJob::Attached(job) => job.report(&pod, report),
        };
        METERS.count_report(answer.as_ref().err());
        match job {
            AnyJob::Owned(job) => Ok(job.next_order(&pod, answer?).await),
            AnyJob::Attached(_) => answer,
        }
    }

    async fn evidence(
        &self,
        sender: Sender,
        bundle: BundleId,
        archive: impl Future<Output = Result<Bytes, Refusal>> + Send,
    ) -> Result<(), Refusal> {
        match sender.job {
            AnyJob::Owned(job) => job.upload(&sender.pod, bundle, archive).await,
            AnyJob::Attached(job) => job.upload(&sender.pod, bundle, archive).await,
        }
    }
}

/// The UID of the pod that a token says it is bound to. Nothing is verified here.
fn claimed_pod(token: &str) -> Option<String> {
    let claims = BASE64_URL_SAFE_NO_PAD.decode(token.split('.').nth(1)?).ok()?;
    let claims: serde_json::Value = serde_json::from_slice(&claims).ok()?;
    Some(claims["kubernetes.io"]["pod"]["uid"].as_str()?.into())
}

fn count(number: u32) -> NonZeroU32 {
    NonZeroU32::new(number).unwrap_or(NonZeroU32::MIN)
}
