//! What the agent reads a rank's text with.

use std::sync::Arc;

use rankwarden_evidence::logs::Rules;

use crate::link::{Secrets, Settings};

pub struct Scanning {
    pub secrets: Secrets,
    site_rules: Option<Arc<Rules>>,
}

impl Scanning {
    pub fn new(Settings { mut secrets, rules }: Settings) -> Self {
        secrets.extend(Secrets::own());
        // The launcher has checked them.
        let site_rules = rules.and_then(|text| Rules::with_site(&text).ok()).map(Arc::new);
        Self { secrets, site_rules }
    }

    /// The built-in rules are compiled on first use.
    pub fn rules(&self) -> &Rules {
        self.site_rules.as_ref().unwrap_or_else(|| Rules::builtin())
    }
}
