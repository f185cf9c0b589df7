//! Which `Incident`s to delete. Pure.

use std::collections::BTreeMap;

/// By namespace: each one's creation time in Unix seconds, and its name.
pub type Stored = BTreeMap<String, Vec<(i64, String)>>;

/// The namespace and name of those that are older than `oldest`, and of as many more as it takes to
/// come down to `max_count`. Those are taken from the namespace that holds the most, oldest first, so
/// that no tenant can push out another's.
pub fn to_delete(mut stored: Stored, oldest: i64, max_count: usize) -> Vec<(String, String)> {
    let mut doomed = Vec::new();
    for (namespace, incidents) in &mut stored {
        let expired = incidents.extract_if(.., |(created, _)| *created < oldest);
        doomed.extend(expired.map(|(_, name)| (namespace.clone(), name)));
        incidents.sort_unstable_by(|a, b| b.cmp(a));
    }
    for _ in max_count..stored.values().map(Vec::len).sum() {
        let Some((namespace, incidents)) = stored.iter_mut().max_by_key(|(_, it)| it.len()) else {
            break;
        };
        doomed.extend(incidents.pop().map(|(_, name)| (namespace.clone(), name)));
    }
    doomed
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn old_incidents_go_and_then_the_oldest_of_the_largest_namespace() {
        let of = |times: &[i64]| times.iter().map(|it| (*it, it.to_string())).collect();
        let stored =
            Stored::from([("loud".into(), of(&[7, 5, 6, 8])), ("quiet".into(), of(&[1, 2]))]);
        let doomed = |oldest, max| {
            let all = to_delete(stored.clone(), oldest, max).into_iter();
            all.map(|(_, name)| name).collect::<Vec<_>>().join(" ")
        };
        assert_eq!(
            [doomed(0, 6), doomed(2, 6), doomed(0, 4), doomed(2, 4)],
            ["", "1", "5 6", "1 5"]
        );
    }
}
