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
    /// The number of steps that were finished in the state that it began with, if that is known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub step: Option<u64>,
    /// How many finished steps it has to repeat, if that is known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub steps_lost: Option<u64>,
    /// Why nothing was rescued, so that `step` is that of the script's own checkpoint.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// Whether a rank has since found the restored state unfit, and has ended the attempt for it.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_discarded: bool,
}

impl Rescue {
    /// Whether the attempt began with a rescued state.
    pub fn is_restored(&self) -> bool {
        self.reason.is_none()
    }

    /// One or two sentences for a user.
    pub fn describe(&self) -> String {
        let attempt = self.attempt;
        let lost = match self.steps_lost {
            None => String::new(),
            Some(0) => ", and repeats no finished step".into(),
            Some(1) => ", and repeats 1 step".into(),
            Some(count) => format!(", and repeats {count} steps"),
        };
        let rescued = match (&self.reason, self.step) {
            (None, Some(step)) => format!("Step {step} was rescued"),
            (None, None) => "The training state was rescued".into(),
            (Some(reason), _) => format!("Nothing was rescued: {reason}"),
        };
        let start = match (&self.reason, self.step) {
            (None, _) => "there".into(),
            (Some(_), Some(step)) => format!("step {step}"),
            (Some(_), None) => "the script's own checkpoint, if it has one".into(),
        };
        format!("{rescued}. Attempt {attempt} goes on from {start}{lost}.")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_step_is_named_only_if_it_is_known() {
        let unknown = "Nothing was rescued: NaN. Attempt 2 goes on from the script's own \
                       checkpoint, if it has one.";
        for (json, want) in [
            (r#"{"step": null, "steps_lost": null, "reason": "NaN"}"#, unknown),
            (r#"{"reason": "NaN"}"#, unknown),
            (
                r#"{"step": 0, "steps_lost": 3, "reason": "NaN"}"#,
                "Nothing was rescued: NaN. Attempt 2 goes on from step 0, and repeats 3 steps.",
            ),
            (r#"{"step": 7}"#, "Step 7 was rescued. Attempt 2 goes on from there."),
            (r#"{"step": null}"#, "The training state was rescued. Attempt 2 goes on from there."),
        ] {
            let rescue = Rescue { attempt: 2, ..serde_json::from_str(json).unwrap() };
            assert_eq!(rescue.describe(), want);
            assert_eq!(serde_json::json!(rescue).get("step").is_some(), rescue.step.is_some());
        }
    }
}
