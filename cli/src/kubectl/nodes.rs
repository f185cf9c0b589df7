//! `quarantine` and `release`: they make and delete a `NodeQuarantine`, and the operator does the rest.

use std::process::ExitCode;

use anyhow::bail;
use k8s_openapi::api::core::v1::Node;
use kube::api::{Api, DeleteParams, Patch, PatchParams, PostParams};
use rankwarden_operator::QUARANTINED;
use rankwarden_operator::api::{NodeQuarantine, NodeQuarantineSpec, word};

use super::args;
use super::cluster::{Cluster, NOT_INSTALLED, WaitState, until};
use crate::output::{print, say};

pub async fn quarantine(args: args::QuarantineArgs) -> anyhow::Result<ExitCode> {
    let nodes = NodeApi(&Cluster::connect(&args.connection).await?);
    each(&args.nodes, async |name| {
        let is_new = nodes.take_out(name, &args).await?;
        if args.waiting.wait {
            until(args.waiting.timeout, async || nodes.is_out(name).await).await?;
        }
        Ok(match (is_new, args.waiting.wait) {
            (false, _) => "already quarantined",
            (true, true) => "quarantined",
            (true, false) => "quarantine requested",
        })
    })
    .await
}

pub async fn release(args: args::ReleaseArgs) -> anyhow::Result<ExitCode> {
    let nodes = NodeApi(&Cluster::connect(&args.connection).await?);
    each(&args.nodes, async |name| {
        let outcome = match nodes.0.call(nodes.api().delete(name, &DeleteParams::default())).await {
            Ok(_) => "released",
            Err(failure) if failure.is_missing() => {
                nodes.need(name).await?;
                "already released"
            }
            Err(failure) => return Err(failure.into()),
        };
        let is_done = args.waiting.wait
            && until(args.waiting.timeout, async || nodes.is_back(name).await).await?;
        Ok(if is_done || outcome != "released" { outcome } else { "release requested" })
    })
    .await
}

/// As in kubectl, one node's failure does not stop the others.
async fn each(
    names: &[String],
    act: impl AsyncFn(&str) -> anyhow::Result<&'static str>,
) -> anyhow::Result<ExitCode> {
    let mut code = ExitCode::SUCCESS;
    for name in names {
        match act(name).await {
            Ok(outcome) => _ = print(&format!("node/{name} {outcome}\n"))?,
            Err(error) => {
                say(&format!("Error: node/{name}: {error:#}"));
                code = ExitCode::FAILURE;
            }
        }
    }
    Ok(code)
}

/// The right to read nodes is used where the caller has it, and never needed.
struct NodeApi<'a>(&'a Cluster);

impl NodeApi<'_> {
    fn api(&self) -> Api<NodeQuarantine> {
        Api::all(self.0.client.clone())
    }

    /// Fails for a node that is known not to exist.
    async fn need(&self, name: &str) -> anyhow::Result<()> {
        match self.0.call(Api::<Node>::all(self.0.client.clone()).get_metadata(name)).await {
            Err(failure) if failure.is_missing() => bail!("there is no such node"),
            _ => Ok(()),
        }
    }

    /// Returns whether the node was in service. One that was only reported is.
    async fn take_out(&self, name: &str, args: &args::QuarantineArgs) -> anyhow::Result<bool> {
        self.need(name).await?;
        let manager = Some(super::PLUGIN.into());
        let old = self.0.call(self.api().get_opt(name)).await?;
        let base = old.as_ref().map(|old| old.spec.clone()).unwrap_or_else(|| NodeQuarantineSpec {
            reason: "Quarantined by hand.".into(),
            ..Default::default()
        });
        let spec = NodeQuarantineSpec {
            reason: args.reason.clone().unwrap_or(base.reason),
            release: args.release.as_deref().map_or(base.release, word),
            report_only: false,
            ..base
        };
        match &old {
            Some(old) if old.spec == spec => {}
            Some(_) => {
                let params = PatchParams { field_manager: manager, ..Default::default() };
                let patch = Patch::Merge(serde_json::json!({"spec": spec}));
                self.0.call(self.api().patch(name, &params, &patch)).await?;
            }
            None => {
                let params = PostParams { field_manager: manager, ..Default::default() };
                let new = NodeQuarantine::new(name, spec);
                match self.0.call(self.api().create(&params, &new)).await {
                    Err(failure) if failure.is_missing() => bail!(NOT_INSTALLED),
                    created => _ = created?,
                }
            }
        }
        Ok(old.is_none_or(|old| old.spec.report_only))
    }

    /// The operator writes any other phase only after the taint.
    async fn is_out(&self, name: &str) -> anyhow::Result<WaitState<()>> {
        let Some(quarantine) = self.0.call(self.api().get_opt(name)).await? else {
            bail!("the node was released while this command waited");
        };
        match quarantine.status.unwrap_or_default().phase.as_str() {
            "" | "Reported" => Ok(WaitState::Pending("the operator to taint the node".into())),
            "NoSuchNode" => bail!(
                "there is no such node; use `kubectl rankwarden release` to delete its quarantine"
            ),
            _ => Ok(WaitState::Done(())),
        }
    }

    /// Ends with whether that could be seen.
    async fn is_back(&self, name: &str) -> anyhow::Result<WaitState<bool>> {
        let node = match self.0.call(Api::<Node>::all(self.0.client.clone()).get_opt(name)).await {
            Err(failure) if failure.is_forbidden() => return Ok(WaitState::Done(false)),
            node => node?,
        };
        let taints = node.and_then(|node| node.spec?.taints).unwrap_or_default();
        Ok(match taints.iter().any(|taint| taint.key == QUARANTINED) {
            true => WaitState::Pending("the operator to remove the taint".into()),
            false => WaitState::Done(true),
        })
    }
}
