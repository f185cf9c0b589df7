//! What a user means by `train`, `job/train` or `sts/train`. Pure.

use std::fmt;
use std::str::FromStr;

use rankwarden_operator::wire::is_name;

#[derive(Clone, Debug, PartialEq)]
pub struct Target {
    /// In lower case: singular, plural or short.
    pub kind: Option<String>,
    pub name: String,
}

impl Target {
    /// Whether the user may mean this kind, which is in lower case and singular.
    pub fn allows(&self, kind: &str) -> bool {
        self.kind.as_deref().is_none_or(|own| own == kind || own.strip_suffix('s') == Some(kind))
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
        Ok(Self { kind, name: name.into() })
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(kind) = &self.kind {
            write!(f, "{kind}/")?;
        }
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
