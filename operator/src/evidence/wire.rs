//! How `kubectl rankwarden` asks for a bundle, through the API server's proxy to our Service.
//!
//! ```text
//! GET /v1/bundles/RESOURCE/NAMESPACE/JOB/FOLDER        a Listing
//! GET /v1/bundles/RESOURCE/NAMESPACE/JOB/FOLDER/PART   its bytes, or 410 if this replica has none
//! ```
//!
//! RESOURCE is `nccljobs`, `watchedjobs` or, with the name of one as JOB, `incidents`. FOLDER is `incident-N` or `dump-N`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// Where the routes begin.
pub const PATH: &str = "/v1/bundles";
/// Holds the job's `status.evidenceKey`. URLs are logged, and the proxy drops `Authorization`.
pub const KEY_HEADER: &str = "rankwarden-evidence-key";
/// The part that the operator writes itself.
pub const INDEX: &str = "incident.json";

/// What one replica has of a bundle.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Listing {
    /// The size of each part, by its name.
    pub parts: BTreeMap<String, u64>,
    /// Whether every replica is known to give this answer.
    pub shared: bool,
}

/// Whether we would give a file of a bundle this name.
pub fn is_part(name: &str) -> bool {
    let slot = name.strip_prefix("slot-").and_then(|rest| rest.strip_suffix(".tar.gz"));
    name == INDEX || slot.is_some_and(|slot| slot.parse::<u32>().is_ok())
}

/// Whether an object could have this name, which then is one harmless step of a path.
pub fn is_name(name: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    name.len() <= 253
        && name.starts_with(is_plain)
        && name.chars().all(|c| is_plain(c) || matches!(c, '-' | '.'))
}

/// The namespace and the name of the Service that takes a key, which is `NAMESPACE/SERVICE/RANDOM`.
pub fn service_of(key: &str) -> Option<(&str, &str)> {
    let [namespace, service, _] = key.split('/').collect::<Vec<_>>()[..] else { return None };
    (is_name(namespace) && is_name(service)).then_some((namespace, service))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_that_goes_into_a_path_can_leave_it() {
        assert_eq!(service_of("ops/rankwarden/00ff"), Some(("ops", "rankwarden")));
        for key in ["00ff", "../rankwarden/00ff", "ops/a:80/00ff", "ops/a/b/00ff", "ops//00ff"] {
            assert_eq!(service_of(key), None, "{key}");
        }
        assert!(is_part("incident.json") && is_part("slot-12.tar.gz"));
        assert!(!is_part("slot-/../../x.tar.gz") && !is_part("notes.txt"));
    }
}
