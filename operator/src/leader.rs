//! Which replica leads. Leases give no fencing, so this only keeps leaders from overlapping for long.
//! What makes an overlap harmless is that every decision is written under a resource version.

use std::time::Duration;

use k8s_openapi::api::coordination::v1::Lease;
use kube::Api;
use kube_lease_manager::{LeaseCreateMode, LeaseManagerBuilder, LeaseManagerError};
use tokio::sync::watch;
use tokio::time::{Instant, timeout};

use crate::Config;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Standing {
    #[default]
    Follower,
    Leader,
    /// It led, and has not been able to read the Lease for as long as that lasts. Agents are sent
    /// away, in case another replica has taken over; what is known of the jobs is kept, in case not.
    InDoubt,
}

/// Contends for the Lease and says how this replica stands, until `stop`. Then gives the Lease up.
pub async fn contend(
    client: kube::Client,
    config: &Config,
    standing: watch::Sender<Standing>,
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
                    let holder = lease.spec.and_then(|spec| spec.holder_identity);
                    if holder.as_ref() == Some(&config.pod) {
                        Standing::Leader
                    } else {
                        Standing::Follower
                    }
                }
                _ if *standing.borrow() == Standing::Leader && confirmed.elapsed() > life => {
                    Standing::InDoubt
                }
                _ => *standing.borrow(),
            };
            if standing.send_if_modified(|old| std::mem::replace(old, next) != next) {
                tracing::info!("this replica's standing is now {next:?}");
            }
            let _ = timeout(life / 5, changes.changed()).await;
        }
    };
    tokio::select! {
        () = stop => {}
        never = confirm => never,
    }
    standing.send_replace(Standing::Follower);
    drop(changes);
    let _ = timeout(life / 3, renewal).await;
    Ok(())
}
