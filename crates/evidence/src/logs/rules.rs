//! Loads the built-in rules of `rules.yaml`, and a site's changes to them.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::sync::{Arc, LazyLock};

use serde::Deserialize;

use super::formats::FORMATS;
use super::kernel;
use super::rule::{Meaning, Rule, RuleTable, RulesError, XidTable};
use super::triggers::Triggers;
use crate::decode;

const MAX_FILE_BYTES: u64 = 1 << 20;
const MAX_CAPTURES: usize = 256;

/// Log rules and the Xid table.
#[derive(Debug)]
pub struct Rules {
    pub(super) job: RuleTable,
    pub(super) reports: RuleTable,
    pub(super) kernel: RuleTable,
    pub(super) xids: XidTable,
    pub(super) triggers: Triggers,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct RulesFile {
    rules: Vec<Rule>,
    reports: Vec<Rule>,
    kernel: Vec<Rule>,
    xids: BTreeMap<String, Vec<u32>>,
}

impl Rules {
    /// The rules that are built in.
    pub fn builtin() -> &'static Arc<Self> {
        static RULES: LazyLock<Arc<Rules>> =
            LazyLock::new(|| Arc::new(Rules::with_site("").expect("the built-in rules are valid")));
        &RULES
    }

    /// The built-in rules, together with those of a site's file if one is given.
    pub fn load(site: Option<&Path>) -> Result<Arc<Self>, RulesError> {
        let Some(path) = site else { return Ok(Self::builtin().clone()) };
        let rules = read(path).map_err(RulesError::new).and_then(|yaml| Self::with_site(&yaml));
        let explain =
            |why| RulesError(format!("cannot use the rules in {}: {why}", path.display()));
        rules.map(Arc::new).map_err(explain)
    }

    /// The built-in rules, extended and overridden by a site's.
    pub fn with_site(yaml: &str) -> Result<Self, RulesError> {
        let builtin = parse(include_str!("rules.yaml"))?;
        let site = parse(yaml)?;
        site.check()?;
        let reports = RuleTable::new(builtin.reports, site.reports)?;
        let job = RuleTable::new(builtin.rules, site.rules)?;
        let kernel = RuleTable::new(builtin.kernel, site.kernel)?;
        let mut xids = XidTable::default();
        xids.add(builtin.xids)?;
        xids.add(site.xids)?;
        let of_formats =
            FORMATS.iter().flat_map(|format| format.triggers).chain([&kernel::TRIGGER]);
        let of_rules = [&job, &reports, &kernel].into_iter().flat_map(RuleTable::triggers);
        let triggers =
            Triggers::new(of_rules.chain(of_formats.copied())).map_err(RulesError::new)?;
        Ok(Self { job, reports, kernel, xids, triggers })
    }
}

impl RulesFile {
    /// Whether each rule is in the right list.
    fn check(&self) -> Result<(), RulesError> {
        use Meaning::{Driver, GpuFault, Harmless, HostMemory, Nvlink, Port};
        for rule in &self.kernel {
            if !matches!(rule.means, GpuFault | Nvlink | Driver | HostMemory | Port | Harmless) {
                return Err(rule.error(
                    "a kernel line means gpu-fault, nvlink, driver, host-memory, port or harmless",
                ));
            }
        }
        for rule in self.rules.iter().chain(&self.kernel) {
            if rule.means.is_of_report() || !rule.captures.is_empty() || rule.lines > 0 {
                return Err(rule.error(
                    "with this meaning, `captures` or `lines`, it belongs under `reports`",
                ));
            }
        }
        if self.reports.iter().map(|rule| rule.captures.len()).sum::<usize>() > MAX_CAPTURES {
            return Err(RulesError(format!("there are more than {MAX_CAPTURES} captures in all")));
        }
        for rule in &self.reports {
            if !rule.means.is_of_report() {
                return Err(rule.error(
                    "a report means exited, late, started, run-ended, finished, closing or shutdown",
                ));
            }
            rule.check_captures()?;
        }
        Ok(())
    }
}

fn read(path: &Path) -> io::Result<String> {
    let yaml = io::read_to_string(decode(File::open(path)?).take(MAX_FILE_BYTES + 1))?;
    let too_large =
        || io::Error::other(format!("the file is larger than {} MiB", MAX_FILE_BYTES >> 20));
    if yaml.len() as u64 > MAX_FILE_BYTES { Err(too_large()) } else { Ok(yaml) }
}

fn parse(yaml: &str) -> Result<RulesFile, RulesError> {
    Ok(serde_yaml::from_str::<Option<_>>(yaml).map_err(RulesError::new)?.unwrap_or_default())
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_built_in_rules_pass_the_checks_of_a_site() {
        super::parse(include_str!("rules.yaml")).unwrap().check().unwrap();
    }
}
