//! The `Incident` resources, which outlive jobs. They are never watched or kept in memory: they are
//! read page by page, when a leader takes over and to delete the old ones.

mod record;
mod retention;

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use kube::ResourceExt;
use kube::api::{Api, ListParams, ObjectList, Patch, PatchParams, PostParams};
use serde_json::json;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

pub use self::record::{CulpritDetails, counts_against_node, new};
use crate::api::{Incident, seconds};
use crate::context::Context;
use crate::{CallError, call, now, only};

const PAGE: u32 = 250;
const SWEEP_EVERY: Duration = Duration::from_secs(3600);
const RETRY: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct History {
    /// How many have been created in this term.
    created: AtomicUsize,
    has_grown: Notify,
}

impl History {
    /// Creates the record, or brings it up to date. Details that it lacks stay as they are stored.
    pub async fn save(&self, record: &Incident, context: &Context) -> Result<(), CallError> {
        let namespace = record.namespace().unwrap_or_default();
        let (api, name) = (Api::namespaced(context.client.clone(), &namespace), record.name_any());
        let Some(Incident { spec: stored, .. }) = call(api.get_opt(&name)).await? else {
            call(api.create(&PostParams::default(), record)).await?;
            let slack = context.config.settings.incidents.max_count.div_ceil(20).max(1);
            if (self.created.fetch_add(1, Relaxed) + 1).is_multiple_of(slack) {
                self.has_grown.notify_one();
            }
            return Ok(());
        };
        if stored.incident == record.spec.incident {
            return Ok(());
        }
        // A merge patch keeps what it does not name.
        let mut patch = json!(record);
        patch["spec"]["observed"] = record.spec.incident.observed.into();
        call(api.patch(&name, &PatchParams::default(), &Patch::Merge(patch))).await.map(drop)
    }

    /// Counts the recorded faults against their nodes, and then deletes old records. Never returns.
    pub async fn run(&self, context: &Context) {
        while let Err(error) = count_faults(context).await {
            tracing::warn!("cannot read the recorded incidents: {error}");
            sleep(RETRY).await;
        }
        loop {
            if let Err(error) = sweep(context).await {
                tracing::warn!("cannot delete old incidents: {error}");
            }
            let _ = timeout(SWEEP_EVERY, self.has_grown.notified()).await;
        }
    }
}

async fn count_faults(context: &Context) -> Result<(), CallError> {
    let api = Api::<Incident>::all(context.client.clone());
    let params = ListParams::default().labels(record::COUNTS_LABEL);
    for_each_page(
        params,
        async |params| call(api.list(&params)).await,
        |page| {
            context.quarantines.edit_nodes(|nodes| {
                for Incident { spec, .. } in &page {
                    if let Some((node, program)) =
                        spec.incident.verdict.node.as_ref().zip(spec.program.as_ref())
                    {
                        nodes.note_fault(node, program, seconds(&spec.incident.acted_at));
                    }
                }
            });
        },
    )
    .await
}

async fn sweep(context: &Context) -> Result<(), CallError> {
    let (api, mut stored) =
        (Api::<Incident>::all(context.client.clone()), retention::Stored::new());
    let list = async |params| call(api.list_metadata(&params)).await;
    for_each_page(ListParams::default(), list, |page| {
        for it in page {
            let created = it.creation_timestamp().map_or(0, |time| time.0.as_second());
            stored
                .entry(it.namespace().unwrap_or_default())
                .or_default()
                .push((created, it.name_any()));
        }
    })
    .await?;
    let settings = &context.config.settings.incidents;
    let oldest = (now().unix - settings.max_age.as_secs_f64()) as i64;
    for (namespace, name) in retention::to_delete(stored, oldest, settings.max_count) {
        let api = Api::<Incident>::namespaced(context.client.clone(), &namespace);
        match call(api.delete(&name, &only(None))).await {
            Err(error) if !error.is_missing() => return Err(error),
            _ => {}
        }
    }
    Ok(())
}

async fn for_each_page<T: Clone>(
    params: ListParams,
    list: impl AsyncFn(ListParams) -> Result<ObjectList<T>, CallError>,
    mut take: impl FnMut(Vec<T>),
) -> Result<(), CallError> {
    let mut params = params.limit(PAGE);
    loop {
        let page = list(params.clone()).await?;
        take(page.items);
        match page.metadata.continue_.filter(|token| !token.is_empty()) {
            Some(token) => params = params.continue_token(&token),
            None => return Ok(()),
        }
    }
}
