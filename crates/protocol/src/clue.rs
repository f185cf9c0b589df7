//! Facts from logs, kernels, pods and RAS that are not one rank's place in its collectives.

use serde::{Deserialize, Serialize};

/// One such fact.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Clue {
    /// Where it stands, such as `train.log:212`.
    pub source: String,
    /// The line.
    pub text: String,
}
