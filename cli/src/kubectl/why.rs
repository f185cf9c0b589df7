//! `why`: one verdict in words, as data or as a page, and its evidence as an archive.

use std::io::Write;

use anyhow::{Context, anyhow, bail};
use jiff::Timestamp;
use rankwarden_analysis::{Analysis, Options, analyze};
use rankwarden_coordinator::CHECK_SOURCE;
use rankwarden_evidence::Secrets;
use rankwarden_operator::export;
use rankwarden_protocol::Verdict;
use rankwarden_render::{Answer, Live};

use super::args::{self, DataFormat, Outputs};
use super::cluster::Cluster;
use super::evidence::{self, Download};
use super::jobs::{self, Job, NoSuchJob};
use super::recorded;
use super::subject::Subject;
use crate::output::{print, say, wants_colour, write};

pub async fn run(args: args::WhyArgs) -> anyhow::Result<()> {
    let cluster = Cluster::connect(&args.connection).await?;
    let (scope, target) = (cluster.scope(args.all_namespaces), &args.job);
    let job = match jobs::find_all(&cluster, scope, target).await {
        Ok(found) => recorded::complete(&cluster, jobs::only_one(found, scope, target)?).await,
        Err(error) if error.is::<NoSuchJob>() => {
            match recorded::of_target(&cluster, scope, target).await {
                Err(why) if !why.is_missing() => {
                    bail!("{error}. If it was deleted, its incidents cannot be read: {why}")
                }
                records => records.ok().and_then(recorded::latest_job).ok_or(error)?,
            }
        }
        Err(error) => return Err(error),
    };
    let subject = match (args.incident, args.dump) {
        (Some(number), _) => Subject::incident(&job, number)?,
        (None, true) => Subject::dump(&job)?,
        (None, false) => Subject::latest(&job.status),
    };
    let wants_evidence = args.outputs.html.is_some() || args.outputs.bundle.is_some();
    let evidence = match wants_evidence {
        true => Some(evidence::fetch(&cluster, &job, subject, false).await),
        false => None,
    };
    print_verdict(&job, subject, evidence, &args.outputs)
}

/// Says what status knows even if the evidence cannot be had, which only fails a bundle.
pub fn print_verdict(
    job: &Job,
    subject: Subject,
    evidence: Option<anyhow::Result<Download>>,
    outputs: &Outputs,
) -> anyhow::Result<()> {
    let of_status = |warning: Option<String>| {
        let warnings = Vec::from_iter(
            warning.map(|why| format!("{why}; showing only what is in the job's status")),
        );
        let (verdict, waits, case) = (subject.to_verdict(), Vec::new(), Default::default());
        Analysis { verdict, waits, case, warnings }.redacted()
    };
    let analysis = match &evidence {
        Some(Ok(download)) => match read(download) {
            Ok(analysis) => with_node_check(analysis, of_status(None).verdict),
            Err(error) => of_status(Some(error.to_string())),
        },
        Some(Err(error)) => of_status(Some(format!("{error:#}"))),
        None => of_status(None),
    };
    let Analysis { verdict, waits, case, warnings } = &analysis;
    let answer = Answer { verdict, waits, case, warnings };
    let live = redacted(subject.live(job, Timestamp::now().as_second() as f64));
    print(&match outputs.output.or(outputs.json.then_some(DataFormat::Json)) {
        Some(format) => {
            let mut data = subject.data(job, verdict);
            Secrets::own().redact_value(&mut data);
            format.write(&data)?
        }
        None => answer.live_terminal(&live, wants_colour()),
    })?;
    if let Some(path) = &outputs.html {
        write(path, |file| file.write_all(answer.live_html(&live).as_bytes()))?;
        say(&format!("page saved in {}", path.display()));
    }
    if let (Some(path), Some(evidence)) = (&outputs.bundle, evidence) {
        let download = evidence.with_context(|| format!("cannot save {}", path.display()))?;
        write(path, |file| export(download.folder.path(), file))?;
        say(&format!("evidence saved in {}", path.display()));
    }
    for warning in warnings {
        say(&format!("warning: {warning}"));
    }
    Ok(())
}

/// A bundle is saved before the nodes are checked, so only the `stored` verdict has that result.
fn with_node_check(mut analysis: Analysis, stored: Verdict) -> Analysis {
    let (verdict, Verdict { evidence, node, action, .. }) = (&mut analysis.verdict, stored);
    let check = evidence.into_iter().find(|it| it.source == CHECK_SOURCE);
    if let Some(check) = check.filter(|it| !verdict.evidence.contains(it)) {
        verdict.evidence.insert(0, check);
        (verdict.node, verdict.action) = (node, action);
    }
    analysis
}

/// A status was redacted by those who wrote it, but not of the caller's own secrets.
fn redacted(mut live: Live) -> Live {
    let texts = live.facts.iter_mut().map(|(_, text)| text).chain(&mut live.others);
    for text in texts {
        *text = Secrets::own().redact(text);
    }
    live
}

fn read(download: &Download) -> anyhow::Result<Analysis> {
    let mut analysis = analyze(&[download.folder.path().into()], &Options::default())
        .map_err(|_| anyhow!("the saved evidence cannot be read"))?;
    analysis.warnings.extend(download.warning.clone());
    Ok(analysis)
}
