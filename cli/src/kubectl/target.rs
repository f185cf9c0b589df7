//! What a user means by `train`, `job/train` or `sts/train`. Pure.

use std::fmt;
use std::str::FromStr;

use rankwarden_operator::wire::is_name;

use super::jobs::{Job, Kind};

const SHORT_NAMES: [(&str, &str); 4] =
    [("sts", "statefulset"), ("lws", "leaderworkerset"), ("js", "jobset"), ("rs", "replicaset")];
/// Stands for the owner of pods that only the label `rankwarden.dev/group` joins.
const GROUP: &str = "group";

#[derive(Clone, Debug, PartialEq)]
pub struct Target {
    /// In lower case, singular or plural.
    kind: Option<String>,
    pub name: String,
}

impl Target {
    pub fn could_be(&self, kind: Kind) -> bool {
        match kind {
            Kind::Nccl => self.allows(Kind::Nccl.word()),
            Kind::Watched => self.kind.is_none() || !self.allows(Kind::Nccl.word()),
        }
    }

    /// Whether a job of this kind would be meant if it had the target's name.
    pub fn names(&self, kind: Kind) -> bool {
        self.allows(kind.word()) && is_name(&self.name)
    }

    pub fn means(&self, job: &Job) -> bool {
        self.names(job.kind) && self.name == job.name()
            || owner(job).is_some_and(|(kind, name)| self.allows(&kind) && name == self.name)
    }

    fn allows(&self, kind: &str) -> bool {
        self.kind.as_deref().is_none_or(|own| own == kind || own.strip_suffix('s') == Some(kind))
    }
}

/// The kind, in lower case, and the name by which users know a watched job.
pub fn owner(job: &Job) -> Option<(String, &str)> {
    match (&job.watches.owner, &job.watches.group) {
        (Some(owner), _) => Some((owner.kind.to_lowercase(), &owner.name)),
        (None, group) => Some((GROUP.into(), group.as_ref()?)),
    }
}

impl FromStr for Target {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (kind, name) = text.split_once('/').map_or((None, text), |(k, name)| (Some(k), name));
        if kind == Some("") || name.is_empty() || name.contains('/') {
            return Err("write NAME or KIND/NAME");
        }
        // `kubectl get -o name` adds the API group.
        let kind = kind.and_then(|kind| kind.split('.').next()).map(str::to_lowercase);
        let long = SHORT_NAMES.iter().find(|(short, _)| kind.as_deref() == Some(short));
        Ok(Self { kind: long.map(|(_, long)| (*long).into()).or(kind), name: name.into() })
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.kind.iter().try_for_each(|kind| write!(f, "{kind}/"))?;
        f.write_str(&self.name)
    }
}

/// Takes what `kubectl get -o name` prints, of nodes and of quarantines.
pub fn node_name(text: &str) -> Result<String, &'static str> {
    let Target { kind, name } = text.parse().map_err(|_| "write NAME or node/NAME")?;
    let kinds = ["no", "node", "nodes", "nodequarantine", "nodequarantines"];
    let is_node = kind.is_none_or(|kind| kinds.contains(&kind.as_str())) && is_name(&name);
    is_node.then_some(name).ok_or("this is not the name of a node")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_job_is_known_by_its_own_name_its_owners_or_its_groups() {
        let owner = |kind| json!({"apiVersion": "v1", "kind": kind, "name": "train"});
        let jobs = [
            Job::sample(Kind::Nccl, "train", json!({}), json!(null)),
            Job::sample(Kind::Watched, "a", json!({"owner": owner("Job")}), json!(null)),
            Job::sample(Kind::Watched, "b", json!({"owner": owner("JobSet")}), json!(null)),
            Job::sample(Kind::Watched, "c", json!({"group": "My_Run"}), json!(null)),
            Job::sample(
                Kind::Watched,
                "d",
                json!({"owner": owner("LeaderWorkerSet"), "group": "0"}),
                json!(null),
            ),
        ];
        for (text, meant) in [
            ("train", "train a b d"),
            ("nccljobs.rankwarden.dev/train", "train"),
            ("job.batch/train", "a"),
            ("JobSet/train", "b"),
            ("lws/train", "d"),
            ("group/My_Run", "c"),
            ("My_Run", "c"),
            ("watchedjob/d", "d"),
            ("watchedjob/train", ""),
            ("job/a", ""),
            ("0", ""),
        ] {
            let target: Target = text.parse().unwrap();
            let found = jobs.iter().filter(|job| target.could_be(job.kind) && target.means(job));
            assert_eq!(found.map(Job::name).collect::<Vec<_>>().join(" "), meant, "{text}");
        }
        assert!(["", "job/", "/a", "a/b/c"].iter().all(|text| text.parse::<Target>().is_err()));
    }
}
