//! `dump` and `restart`: a fresh id in an annotation, which the operator serves once.

use anyhow::{bail, ensure};
use kube::api::{Patch, PatchParams};
use rankwarden_coordinator::Phase;
use rankwarden_operator::api::{CHECK_PREFIX, DUMP_ANNOTATION, RESTART_ANNOTATION};
use serde_json::json;

use super::cluster::{Cluster, WaitState, until};
use super::jobs::{self, Job, JobKind};
use super::subject::Subject;
use super::{args, evidence, why};
use crate::output::print;

const OPERATOR: &str = "the operator to handle the request";

pub async fn dump(mut args: args::DumpArgs) -> anyhow::Result<()> {
    let cluster = Cluster::connect(&args.connection).await?;
    let job = jobs::find(&cluster, cluster.scope(false), &args.job).await?;
    need_running(&job, "dump")?;
    let (asked, _) = ask(&cluster, &job, DUMP_ANNOTATION, "").await?;
    let number = |job: &Job| job.status.dump.as_ref().map_or(0, |dump| dump.number);
    let job = until(args.timeout, async || {
        let job = asked.read_again(&cluster).await?;
        // Someone else's request may have replaced ours, and its dump is as good.
        if number(&job) > number(&asked) {
            return Ok(WaitState::Done(job));
        }
        need_running(&job, "dump").map(|()| WaitState::Pending(OPERATOR.into()))
    })
    .await?;
    if args.outputs.html.is_none() && args.outputs.bundle.is_none() {
        args.outputs.bundle = Some(format!("{}-dump-{}.tar.gz", job.name(), number(&job)).into());
    }
    let subject = Subject::dump(&job)?;
    let evidence = evidence::fetch(&cluster, &job, subject, true).await;
    why::print_verdict(&job, subject, Some(evidence), &args.outputs)
}

pub async fn restart(args: args::RestartArgs) -> anyhow::Result<()> {
    let cluster = Cluster::connect(&args.connection).await?;
    let job = jobs::find(&cluster, cluster.scope(false), &args.job).await?;
    need_enforcing(&job)?;
    need_running(&job, "restart")?;
    ensure!(
        !args.check || job.kind == JobKind::Nccl,
        "--check works only for an NcclJob: it needs rankwarden's launcher, which the pods of {} \
         do not have",
        job.title()
    );
    let prefix = if args.check { CHECK_PREFIX } else { "" };
    let (asked, id) = ask(&cluster, &job, RESTART_ANNOTATION, prefix).await?;
    if !args.waiting.wait {
        return Ok(print(&format!("{} restart requested\n", job.full_name())).map(drop)?);
    }
    let look = async || restarted(&asked.read_again(&cluster).await?, asked.status.attempt, &id);
    let attempt = until(args.waiting.timeout, look).await?;
    if args.check
        && let Some(check) = asked.read_again(&cluster).await?.status.node_check
    {
        print(&format!("{}\n", rankwarden_render::plain(&check.summary)))?;
    }
    Ok(print(&format!("{} restarted, in attempt {attempt}\n", job.full_name())).map(drop)?)
}

/// The job with the request in it, and the request's id.
async fn ask(
    cluster: &Cluster,
    job: &Job,
    annotation: &str,
    prefix: &str,
) -> anyhow::Result<(Job, String)> {
    let id = format!("{prefix}{:016x}", fastrand::u64(..));
    // With the UID it cannot reach a later job of the same name.
    let metadata = json!({"uid": job.object.metadata.uid, "annotations": {annotation: id}});
    let patch = Patch::Merge(json!({"metadata": metadata}));
    let params = PatchParams { field_manager: Some(super::PLUGIN.into()), ..Default::default() };
    let object = cluster.call(job.api(cluster).patch(job.name(), &params, &patch)).await?;
    Ok((Job::new(job.kind, object), id))
}

fn need_running(job: &Job, verb: &str) -> anyhow::Result<()> {
    let is_running = job.phase() == Phase::Running;
    ensure!(is_running, "{} has no running ranks to {verb}; it is {}", job.title(), job.state());
    Ok(())
}

/// Only its owner can start a watched job's pods again.
fn need_enforcing(job: &Job) -> anyhow::Result<()> {
    match (job.kind, job.condition("Enforcing")) {
        (JobKind::Nccl, _) | (_, Some((true, _))) => Ok(()),
        (_, Some((false, why))) => bail!("{} cannot be restarted: {why}", job.title()),
        (_, None) => bail!(
            "{} cannot be restarted: its status has no Enforcing condition yet; try again shortly",
            job.title()
        ),
    }
}

/// How far the request `id`, which was made in `attempt`, has come.
fn restarted(job: &Job, attempt: i32, id: &str) -> anyhow::Result<WaitState<i32>> {
    let (now, is_served) = (job.status.attempt, job.status.restarted_for.as_deref() == Some(id));
    Ok(match job.phase() {
        Phase::Running | Phase::Succeeded if now > attempt => WaitState::Done(now),
        Phase::Running if is_served => {
            need_enforcing(job)?;
            WaitState::Pending("the ranks to stop".into())
        }
        Phase::Running => WaitState::Pending(OPERATOR.into()),
        Phase::Starting | Phase::Stopping | Phase::Checking => {
            WaitState::Pending(format!("the next attempt ({})", job.state()))
        }
        _ => bail!("{} did not restart; it is {}", job.title(), job.state()),
    })
}
