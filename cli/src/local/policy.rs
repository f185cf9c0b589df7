//! `--policy FILE`: an `NcclJob`'s `recovery` block.

use std::io::Read;
use std::path::Path;

use anyhow::{Context, anyhow, ensure};
use rankwarden_operator::api::Recovery;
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
    let mut unknown = Vec::new();
    // Only a parser of text says in which field a value is wrong.
    let block = serde_yaml::to_string(block)?;
    let parser = serde_yaml::Deserializer::from_str(&block);
    let recovery: Recovery = serde_ignored::deserialize(parser, |field| {
        unknown.push(field.to_string().replace(".?", ""))
    })
    .map_err(|error| anyhow!("{}", reword(&error.to_string())))?;
    ensure!(unknown.is_empty(), "a recovery block has no field {}", unknown.join(", "));
    recovery.check().map_err(anyhow::Error::msg)?;
    Ok(recovery)
}

/// Removes Rust's type names from a parser's error, and its position, which is not one in the user's file.
fn reword(error: &str) -> String {
    let number = match error.contains("invalid value") {
        true => "expected a whole number up to 2147483647",
        false => "expected a whole number",
    };
    let error = error.split(" at line ").next().unwrap_or_default();
    error.replace("expected i32", number).replace("expected struct ", "expected the fields of a ")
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
