//! What is known of a job's owners, and when to read them again. Pure.

use std::collections::HashSet;
use std::time::Duration;

use kube::ResourceExt;
use kube::api::DynamicObject;

use crate::CallError;
use crate::api::Owner;
use crate::owners::{self, OwnerObjects};

/// Owners are read when their pods change, but no more often than the first. They take a moment to
/// catch up with their pods, so they are read once more after the second.
const READ_EVERY: Duration = Duration::from_secs(2);
const READ_AGAIN: Duration = Duration::from_secs(10);
/// And at this interval while they cannot be read, or stand in the way of a restart.
pub const READ_SLOWLY: Duration = Duration::from_secs(60);
/// Decisions wait this long for reads that fail. An owner that we may not read must not leave its
/// job unwatched.
const PATIENCE: Duration = Duration::from_secs(30);

/// The result of reading one owner; `None` if it is gone.
pub type OwnerRead = (Owner, Result<Option<DynamicObject>, CallError>);

#[derive(Default)]
pub struct OwnerCache {
    pub known: OwnerObjects,
    /// Those that the last round has not found.
    missing: HashSet<Owner>,
    /// When the last round of reads began that succeeded, or that failed beyond our patience.
    read_at: Option<Duration>,
    /// When the first and the latest began of the rounds that have failed in a row.
    failing: Option<(Duration, Duration)>,
}

impl OwnerCache {
    /// Takes in a round of reads. An owner that could not be read keeps its old value.
    pub fn update(&mut self, began: Duration, reads: Vec<OwnerRead>) {
        let has_failed = reads.iter().any(|(_, result)| result.is_err());
        let mut old = std::mem::take(&mut self.known);
        let missing =
            reads.iter().filter(|(owner, it)| matches!(it, Ok(None)) && owners::is_read(owner));
        self.missing = missing.map(|(owner, _)| owner.clone()).collect();
        for (owner, result) in reads {
            if let Some(object) = result.unwrap_or_else(|_| old.remove(&owner)) {
                self.known.insert(owner, object);
            }
        }
        let first = self.failing.map_or(began, |(first, _)| first);
        self.failing = has_failed.then_some((first, began));
        if !has_failed || began >= first + PATIENCE {
            self.read_at = Some(began);
        }
    }

    /// The owner with its object or, if its kind is not read, the one of the same name that it controls.
    pub fn speaking_for(&self, owner: &Owner) -> Option<(&Owner, &DynamicObject)> {
        self.known
            .get_key_value(owner)
            .or_else(|| self.known.iter().find(|(it, _)| it.name == owner.name))
    }

    /// Whether the controller with this UID has removed its pods on purpose. A JobSet replaces a Job
    /// by one of the same name.
    pub fn has_removed_pods(&self, controller: &Owner, uid: &str) -> bool {
        let is_over = |it: &DynamicObject| {
            it.uid().is_some_and(|it| it != uid) || owners::is_removing_pods(controller, it)
        };
        self.missing.contains(controller) || self.known.get(controller).is_some_and(is_over)
    }

    /// When the latest round of reads began.
    pub fn read_at(&self) -> Option<Duration> {
        self.read_at.max(self.failing.map(|(_, latest)| latest))
    }

    pub fn is_read(&self) -> bool {
        self.read_at.is_some()
    }

    /// Whether the owners have been read, and since the pods' deletion if there is one.
    pub fn is_current(&self, deleted_at: Option<Duration>) -> bool {
        self.read_at.is_some_and(|read_at| deleted_at.is_none_or(|deleted_at| deleted_at < read_at))
    }

    /// Whether it is time to read. `objects` tells whether an owner stands in the way of a restart.
    pub fn is_due(
        &self,
        now: Duration,
        changed_at: Duration,
        deleted_at: Option<Duration>,
        objects: bool,
    ) -> bool {
        let is_current = self.is_current(deleted_at);
        if let Some((first, latest)) = self.failing {
            let is_urgent = latest < first + PATIENCE || !is_current;
            return now >= latest + if is_urgent { READ_EVERY } else { READ_SLOWLY };
        }
        let Some(read_at) = self.read_at.filter(|_| is_current) else { return true };
        let has_news =
            changed_at >= read_at || (read_at..=now).contains(&(changed_at + READ_AGAIN));
        (now >= read_at + READ_EVERY && has_news) || (now >= read_at + READ_SLOWLY && objects)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::pod::object;

    fn second(number: u64) -> Duration {
        Duration::from_secs(number)
    }

    fn owner(name: &str) -> Owner {
        Owner { api_version: "batch/v1".into(), kind: "Job".into(), name: name.into() }
    }

    fn found(name: &str, suspend: bool) -> OwnerRead {
        let job = json!({"metadata": {"name": name}, "spec": {"suspend": suspend}});
        (owner(name), Ok(Some(object(job))))
    }

    fn has_called_off(job: &DynamicObject) -> bool {
        crate::owners::is_removing_pods(&owner(""), job)
    }

    fn failed(name: &str) -> OwnerRead {
        (owner(name), Err(CallError { code: Some(503), message: "unavailable".into() }))
    }

    #[test]
    fn a_failed_read_keeps_the_old_value_and_only_that() {
        let mut cache = OwnerCache::default();
        cache.update(second(1), ["a", "b", "gone", "unwanted"].map(|it| found(it, true)).into());
        cache.update(second(5), vec![failed("a"), found("b", false), (owner("gone"), Ok(None))]);
        let suspended = |name| cache.known.get(&owner(name)).map(has_called_off);
        assert_eq!(
            ["a", "b", "gone", "unwanted"].map(suspended),
            [Some(true), Some(false), None, None]
        );
    }

    #[test]
    fn deleted_pods_are_not_judged_until_a_read_succeeds() {
        let (mut cache, deleted_at) = (OwnerCache::default(), Some(second(100)));
        cache.update(second(1), vec![found("a", false)]);
        cache.update(second(101), vec![failed("a")]);
        assert!(cache.is_read() && !cache.is_current(deleted_at));
        let is_due = |now| cache.is_due(second(now), second(100), deleted_at, false);
        assert_eq!([101, 102, 103].map(is_due), [false, false, true]);
        cache.update(second(103), vec![found("a", true)]);
        assert!(cache.is_current(deleted_at) && has_called_off(&cache.known[&owner("a")]));
        assert!(!cache.is_due(second(106), second(100), deleted_at, false));
    }

    #[test]
    fn an_owner_that_can_never_be_read_is_done_without_and_tried_rarely() {
        let (mut cache, mut tries, mut current_from) = (OwnerCache::default(), Vec::new(), None);
        for now in 0..200 {
            if cache.is_due(second(now), Duration::ZERO, None, false) {
                cache.update(second(now), vec![failed("a")]);
                tries.push(now);
            }
            current_from = current_from.or(cache.is_read().then_some(now));
        }
        assert_eq!(tries, (0..=30).step_by(2).chain([90, 150]).collect::<Vec<_>>());
        assert_eq!(current_from, Some(30));
        // A deletion is not kept waiting for the next of those tries.
        assert!(cache.is_due(second(160), second(160), Some(second(160)), false));
    }
}
