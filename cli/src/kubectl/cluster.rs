//! The API server, found as kubectl finds it, and its errors in words.

use std::env;
use std::error::Error;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use kube::config::{Config, KubeConfigOptions, Kubeconfig};
use rankwarden_operator::CallError;
use rankwarden_protocol::format_duration;
use tokio::time::{Instant, sleep, timeout};

use super::args::Connection;
use crate::output::say;

pub const NOT_INSTALLED: &str = "rankwarden's Helm chart is not installed in this cluster";
/// A wait that takes longer says what it is for.
const LONG_WAIT: Duration = Duration::from_secs(10);

pub struct Cluster {
    pub client: kube::Client,
    pub namespace: String,
    pub request_timeout: Duration,
    url: String,
}

/// The result of one poll.
pub enum WaitState<T> {
    Done(T),
    /// With what is waited for.
    Pending(String),
}

impl Cluster {
    pub async fn connect(flags: &Connection) -> anyhow::Result<Self> {
        let Connection { context, cluster, user, .. } = flags;
        let options = KubeConfigOptions {
            context: context.clone(),
            cluster: cluster.clone(),
            user: user.clone(),
        };
        let mut config = match kubeconfig(flags)? {
            Some(file) => Config::from_custom_kubeconfig(file, &options)
                .await
                .map_err(|error| anyhow!("cannot use the kubeconfig: {error}"))?,
            None if context.is_some() => bail!("there is no kubeconfig to take the context from"),
            None => Config::incluster().ok().context(
                "found no cluster: there is no kubeconfig in KUBECONFIG or ~/.kube/config, and \
                 this is not a pod with a service account",
            )?,
        };
        let auth = &mut config.auth_info;
        auth.impersonate = flags.as_user.clone().or(auth.impersonate.take());
        auth.impersonate_uid = flags.as_uid.clone().or(auth.impersonate_uid.take());
        if !flags.as_group.is_empty() {
            auth.impersonate_groups = Some(flags.as_group.clone());
        }
        // Its retries would hide an operator that is down behind minutes of silence.
        config.default_retry = false;
        let url = config.cluster_url.to_string().trim_end_matches('/').to_owned();
        let namespace = flags.namespace.clone().unwrap_or(config.default_namespace.clone());
        let client =
            config.try_into().map_err(|error| anyhow!("cannot log in to {url}: {error}"))?;
        Ok(Self { client, namespace, request_timeout: flags.request_timeout, url })
    }

    /// The namespace to look in, unless that is every one.
    pub fn scope(&self, all_namespaces: bool) -> Option<&str> {
        (!all_namespaces).then_some(&self.namespace)
    }

    pub async fn call<T>(
        &self,
        request: impl Future<Output = kube::Result<T>>,
    ) -> Result<T, CallError> {
        let Ok(result) = timeout(self.request_timeout, request).await else {
            let limit = format_duration(self.request_timeout);
            let message = format!("{} did not answer within {limit}", self.url);
            return Err(CallError { code: None, message });
        };
        result.map_err(|error| self.explain(&error))
    }

    pub fn explain(&self, error: &kube::Error) -> CallError {
        let kube::Error::Api(status) = error else {
            let causes = std::iter::successors(Some(error as &dyn Error), |&it| it.source());
            let root = causes.last().unwrap_or(error);
            return CallError { code: None, message: format!("cannot reach {}: {root}", self.url) };
        };
        let message = match status.code {
            401 => format!("{} does not accept your credentials; log in again", self.url),
            _ => status.message.clone(),
        };
        CallError { code: Some(status.code), message }
    }
}

/// What kubectl would read: one file, or those of a list that exist.
pub fn kubeconfig(flags: &Connection) -> anyhow::Result<Option<Kubeconfig>> {
    let mut paths: Vec<PathBuf> = match env::var_os("KUBECONFIG").filter(|it| !it.is_empty()) {
        Some(list) => env::split_paths(&list).collect(),
        None => env::home_dir().map(|home| home.join(".kube/config")).into_iter().collect(),
    };
    paths.retain(|path| path.exists());
    let mut merged = None::<Kubeconfig>;
    for path in flags.kubeconfig.clone().map_or(paths, |path| vec![path]) {
        let next = Kubeconfig::read_from(&path).and_then(|it| merged.unwrap_or_default().merge(it));
        merged = Some(next.map_err(|error| {
            // The parser goes on to quote the file, which holds credentials.
            let error = error.to_string();
            anyhow!("cannot use {}: {}", path.display(), error.lines().next().unwrap_or_default())
        })?);
    }
    Ok(merged)
}

/// Polls, which needs no permission to watch and survives an API server's restart.
pub async fn until<T>(
    limit: Duration,
    mut look: impl AsyncFnMut() -> anyhow::Result<WaitState<T>>,
) -> anyhow::Result<T> {
    let (began, mut told) = (Instant::now(), String::new());
    loop {
        let awaited = match look().await {
            Ok(WaitState::Done(result)) => return Ok(result),
            Ok(WaitState::Pending(awaited)) => awaited,
            Err(error) if error.downcast_ref().is_some_and(CallError::may_pass) => {
                format!("the API server ({error})")
            }
            Err(error) => return Err(error),
        };
        let waited = began.elapsed();
        if waited >= limit {
            let limit = format_duration(limit);
            bail!("gave up after {limit} of waiting for {awaited}; the request is still pending");
        }
        if waited > LONG_WAIT && told != awaited {
            say(&format!("waiting for {awaited}"));
            told = awaited;
        }
        sleep(Duration::from_millis(if waited > LONG_WAIT { 1000 } else { 200 })).await;
    }
}
