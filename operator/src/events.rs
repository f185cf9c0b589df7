//! Events. An Event's name is derived from its content, so that it can be published again after
//! a change of leader and still appears once.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use k8s_openapi::api::core::v1::ObjectReference;
use k8s_openapi::api::events::v1::Event;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::api::{Api, ObjectMeta, PostParams};
use rankwarden_protocol::truncate;

use crate::{CallError, call};

/// The API server's limit is 1,024 bytes.
const MAX_NOTE: usize = 1000;
/// The pauses between the tries at one Event.
const PAUSES: [Duration; 3] =
    [Duration::from_millis(100), Duration::from_secs(2), Duration::from_secs(30)];

#[derive(Clone, Debug, PartialEq)]
pub struct EventSpec {
    pub is_warning: bool,
    pub reason: String,
    /// Distinguishes it from others with the same reason.
    pub key: String,
    pub note: String,
}

impl EventSpec {
    pub fn normal(reason: &str, key: impl ToString, note: impl Into<String>) -> Self {
        Self { is_warning: false, reason: reason.into(), key: key.to_string(), note: note.into() }
    }

    pub fn warning(reason: &str, key: impl ToString, note: impl Into<String>) -> Self {
        Self { is_warning: true, ..Self::normal(reason, key, note) }
    }

    pub fn id(&self) -> u64 {
        hash((&self.reason, &self.key))
    }

    /// Logs it and creates its Event. Returns after the first try, and retries in the background.
    pub async fn publish(self, client: kube::Client, about: ObjectReference) {
        let name = about.name.clone().unwrap_or_default();
        let namespace = about.namespace.clone();
        let stem = name[..name.floor_char_boundary(200)].trim_end_matches(['.', '-']);
        let event_name = format!("{stem}.{:x}", hash((self.id(), &about.uid)));
        let event = Event {
            metadata: ObjectMeta { name: Some(event_name), ..ObjectMeta::default() },
            type_: Some(if self.is_warning { "Warning" } else { "Normal" }.into()),
            reason: Some(self.reason.clone()),
            note: Some(truncate(&self.note, MAX_NOTE)),
            action: Some("Coordinate".into()),
            event_time: Some(MicroTime(jiff::Timestamp::now())),
            reporting_controller: Some("rankwarden".into()),
            reporting_instance: Some("rankwarden".into()),
            regarding: Some(about),
            ..Event::default()
        };
        let events = Api::namespaced(client, namespace.as_deref().unwrap_or("default"));
        let create = move || {
            let (events, event) = (events.clone(), event.clone());
            async move { call(events.create(&PostParams::default(), &event)).await.map(drop) }
        };
        let first = create().await;
        tokio::spawn(async move {
            let Self { reason, note, .. } = self;
            match persist(first, &PAUSES, create).await {
                Ok(()) => tracing::info!(name, namespace, reason, note),
                Err(error) if error.code == Some(409) => {}
                Err(error) => tracing::warn!(name, note, "cannot publish an Event: {error}"),
            }
        });
    }
}

/// Tries `again` after each pause, for as long as the `outcome` is a failure that may pass.
async fn persist<F: Future<Output = Result<(), CallError>>>(
    mut outcome: Result<(), CallError>,
    pauses: &[Duration],
    mut again: impl FnMut() -> F,
) -> Result<(), CallError> {
    for pause in pauses {
        if !outcome.as_ref().is_err_and(CallError::may_pass) {
            break;
        }
        tokio::time::sleep(*pause).await;
        outcome = again().await;
    }
    outcome
}

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn only_a_failure_that_may_pass_is_tried_again() {
        let (made, lost, busy, known) = (Ok(()), Err(None), Err(Some(503)), Err(Some(409)));
        for (case, answers, want) in [
            ("made at once", [made, lost, lost, lost], (made, 1)),
            ("a closed connection", [lost, busy, made, lost], (made, 3)),
            ("made, but not answered", [lost, known, made, made], (known, 2)),
            ("the pauses run out", [busy, lost, busy, made], (busy, 3)),
        ] {
            let mut tries = 0;
            let mut answer = || {
                tries += 1;
                answers[tries - 1].map_err(|code| CallError { code, message: String::new() })
            };
            let (first, pauses) = (answer(), [Duration::ZERO; 2]);
            let outcome = persist(first, &pauses, || std::future::ready(answer())).await;
            assert_eq!((outcome.map_err(|error| error.code), tries), want, "{case}");
        }
    }
}
