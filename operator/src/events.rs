//! Events. Each has a name that follows from what it tells, so that it can be published again after
//! a change of leader and still appears once.

use std::hash::{DefaultHasher, Hash, Hasher};

use k8s_openapi::api::core::v1::ObjectReference;
use k8s_openapi::api::events::v1::Event;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::api::{Api, ObjectMeta, PostParams};
use rankwarden_protocol::truncate;

/// The API server's limit is 1,024 bytes.
const MAX_NOTE: usize = 1000;

#[derive(Clone, Debug, PartialEq)]
pub struct Notice {
    pub is_warning: bool,
    pub reason: String,
    /// Tells this notice from others with the same reason.
    pub key: String,
    pub note: String,
}

impl Notice {
    pub fn normal(reason: &str, key: impl ToString, note: impl Into<String>) -> Self {
        Self { is_warning: false, reason: reason.into(), key: key.to_string(), note: note.into() }
    }

    pub fn warning(reason: &str, key: impl ToString, note: impl Into<String>) -> Self {
        Self { is_warning: true, ..Self::normal(reason, key, note) }
    }

    pub fn id(&self) -> u64 {
        hash((&self.reason, &self.key))
    }

    /// Logs it and makes an Event of it. A failure is only logged.
    pub async fn publish(self, client: kube::Client, about: ObjectReference) {
        let name = about.name.clone().unwrap_or_default();
        let namespace = about.namespace.clone();
        let stem = name[..name.floor_char_boundary(200)].trim_end_matches(['.', '-']);
        let event = Event {
            metadata: ObjectMeta {
                name: Some(format!("{stem}.{:x}", hash((self.id(), &about.uid)))),
                ..ObjectMeta::default()
            },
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
        match crate::call(events.create(&PostParams::default(), &event)).await {
            Ok(_) => tracing::info!(name, namespace, reason = self.reason, note = self.note),
            Err(error) if error.code == Some(409) => {}
            Err(error) => {
                tracing::warn!(name, note = self.note, "cannot publish an Event: {error}")
            }
        }
    }
}

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}
