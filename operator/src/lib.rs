//! The operator: gives each `NcclJob` its pods and a coordinator.
//!
//! ```text
//! API server ──watches──▶ registry ──▶ one task for each job ──▶ status, pods, Events
//! agents ──reports──▶ endpoint ──▶ that job's coordinator ──▶ directives
//! ```
//!
//! It blames nobody. It stores what the coordinator decides, and then carries it out.

mod api;
mod certificate;
mod crd;
mod endpoint;
mod job;
mod pod;
mod registry;
mod roster;
mod status;

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::sync::Arc;

pub use crd::crd_yaml;

use crate::registry::Registry;

/// How the operator is installed.
#[derive(Clone, Debug)]
pub struct Config {
    /// The namespace that it runs in.
    pub namespace: String,
    /// The name of its Service, on port 443, and of the Secret that holds its certificate.
    pub name: String,
    /// The port that it listens on.
    pub port: u16,
    /// The image of the containers that it adds to pods.
    pub image: String,
    /// Their pull policy.
    pub image_pull_policy: String,
}

/// Why the operator could not start, or stopped.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// There is no usable kubeconfig or service account.
    #[error("cannot reach the Kubernetes API")]
    Client(#[source] Box<kube::Error>),
    /// The Secret for the certificate could not be read or written.
    #[error("cannot use the Secret {0}, which the Helm chart creates")]
    Secret(String, #[source] Box<kube::Error>),
    /// No certificate could be made.
    #[error("cannot make a certificate")]
    Certificate(#[from] rcgen::Error),
    /// The endpoint failed.
    #[error("cannot serve the sidecars' endpoint")]
    Serve(#[from] std::io::Error),
}

/// What every job's task needs.
struct Context {
    client: kube::Client,
    sidecars: pod::Sidecars,
}

/// Runs until it fails.
pub async fn run(config: Config) -> Result<(), Error> {
    rankwarden_transport::use_ring();
    let client = kube::Client::try_default().await.map_err(|error| Error::Client(error.into()))?;
    let host = format!("{}.{}.svc", config.name, config.namespace);
    let identity = certificate::load_or_make(&client, &config, &host).await?;
    let sidecars = pod::Sidecars {
        image: config.image,
        image_pull_policy: config.image_pull_policy,
        operator_url: format!("https://{host}"),
        authority: String::from_utf8_lossy(&identity.certificate).into_owned(),
    };
    let registry = Arc::new(Registry::default());
    let context = Arc::new(Context { client: client.clone(), sidecars });
    let serve = async {
        // Until the jobs are known, an agent would be told that it belongs to none.
        registry.synced().await;
        let any = [
            SocketAddr::from((Ipv6Addr::UNSPECIFIED, config.port)),
            (Ipv4Addr::UNSPECIFIED, config.port).into(),
        ];
        let listener = TcpListener::bind(&any[..])?;
        tracing::info!("serving on port {}", config.port);
        rankwarden_transport::serve(
            listener,
            identity,
            endpoint::Endpoint::new(client, registry.clone()),
        )
        .await
    };
    tokio::select! {
        () = registry.follow(context) => Ok(()),
        result = serve => Ok(result?),
    }
}
