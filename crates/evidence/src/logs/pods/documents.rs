//! Pods in JSON and YAML: one pod or a list, in any number of documents.
//!
//! Each object is reduced to its [`Pod`] as soon as it has been read.

use serde::de::value::MapAccessDeserializer;
use serde::de::{Deserialize, Deserializer, Error, MapAccess, SeqAccess};
use serde_saphyr::MergeKeyPolicy;
use serde_saphyr::granit_parser::{Event, Parser};

use super::object::Object;
use super::{MAX_PODS, Pod, PodList};
use crate::logs::LogError;
use crate::logs::input::lenient::{self, Lenient};

/// The most bytes of text that YAML's anchors may hold, and the most values that aliases may repeat.
const MAX_ANCHORED_BYTES: usize = 1 << 20;
const MAX_REPEATED_VALUES: usize = 1 << 16;
const MAX_DEPTH: usize = 64;

/// The pods in an object or in a list of objects.
#[derive(Default)]
pub struct Pods(Vec<Pod>);

impl PodList {
    /// `None` if the text holds no pod.
    pub fn from_json(file: &str, text: &str) -> Result<Option<Self>, LogError> {
        let mut pods = Pods::default();
        for document in serde_json::Deserializer::from_str(text).into_iter() {
            pods.add::<serde_json::Error>(document?)?;
        }
        Ok(Self::new(file, pods.0))
    }

    /// `None` if the text holds no pod.
    pub fn from_yaml(file: &str, text: &str) -> Result<Option<Self>, LogError> {
        check_keys(text)?;
        let mut options = serde_saphyr::options! {
            budget: serde_saphyr::budget! {
                max_events: usize::MAX,
                max_nodes: usize::MAX,
                max_total_scalar_bytes: text.len() + MAX_ANCHORED_BYTES,
                max_depth: MAX_DEPTH,
                max_documents: MAX_PODS,
                max_recorded_anchor_bytes: MAX_ANCHORED_BYTES,
                max_recorded_anchor_events: MAX_REPEATED_VALUES,
            },
            merge_keys: MergeKeyPolicy::Error,
            strict_booleans: true,
            with_snippet: false,
        };
        options.alias_limits.max_total_replayed_events = MAX_REPEATED_VALUES;
        let explain = |error: serde_saphyr::Error| LogError::Yaml(error.to_string());
        let mut pods = Pods::default();
        for document in serde_saphyr::from_multiple_with_options(text, options).map_err(explain)? {
            pods.add(document).map_err(explain)?;
        }
        Ok(Self::new(file, pods.0))
    }
}

/// The deserializer holds a key whole, at over a hundred times its size if it is a list or a mapping.
/// Kubernetes has no such keys. Other faults are left to the deserializer, which words them better.
fn check_keys(yaml: &str) -> Result<(), LogError> {
    // For each open mapping, whether a key comes next. A list has `None`.
    let mut open: Vec<Option<bool>> = Vec::new();
    for (event, span) in Parser::new_from_str(yaml).map_while(Result::ok) {
        let inner = match event {
            Event::MappingStart(..) => Some(Some(true)),
            Event::SequenceStart(..) => Some(None),
            Event::Scalar(..) | Event::Alias(..) => None,
            Event::MappingEnd | Event::SequenceEnd => {
                open.pop();
                continue;
            }
            _ => continue,
        };
        if let Some(Some(is_key)) = open.last_mut() {
            if *is_key && inner.is_some() {
                let line = span.start.line();
                return Err(LogError::Yaml(format!(
                    "the key on line {line} is a list or a mapping"
                )));
            }
            *is_key = !*is_key;
        }
        open.extend(inner);
        if open.len() > MAX_DEPTH {
            return Err(LogError::Yaml(format!("it is nested deeper than {MAX_DEPTH} levels")));
        }
    }
    Ok(())
}

impl Pods {
    fn add<E: Error>(&mut self, more: Self) -> Result<(), E> {
        self.0.extend(more.0);
        if self.0.len() > MAX_PODS {
            return Err(E::custom(format!("more pods than the limit of {MAX_PODS}")));
        }
        Ok(())
    }
}

impl<'de> Lenient<'de> for Pods {
    fn from_map<A: MapAccess<'de>>(map: A) -> Result<Self, A::Error> {
        let mut object = Object::deserialize(MapAccessDeserializer::new(map))?;
        let mut pods = std::mem::take(&mut object.items);
        pods.0.extend(Pod::of(object));
        pods.0.shrink_to_fit();
        Ok(pods)
    }

    fn from_list<A: SeqAccess<'de>>(mut list: A) -> Result<Self, A::Error> {
        let mut pods = Self::default();
        while let Some(item) = list.next_element()? {
            pods.add(item)?;
        }
        Ok(pods)
    }
}

impl<'de> Deserialize<'de> for Pods {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        lenient::deserialize(from)
    }
}
