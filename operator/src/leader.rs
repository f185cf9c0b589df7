//! Which replica leads. Leases give no fencing, so this only keeps leaders from overlapping for long.
//! What makes an overlap harmless is that every decision is written under a resource version.

use std::time::Duration;

use k8s_openapi::api::coordination::v1::Lease;
use kube::Api;
use kube_lease_manager::{LeaseCreateMode, LeaseManagerBuilder, LeaseManagerError};
use tokio::sync::watch;
use tokio::time::{Instant, timeout};

use crate::Config;

/// Contends for the Lease and says whether this replica leads, until `stop`. Then gives the Lease up.
pub async fn contend(
    client: kube::Client,
    config: &Config,
    leads: watch::Sender<bool>,
    stop: impl Future<Output = ()>,
) -> Result<(), LeaseManagerError> {
    let seconds = config.settings.lease_seconds;
    let manager = LeaseManagerBuilder::new(client.clone(), &config.name)
        .with_namespace(&config.namespace)
        .with_identity(&config.pod)
        .with_duration(seconds)
        .with_grace(seconds * 2 / 3)
        .with_create_mode(LeaseCreateMode::UseExistent);
    let (mut changes, renewal) = manager.build().await?.watch().await;
    // The manager goes on believing in a Lease that it cannot renew, so the Lease itself is asked.
    let (leases, life) =
        (Api::<Lease>::namespaced(client, &config.namespace), Duration::from_secs(seconds));
    let confirm = async {
        let mut confirmed = Instant::now();
        loop {
            let next = match timeout(life / 3, leases.get(&config.name)).await {
                Ok(Ok(lease)) => {
                    confirmed = Instant::now();
                    lease.spec.and_then(|spec| spec.holder_identity).as_ref() == Some(&config.pod)
                }
                _ => *leads.borrow() && confirmed.elapsed() <= life,
            };
            if leads.send_if_modified(|old| std::mem::replace(old, next) != next) {
                tracing::info!("this replica now {}", if next { "leads" } else { "stands by" });
            }
            let _ = timeout(life / 5, changes.changed()).await;
        }
    };
    tokio::select! {
        () = stop => {}
        never = confirm => never,
    }
    leads.send_replace(false);
    drop(changes);
    let _ = timeout(life / 3, renewal).await;
    Ok(())
}
