//! Joins what the files held, and asks the rules.

use std::collections::BTreeMap;

use rankwarden_diagnosis::{diagnose, diagnose_files};
use rankwarden_evidence::logs::{self, Fit, Log};
use rankwarden_evidence::{Bundle, LogFacts, Secrets, Summary, join};
use rankwarden_protocol::{Case, Cause, Rank, Verdict, sorted_ranks};

use crate::read::FileContent;
use crate::stale::FileTimes;
use crate::unused::{Unused, withhold_none};
use crate::{Analysis, Error, stale};

/// Files that are left out are named one by one, up to this many.
const MAX_WARNINGS: usize = 50;

pub fn conclude(
    mut found: Vec<(String, FileContent)>,
    mut unused: Vec<(String, Unused)>,
    times: &FileTimes,
) -> Result<Analysis, Error> {
    // A bundle already holds the evidence of the rank folders beside it, so those are skipped.
    let is_bundle = |content: &FileContent| matches!(content, FileContent::Bundle(_));
    let bundled = found.iter().filter(|(_, content)| is_bundle(content));
    let mut folders: Vec<_> = bundled.map(|(name, _)| format!("{}rank-", folder(name))).collect();
    folders.sort();
    found.retain(|(name, content)| {
        let before = folders[..folders.partition_point(|folder| folder <= name)].last();
        is_bundle(content) || before.is_none_or(|folder| !name.starts_with(folder))
    });

    let (mut dumps, mut texts, mut bundles) = (Vec::new(), Vec::new(), Vec::new());
    for (name, content) in found {
        match content {
            FileContent::Dump(summary) => dumps.push((name, *summary)),
            FileContent::Log(log) => texts.push((name, *log)),
            FileContent::Bundle(bundle) => bundles.push(*bundle),
            FileContent::Unused(why) => unused.push((name, why)),
        }
    }
    // Files that may have mattered are named first.
    unused.sort_by_key(|(_, why)| matches!(why, Unused::Unrelated(_)));
    let mut warnings: Vec<_> =
        unused.iter().map(|(name, why)| format!("{name}: left out: {why}")).collect();
    if warnings.len() > MAX_WARNINGS {
        let more = warnings.split_off(MAX_WARNINGS).len();
        warnings.push(format!("{more} more files were left out"));
    }
    if bundles.iter().any(|bundle| !bundle.is_with(&bundles[0])) {
        warnings.push("there are several incidents; the last is used".into());
    }
    let analysis = match Bundle::latest(bundles) {
        Some(bundle) => {
            if !dumps.is_empty() || !texts.is_empty() {
                warnings.push(
                    "using the saved incident, and ignoring the dumps and logs beside it".into(),
                );
            }
            of_bundle(bundle, warnings)
        }
        None if dumps.is_empty() && texts.is_empty() => {
            Secrets::own().redact_all(&mut warnings);
            return Err(Error::Nothing { warnings });
        }
        None => {
            let analysis = of_files(dumps, texts, times, warnings);
            Analysis { verdict: withhold_none(analysis.verdict, &unused), ..analysis }
        }
    };
    Ok(analysis.redacted())
}

/// The folder of a path, with its last slash.
fn folder(name: &str) -> &str {
    &name[..name.rfind('/').map_or(0, |slash| slash + 1)]
}

/// The stored verdict is kept. It was made from every pod's evidence, and from what no rank shows:
/// evictions, budgets and earlier attempts.
fn of_bundle(bundle: Bundle, mut warnings: Vec<String>) -> Analysis {
    let stored = bundle.incident.verdict.clone();
    let case = bundle.into_case();
    let finding = diagnose(case.world_size, &case.ranks);
    let again = finding.verdict;
    // A dump of a healthy job has a verdict too: that no fault was found.
    let verdict = if stored.cause == Cause::None && stored.summary.is_empty() {
        again
    } else {
        let is_whole = case.ranks.len() == case.world_size as usize;
        let differs = !again.culprit_ranks.is_empty()
            && (again.cause, &again.culprit_ranks) != (stored.cause, &stored.culprit_ranks);
        if is_whole && differs && stored.cause != Cause::Preempted {
            warnings.push(format!("re-analysis gives a different verdict: {}", again.summary));
        }
        stored
    };
    Analysis { verdict, waits: finding.waits, case, warnings }
}

fn of_files(
    mut dumps: Vec<(String, Summary)>,
    texts: Vec<(String, Log)>,
    times: &FileTimes,
    mut warnings: Vec<String>,
) -> Analysis {
    let (names, texts): (Vec<_>, Vec<_>) = texts.into_iter().unzip();
    let (mut attempts, scope) = logs::assemble_with_scope(texts);
    warnings.extend(stale::remove(&mut dumps, &scope, &names, times));
    let alone = diagnose_files(&attempts);
    let mut logs = attempts.pop().unwrap_or_default();
    warnings.append(&mut logs.warnings);
    if dumps.is_empty() {
        return Analysis { verdict: alone.verdict, waits: alone.waits, case: logs, warnings };
    }
    let failed = logs.ranks.iter().filter_map(|it| it.failure.as_ref()?.symptom.and(Some(it.rank)));
    let failed: Vec<_> = failed.collect();
    let is_unchecked = !names.is_empty() && !scope.is_dated;
    let undated = stale::undated_warning(&dumps).filter(|_| is_unchecked);
    let joined = join(dumps, LogFacts { world_size: logs.world_size, failed: &failed });
    let fit = scope.events.fit(&joined.case);
    attempts.push(merge(logs.clone(), joined.case));
    let finding = diagnose_files(&attempts);
    if stale::are_doubtful(fit, &logs, &alone.verdict, &finding.verdict) {
        warnings.push(stale::DOUBT.into());
        let verdict = stale::without_dumps(&logs, alone.verdict);
        return Analysis { verdict, waits: alone.waits, case: logs, warnings };
    }
    warnings
        .extend(undated.filter(|_| fit != Fit::Confirmed && finding.verdict.cause != Cause::None));
    warnings.extend(joined.warnings);
    let verdict = withhold_guesses(finding.verdict, &joined.guessed);
    Analysis { verdict, waits: finding.waits, case: attempts.pop().unwrap_or_default(), warnings }
}

/// Adds what the dumps say of each rank's collectives to what the logs say of its end.
fn merge(logs: Case, dumps: Case) -> Case {
    let mut ranks: BTreeMap<_, _> = logs.ranks.into_iter().map(|rank| (rank.rank, rank)).collect();

    for dumped in dumps.ranks {
        let rank = ranks.entry(dumped.rank).or_default();
        (rank.rank, rank.comms, rank.operations) = (dumped.rank, dumped.comms, dumped.operations);
        rank.last_call = dumped.last_call;
    }
    Case {
        world_size: logs.world_size.max(dumps.world_size),
        ranks: ranks.into_values().collect(),
        timelines: dumps.timelines,
        ..logs
    }
}

/// A rank whose number is a guess is named by its file, and never by that number.
fn withhold_guesses(verdict: Verdict, guessed: &[(Rank, String)]) -> Verdict {
    let named = [&verdict.culprit_ranks[..], &verdict.suspect_ranks].concat();
    let files = guessed.iter().filter(|(rank, _)| named.contains(rank));
    let Some((_, file)) = files.clone().next() else { return verdict };
    let more = if files.count() > 1 { " and others" } else { "" };
    let summary = format!(
        "The evidence ({}) points to the rank that wrote {file}{more}, whose number is unknown.",
        verdict.cause
    );
    let suspect_ranks = sorted_ranks(named.into_iter().chain(guessed.iter().map(|(r, _)| *r)));
    let Verdict { action, group, .. } = verdict;
    Verdict { action, group, suspect_ranks, ..Verdict::new(Cause::Unknown, summary) }
}
