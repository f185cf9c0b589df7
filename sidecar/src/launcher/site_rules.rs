//! A site's own log rules and Xid classes, for a running job.

use std::error::Error;
use std::fs::File;
use std::path::Path;
use std::sync::Arc;
use std::{fmt, io};

use rankwarden_evidence::logs::Rules;
use rankwarden_protocol::env;

/// The rules, and their text for the agent, which in a pod cannot see the file.
#[derive(Clone)]
pub struct SiteRules {
    pub(super) rules: Arc<Rules>,
    pub(super) text: String,
}

impl SiteRules {
    /// Reads and checks the file.
    pub fn load(path: &Path) -> Result<Self, Box<dyn Error + Send + Sync>> {
        let rules = Rules::load(Some(path))?;
        let text = io::read_to_string(rankwarden_evidence::decode(File::open(path)?))?;
        Ok(Self { rules, text })
    }

    /// Those that a pod's variable names. A mistake in them does not keep the job from training.
    pub fn of_pod() -> Option<Self> {
        let path = std::env::var_os(env::RULES).filter(|path| !path.is_empty())?;
        let loaded = Self::load(path.as_ref());
        loaded.inspect_err(|error| tracing::warn!("{error}; using the built-in rules")).ok()
    }
}

impl fmt::Debug for SiteRules {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.text.fmt(formatter)
    }
}
