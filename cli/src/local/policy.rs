//! `--policy FILE`: an `NcclJob`'s `recovery` block.

use std::io::Read;
use std::path::Path;

use anyhow::{Context, ensure};
use rankwarden_operator::api::Recovery;
use serde::{Deserialize, Deserializer};
use serde_yaml::Value;

const MAX_BYTES: u64 = 1 << 20;

pub fn read(path: &Path) -> anyhow::Result<Recovery> {
    let read = || {
        let text = std::io::read_to_string(std::fs::File::open(path)?.take(MAX_BYTES + 1))?;
        ensure!(text.len() as u64 <= MAX_BYTES, "it is larger than 1 MiB");
        parse(&text)
    };
    read().with_context(|| format!("cannot use the policy in {}", path.display()))
}

/// Takes the block's fields, the block with its key, or a whole `NcclJob`.
fn parse(text: &str) -> anyhow::Result<Recovery> {
    let document: Value = serde_yaml::from_str(text)?;
    let spec = document.get("spec").unwrap_or(&document);
    let block = spec.get("recovery").unwrap_or(spec);
    if spec.get("watch").is_some() {
        tracing::warn!(
            "--policy reads only `recovery`; for `watch`, pass --stall-timeout and --busy-timeout"
        );
    }
    ensure!(block.is_mapping(), "it must hold fields such as maxRestarts and rules");
    // An error has the field's name and line only if the text itself is deserialized.
    let Block { recovery, unknown } = match (document.get("spec"), spec.get("recovery")) {
        (Some(_), Some(_)) => serde_yaml::from_str::<InSpec<InRecovery>>(text)?.spec.recovery,
        (Some(_), None) => serde_yaml::from_str::<InSpec<Block>>(text)?.spec,
        (None, Some(_)) => serde_yaml::from_str::<InRecovery>(text)?.recovery,
        (None, None) => serde_yaml::from_str(text)?,
    };
    ensure!(unknown.is_empty(), "a recovery block has no field {}", unknown.join(", "));
    recovery.check().map_err(anyhow::Error::msg)?;
    Ok(recovery)
}

#[derive(Deserialize)]
struct InSpec<T> {
    spec: T,
}

#[derive(Deserialize)]
struct InRecovery {
    recovery: Block,
}

struct Block {
    recovery: Recovery,
    /// The fields that `Recovery` does not have, such as `rules.0.cause`.
    unknown: Vec<String>,
}

impl<'de> Deserialize<'de> for Block {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut unknown = Vec::new();
        let recovery =
            serde_ignored::deserialize(deserializer, |field| unknown.push(keys(&field).join(".")))?;
        Ok(Self { recovery, unknown })
    }
}

/// The keys and list indexes that lead to a field.
fn keys(path: &serde_ignored::Path) -> Vec<String> {
    use serde_ignored::Path::{Map, NewtypeStruct, NewtypeVariant, Root, Seq, Some};
    match path {
        Root => Vec::new(),
        Seq { parent, index } => [keys(parent), vec![index.to_string()]].concat(),
        Map { parent, key } => [keys(parent), vec![key.clone()]].concat(),
        Some { parent } | NewtypeStruct { parent } | NewtypeVariant { parent } => keys(parent),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_block_is_found_with_or_without_what_surrounds_it() {
        let block = "{maxRestarts: 3, rules: [{exitCodes: [75], action: restart, free: true}]}";
        for text in [
            block.into(),
            format!("recovery: {block}"),
            format!("kind: NcclJob\nspec: {{recovery: {block}}}"),
        ] {
            let policy = parse(&text).unwrap().policy();
            assert_eq!((policy.max_restarts, policy.rules[0].free), (3, Some(true)));
        }
    }

    #[test]
    fn a_mistake_is_named() {
        for (text, want) in [
            ("", "must hold fields"),
            ("maxRestart: 3", "no field maxRestart"),
            ("rules: [{action: fail, cause: [nan]}]", "no field rules.0.cause"),
            ("nodeCheck: {prefligt: true}", "no field nodeCheck.prefligt"),
            ("rules: [{action: fail, causes: [straggler]}]", "needs the action restart"),
            ("rules: [{action: restart, slowFor: 1m}]", "need the cause straggler"),
            ("maxRestarts: many", "maxRestarts: invalid type"),
            ("maxRestarts: many", "expected a whole number"),
            ("maxFreeRestarts: 2147483648", "expected a whole number up to 2147483647"),
            ("rules: [{action: fail, exitCodes: [x]}]", "expected a whole number"),
            ("rules: [{action: fail, lostPercent: 1.5}]", "expected a whole number"),
            ("rules: [fail]", "expected the fields of a rule"),
            ("nodeCheck: true", "expected the fields of nodeCheck"),
            ("kind: NcclJob\nspec:\n  recovery:\n    maxRestarts: many", "at line 4"),
            ("spec: {recovery: {maxRestart: 3}}", "no field maxRestart"),
            ("maxRestarts: -1", "cannot be negative"),
            ("backoff: 5", "backoff: "),
            ("rules: [{action: fail}, {action: stop}]", "rule 2: action must be one of"),
            ("rules: [{action: fail, causes: [NaN]}]", "a cause must be one of"),
            ("rules: [{action: fail, holdFor: 1h}]", "holdFor needs the action hold"),
        ] {
            let error = parse(text).unwrap_err().to_string();
            assert!(error.contains(want), "{text}: {error}");
        }
    }
}
