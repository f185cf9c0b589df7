//! Which bundles to delete. Pure.

use std::collections::BTreeMap;

use rankwarden_protocol::BundleId;

use super::wire::is_part;

/// One stored file. Times are in Unix seconds.
pub struct Stored {
    /// Below the sink's root.
    pub path: String,
    pub bytes: u64,
    pub modified: i64,
}

#[derive(Default)]
struct StoredBundle<'a> {
    modified: i64,
    bytes: u64,
    files: Vec<&'a str>,
}

/// The namespace, job and folder of a file, if it is one that we would write.
pub fn bundle_of(path: &str) -> Option<(&str, &str, &str)> {
    let [namespace, job, folder, name] = path.split('/').collect::<Vec<_>>()[..] else {
        return None;
    };
    (BundleId::from_folder(folder).is_some() && is_part(name)).then_some((namespace, job, folder))
}

/// The files of the bundles that are older than `oldest`, and of as many more as it takes to come
/// down to `max_bytes`. Those are taken from the namespace that holds the most, oldest first, so that
/// no tenant can push out another's. Files that we did not write are never touched, or counted.
pub fn to_delete(stored: &[Stored], oldest: i64, max_bytes: u64) -> Vec<&str> {
    let mut bundles: BTreeMap<(&str, &str, &str), StoredBundle> = BTreeMap::new();
    for file in stored {
        if let Some(key) = bundle_of(&file.path) {
            let bundle = bundles.entry(key).or_default();
            (bundle.modified, bundle.bytes) =
                (bundle.modified.max(file.modified), bundle.bytes + file.bytes);
            bundle.files.push(&file.path);
        }
    }
    let (mut to_delete, mut namespaces) =
        (Vec::new(), BTreeMap::<_, (u64, Vec<StoredBundle>)>::new());
    let mut bundles: Vec<_> = bundles.into_iter().collect();
    bundles.sort_by_key(|(_, bundle)| -bundle.modified);
    for ((namespace, ..), bundle) in bundles {
        if bundle.modified < oldest {
            to_delete.extend(bundle.files);
        } else {
            let (bytes, newest_first) = namespaces.entry(namespace).or_default();
            *bytes += bundle.bytes;
            newest_first.push(bundle);
        }
    }
    while namespaces.values().map(|(bytes, _)| bytes).sum::<u64>() > max_bytes {
        let Some((bytes, bundles)) = namespaces.values_mut().max_by_key(|(bytes, _)| *bytes) else {
            break;
        };
        let Some(bundle) = bundles.pop() else { break };
        *bytes -= bundle.bytes;
        to_delete.extend(bundle.files);
    }
    to_delete
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn old_bundles_go_whole_and_then_the_oldest_of_the_largest_namespace() {
        let stored = [
            ("quiet/a/incident-1/incident.json", 1, 10),
            ("quiet/a/incident-2/incident.json", 5, 20),
            ("loud/b/incident-1/incident.json", 1, 5),
            ("loud/b/incident-1/slot-0.tar.gz", 20, 30),
            ("loud/b/incident-2/slot-0.tar.gz", 20, 40),
            ("backups/db/monday/slot-0.tar.gz", 999, 0),
            ("notes.txt", 999, 0),
        ];
        let stored =
            stored.map(|(path, bytes, modified)| Stored { path: path.into(), bytes, modified });
        let paths =
            |at: &[usize]| at.iter().map(|at| stored[*at].path.as_str()).collect::<Vec<_>>();
        assert_eq!(to_delete(&stored, 0, 47), paths(&[]));
        assert_eq!(to_delete(&stored, 15, 47), paths(&[0]));
        assert_eq!(to_delete(&stored, 0, 46), paths(&[2, 3]));
        assert_eq!(to_delete(&stored, 0, 5), paths(&[2, 3, 4, 0]));
    }
}
