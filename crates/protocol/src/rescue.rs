//! Carrying a protected script's training state from one attempt to the next.

use serde::{Deserialize, Serialize};

use crate::Rank;

/// Tells a launcher that another attempt follows this one. Its ranks save their state before they are
/// stopped, and only a state that was saved under such an order is restored.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct RescueOrder {
    /// The attempt that is stopped.
    pub attempt: u32,
    /// Whether its ranks may still be training.
    pub is_planned: bool,
    /// The ranks whose GPUs may hold wrong values.
    pub distrusted_ranks: Vec<Rank>,
    /// Why no rank's state is trusted, as a part of a sentence.
    pub refusal: Option<String>,
}

/// Where a protected script has resumed after a restart.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Rescue {
    /// The attempt that has resumed.
    pub attempt: u32,
    /// The number of steps that were finished in the state that it began with.
    pub step: u64,
    /// How many finished steps it has to repeat, if that is known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub steps_lost: Option<u64>,
    /// Why nothing was rescued, so that `step` is that of the script's own checkpoint.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
}

impl Rescue {
    /// Whether the attempt began with a rescued state.
    pub fn is_restored(&self) -> bool {
        self.reason.is_none()
    }

    /// One or two sentences for a user.
    pub fn describe(&self) -> String {
        let Self { attempt, step, .. } = self;
        let lost = match self.steps_lost {
            None => String::new(),
            Some(0) => ", and repeats no finished step".into(),
            Some(1) => ", and repeats 1 step".into(),
            Some(count) => format!(", and repeats {count} steps"),
        };
        match &self.reason {
            None => format!("Step {step} was rescued. Attempt {attempt} goes on from there{lost}."),
            Some(reason) => format!(
                "Nothing was rescued: {reason}. Attempt {attempt} goes on from step {step}{lost}."
            ),
        }
    }
}
