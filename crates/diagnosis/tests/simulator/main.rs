//! Runs 10,000 seeded jobs with planted faults, and holds the rules' verdicts against the truth.
//!
//! It shares no logic with the rules: it executes programs, and writes down what each source of
//! evidence would have seen. `--nocapture` shows the table, and `SIMULATOR_SEED=n` one job in full.

mod fault;
mod position;
mod program;
mod random;
mod report;
mod run;
mod scene;
mod settle;
mod trial;

use std::collections::BTreeMap;

use crate::fault::CAUSES;
use crate::scene::Source;
use crate::trial::{Outcome, Trial};

const JOBS: u64 = 10_000;
/// Each cause has at least this many single faults that can be settled.
const FAIR_SHARE: u32 = 50;

#[derive(Default)]
struct Row {
    jobs: u32,
    right: u32,
    settleable: u32,
    settled: u32,
    wrong: u32,
}

#[test]
fn verdicts_agree_with_the_truth() {
    if let Ok(seed) = std::env::var("SIMULATOR_SEED") {
        return Trial::new(seed.parse().expect("SIMULATOR_SEED is a number")).print();
    }
    let mut table = BTreeMap::<(String, Source), Row>::new();
    for seed in 0..JOBS {
        let trial = Trial::new(seed);
        let planted = match &trial.scene.faults[..] {
            [] => "(none)".into(),
            [only] => only.cause.to_string(),
            _ => "(two)".into(),
        };
        let outcome = trial.outcome();
        let right = outcome == Outcome::Right;
        let wrong = matches!(outcome, Outcome::InnocentNamed | Outcome::FalseAlarm);
        if wrong || trial.settleable && !right {
            println!("seed {seed}: {outcome:?}: {}", trial.describe());
        }
        let row = table.entry((planted, trial.scene.source)).or_default();
        row.jobs += 1;
        row.right += u32::from(right);
        row.settleable += u32::from(trial.settleable);
        row.settled += u32::from(trial.settleable && right);
        row.wrong += u32::from(wrong);
    }

    println!("fault      source   jobs  right  settleable  settled  wrong");
    for ((planted, source), Row { jobs, right, settleable, settled, wrong }) in &table {
        let source = format!("{source:?}");
        println!(
            "{planted:10} {source:6} {jobs:6} {right:6} {settleable:11} {settled:8} {wrong:6}"
        );
    }
    for cause in CAUSES.map(|cause| cause.to_string()) {
        let rows = table.iter().filter(|((planted, _), _)| *planted == cause);
        let settleable: u32 = rows.map(|(_, row)| row.settleable).sum();
        assert!(settleable >= FAIR_SHARE, "only {settleable} {cause} faults can be settled");
    }
    let total = |column: fn(&Row) -> u32| table.values().map(column).sum::<u32>();
    assert_eq!(total(|row| row.wrong), 0, "innocent ranks were named, or healthy jobs faulted");
    let (settled, settleable) = (total(|row| row.settled), total(|row| row.settleable));
    assert!(100 * settled >= 99 * settleable, "only {settled} of {settleable} faults were settled");
}
