//! The operator: gives each `NcclJob` its pods, each job a coordinator, and keeps bad nodes out of service.
//!
//! ```text
//! API server ──watches──▶ registry ──▶ one task for each job ──▶ status, pods, Events, evidence
//!                                         │ blames        ▲
//!                 taints, probes ◀── quarantine           └── endpoint ◀──reports── agents
//! ```
//!
//! It diagnoses nothing. It stores what the coordinator decides, and then carries it out.

pub mod api;
mod attach;
mod calls;
mod certificate;
mod config;
mod context;
mod endpoint;
mod events;
mod evidence;
mod history;
mod job;
mod kueue;
mod leader;
mod meters;
mod monitor;
mod nodes;
mod owners;
mod pod;
mod profile;
mod quarantine;
mod quoting;
mod registry;
mod settings;
pub mod upkeep;
mod watch;

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::pin::pin;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::{Instant, SystemTime};

use kube_lease_manager::LeaseManagerError;
use rankwarden_coordinator::Now;
use tokio::sync::watch::{Receiver, channel};

pub use crate::api::crds;
use crate::attach::webhook::Webhook;
pub use crate::calls::CallError;
use crate::calls::{call, only};
pub use crate::config::Config;
use crate::context::Context;
use crate::endpoint::Endpoint;
use crate::evidence::{EvidenceSink, Handover};
pub use crate::evidence::{export, wire};
use crate::monitor::Monitor;
pub use crate::nodes::QUARANTINED;
pub use crate::owners::short_names;
use crate::quarantine::QuarantineController;
use crate::registry::Registry;
pub use crate::settings::Settings;

/// Why the operator could not start, or stopped.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// There is no usable kubeconfig or service account.
    #[error("cannot reach the Kubernetes API")]
    Client(#[source] Box<kube::Error>),
    /// The Lease could not be read.
    #[error("cannot use the Lease, which the Helm chart creates")]
    Lease(#[source] Box<LeaseManagerError>),
    /// The sink is set up wrongly.
    #[error("cannot open the evidence storage (see the Helm values under evidence)")]
    EvidenceSink(#[source] Box<evidence::SinkError>),
    /// The endpoint failed.
    #[error("cannot serve the sidecars' endpoint")]
    Serve(#[from] std::io::Error),
}

/// Runs until it fails, or until `stop`.
pub async fn run(config: Config, stop: impl Future<Output = ()>) -> Result<(), Error> {
    rankwarden_transport::use_ring();
    // The redactor's patterns are compiled on first use, which would hold up the watch on nodes.
    quoting::quote("");
    let client = kube::Client::try_default().await.map_err(|error| Error::Client(error.into()))?;
    let sink = EvidenceSink::open(&config.settings.evidence, &config.volume, &config.pod);
    let (config, sink) =
        (Arc::new(config), Arc::new(sink.map_err(|error| Error::EvidenceSink(error.into()))?));
    let (mut source, mut stop) =
        (certificate::CertificateSource::new(client.clone(), &config), pin!(stop));
    let first = tokio::select! {
        first = source.next() => first,
        () = &mut stop => return Ok(()),
    };
    let ((new_identity, identities), (new_credentials, credentials)) =
        (channel(first.identity.clone()), channel(first));
    let (listener, monitor) = (listen(config.port)?, Arc::new(Monitor::new(&config)?));
    let endpoint = Arc::new(Endpoint::new(client.clone()));
    let webhook = Webhook::new(client.clone(), config.clone(), credentials.clone());
    let handover = Handover::new(sink.clone(), credentials.clone());
    let routes = evidence::routes(client.clone(), sink.clone());
    let routes = routes.merge(webhook.routes()).merge(handover.routes());
    // Before this replica is ready, so that the first pod after an install gets its agent.
    let is_trusted = webhook.be_trusted().await;
    tracing::info!("serving on port {}", config.port);
    let context = || Context {
        client: client.clone(),
        config: config.clone(),
        credentials: credentials.clone(),
        sink: sink.clone(),
        monitor: monitor.clone(),
        quarantines: Arc::new(QuarantineController::new(client.clone(), config.clone())),
        history: Default::default(),
        pods_seen: Default::default(),
    };
    let (set_leads, leads) = channel(false);
    let chores = async {
        tokio::join!(
            lead(leads, &endpoint, context),
            endpoint.tidy(),
            // A replica that stands by still has the bundles of its last term.
            sink.sweep(),
            webhook.stay_trusted(is_trusted),
            source.renew(new_credentials, new_identity)
        )
    };
    let until_stopped = async {
        leader::contend(client.clone(), &config, set_leads, stop).await?;
        handover.leave(client.clone(), &config).await;
        Ok(())
    };
    tokio::select! {
        result = until_stopped => result.map_err(|error: LeaseManagerError| Error::Lease(error.into())),
        result = rankwarden_transport::serve(listener, identities, endpoint.clone(), routes) => Ok(result?),
        result = monitor.run() => Ok(result?),
        _ = chores => Ok(()),
    }
}

/// Runs the jobs in each term as leader. Every term starts from what is stored.
async fn lead(mut leads: Receiver<bool>, endpoint: &Endpoint, context: impl Fn() -> Context) {
    while leads.wait_for(|leads| *leads).await.is_ok() {
        let (registry, context) = (Arc::new(Registry::default()), Arc::new(context()));
        let Context { monitor, quarantines, pods_seen, .. } = &*context;
        let answer = async {
            tokio::join!(pods_seen.synced(), quarantines.nodes_seen.synced());
            monitor.lead(Some(quarantines));
            // Until the jobs are known, an agent would be told that it belongs to none.
            registry.owned.jobs_seen.synced().await;
            *lock(&endpoint.registry) = Some(registry.clone());
        };
        tokio::select! {
            _ = async { tokio::join!(registry.run(&context), answer) } => {}
            _ = leads.wait_for(|leads| !leads) => {}
        }
        *lock(&endpoint.registry) = None;
        drop(registry);
        monitor.lead(None);
    }
}

/// On IPv6 and IPv4, or on IPv4 alone where the host has no IPv6.
fn listen(port: u16) -> std::io::Result<TcpListener> {
    let any: [SocketAddr; 2] =
        [(Ipv6Addr::UNSPECIFIED, port).into(), (Ipv4Addr::UNSPECIFIED, port).into()];
    TcpListener::bind(&any[..])
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn now() -> Now {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    Now {
        monotonic: START.elapsed(),
        unix: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64(),
    }
}
