//! `incidents` and `nodes`: the record of faults, which outlives jobs.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, bail};
use jiff::Timestamp;
use kube::api::{Api, ListParams};
use kube::core::Request;
use kube::{Resource, ResourceExt};
use rankwarden_operator::api::{Incident, NodeQuarantine};
use rankwarden_protocol::Cause;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::args::{DataFormat, IncidentsArgs, Layout, NodesArgs};
use super::cluster::{Cluster, NOT_INSTALLED};
use super::subject::age;
use super::{recorded, table};
use crate::output::{print, say};

/// One incident, as far as the columns of its CRD show it.
#[derive(Debug, Default, Serialize)]
struct Row {
    namespace: String,
    name: String,
    job: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    owner: String,
    number: i64,
    time: Timestamp,
    cause: String,
    culprit_ranks: String,
    node: String,
    action: String,
    observed: bool,
    summary: String,
}

/// The faults that one node has been blamed for.
#[derive(Debug, Default, PartialEq, Serialize)]
struct NodeFaults<'a> {
    node: &'a str,
    faults: usize,
    jobs: usize,
    causes: BTreeMap<&'a str, usize>,
    latest: Timestamp,
    quarantine: String,
}

pub async fn list(args: IncidentsArgs) -> anyhow::Result<()> {
    let cluster = Cluster::connect(&args.connection).await?;
    let scope = cluster.scope(args.all_namespaces);
    let mut rows = read(&cluster, scope, args.since).await?;
    if let Some(target) = &args.job {
        rows.retain(|row| [&row.job, &row.owner].contains(&&target.name));
    }
    // The columns do not show kinds.
    if let Some(target) = args.job.as_ref().filter(|it| it.kind.is_some()) {
        let records = recorded::of_target(&cluster, scope, target).await?;
        let names: BTreeSet<_> = records.iter().map(ResourceExt::name_any).collect();
        rows.retain(|row| names.contains(&row.name));
    }
    rows.retain(|row| {
        args.node.as_ref().is_none_or(|node| *node == row.node)
            && args.cause.is_none_or(|cause| cause.to_string() == row.cause)
            && args.until.is_none_or(|until| row.time <= until)
    });
    let is_wide = args.output == Some(Layout::Wide);
    let text = match args.output {
        Some(Layout::Json) => DataFormat::Json.write(&rows)?,
        Some(Layout::Yaml) => DataFormat::Yaml.write(&rows)?,
        Some(Layout::Name) => {
            rows.iter().map(|row| format!("incident.rankwarden.dev/{}\n", row.name)).collect()
        }
        _ if rows.is_empty() => {
            say("No incidents found.");
            return Ok(());
        }
        None | Some(Layout::Wide) => {
            let names = [
                "NAMESPACE",
                "JOB",
                "INCIDENT",
                "AGE",
                "CAUSE",
                "CULPRIT",
                "NODE",
                "ACTION",
                "SUMMARY",
            ];
            let shown = usize::from(!args.all_namespaces)..names.len() - usize::from(!is_wide);
            let header = (!args.no_headers).then(|| names.map(String::from));
            let now = Timestamp::now();
            let lines = header.into_iter().chain(rows.into_iter().map(|row| row.cells(now)));
            table::write(lines.map(|line| line[shown.clone()].to_vec()))
        }
    };
    Ok(print(&text).map(drop)?)
}

pub async fn rank_nodes(args: NodesArgs) -> anyhow::Result<()> {
    let cluster = Cluster::connect(&args.connection).await?;
    let scope = args.connection.namespace.as_deref();
    let hint = if scope.is_none() { " in every namespace; use -n to choose one" } else { "" };
    let rows = read(&cluster, scope, args.since).await;
    let rows = rows.with_context(|| format!("cannot list incidents{hint}"))?;
    let mut nodes = by_node(&rows);
    // The right to read quarantines is used where the caller has it, and never needed.
    let quarantines = Api::<NodeQuarantine>::all(cluster.client.clone());
    for it in cluster.call(quarantines.list(&ListParams::default())).await.into_iter().flatten() {
        if let Some(node) = nodes.iter_mut().find(|node| node.node == it.name_any()) {
            node.quarantine = it.status.unwrap_or_default().phase;
        }
    }
    let text = match args.output {
        Some(format) => format.write(&nodes)?,
        None if nodes.is_empty() => {
            say("No node has been blamed for a fault.");
            return Ok(());
        }
        None => {
            let names = ["NODE", "FAULTS", "JOBS", "LATEST", "QUARANTINE", "CAUSES"];
            let header = (!args.no_headers).then(|| names.map(String::from).to_vec());
            table::write(header.into_iter().chain(nodes.iter().map(NodeFaults::cells)))
        }
    };
    Ok(print(&text).map(drop)?)
}

/// Oldest first. The API server sends only the table's columns, and from its cache, which is what
/// makes thousands quick.
async fn read(
    cluster: &Cluster,
    scope: Option<&str>,
    since: Option<Timestamp>,
) -> anyhow::Result<Vec<Row>> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Table {
        column_definitions: Vec<Column>,
        rows: Option<Vec<Cells>>,
    }
    #[derive(Deserialize)]
    struct Column {
        name: String,
    }
    #[derive(Deserialize)]
    struct Cells {
        cells: Vec<Value>,
    }

    let params = ListParams::default().match_any();
    let mut request = Request::new(Incident::url_path(&(), scope)).list(&params)?;
    *request.uri_mut() = format!("{}&includeObject=None", request.uri()).parse()?;
    request.headers_mut().insert("Accept", "application/json;as=Table;v=v1;g=meta.k8s.io".parse()?);
    let table: Table = match cluster.call(cluster.client.request(request)).await {
        Err(error) if error.is_missing() => {
            bail!("{NOT_INSTALLED}, or is too old to record incidents")
        }
        table => table?,
    };
    let row = |Cells { cells }: Cells| {
        let cell = |name: &str| {
            let at = table.column_definitions.iter().position(|it| it.name == name);
            at.and_then(|at| cells.get(at)).unwrap_or(&Value::Null)
        };
        let text = |name| cell(name).as_str().unwrap_or_default().to_owned();
        Row {
            namespace: text("Job namespace"),
            name: text("Name"),
            job: text("Job"),
            owner: text("Owner"),
            number: cell("Number").as_i64().unwrap_or(0),
            time: text("Time").parse().unwrap_or_default(),
            cause: text("Cause"),
            culprit_ranks: text("Culprit"),
            node: text("Node"),
            action: text("Action"),
            observed: cell("Observed") == true,
            summary: text("Summary"),
        }
    };
    let mut rows: Vec<_> = table.rows.into_iter().flatten().map(row).collect();
    rows.retain(|row| since.is_none_or(|since| row.time >= since));
    rows.sort_by_key(|row| (row.time, row.number));
    Ok(rows)
}

/// Faults that a node can cause count before those that any program can have, such as a crash.
fn by_node(rows: &[Row]) -> Vec<NodeFaults<'_>> {
    let mut by_node: BTreeMap<_, (usize, BTreeSet<_>, NodeFaults)> = BTreeMap::new();
    for row in rows.iter().filter(|row| !row.node.is_empty()) {
        let cause = rankwarden_operator::api::word(&row.cause);
        if cause == Cause::Preempted {
            continue;
        }
        let (of_hardware, jobs, faults) = by_node.entry(&row.node).or_default();
        let is_hardware = cause == Cause::GpuFault || row.action == "quarantine";
        *of_hardware +=
            usize::from(is_hardware || rankwarden_coordinator::may_be_the_nodes_fault(cause));
        jobs.insert((&row.namespace, &row.job));
        *faults.causes.entry(&row.cause).or_default() += 1;
        (faults.node, faults.latest) = (&row.node, row.time.max(faults.latest));
        (faults.faults, faults.jobs) = (faults.faults + 1, jobs.len());
    }
    let mut nodes: Vec<_> = by_node.into_values().collect();
    nodes.sort_by_key(|(of_hardware, _, it)| std::cmp::Reverse((*of_hardware, it.faults, it.jobs)));
    nodes.into_iter().map(|(.., faults)| faults).collect()
}

fn ago(time: Timestamp, now: Timestamp) -> String {
    age((now.as_second() - time.as_second()) as f64)
}

impl Row {
    fn cells(self, now: Timestamp) -> [String; 9] {
        let Self { namespace, job, cause, culprit_ranks, node, summary, .. } = self;
        let action = if self.observed { "observed".into() } else { self.action };
        let (number, age) = (self.number.to_string(), ago(self.time, now));
        [namespace, job, number, age, cause, culprit_ranks, node, action, summary]
    }
}

impl NodeFaults<'_> {
    fn cells(&self) -> Vec<String> {
        let causes = self.causes.iter().map(|(cause, count)| format!("{cause}={count}"));
        vec![
            self.node.into(),
            self.faults.to_string(),
            self.jobs.to_string(),
            ago(self.latest, Timestamp::now()),
            self.quarantine.clone(),
            causes.collect::<Vec<_>>().join(","),
        ]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_with_a_hardware_fault_ranks_above_one_with_a_program_that_keeps_crashing() {
        let rows = [
            ("a", "crashed", "x"),
            ("a", "crashed", "x"),
            ("a", "absent", "y"),
            ("b", "gpu-fault", "x"),
            ("c", "preempted", "x"),
            ("", "unknown", "x"),
        ]
        .map(|(node, cause, job)| Row {
            node: node.into(),
            cause: cause.into(),
            job: job.into(),
            ..Row::default()
        });
        let ranked = by_node(&rows).into_iter().map(|it| (it.node, it.faults, it.jobs));
        assert_eq!(ranked.collect::<Vec<_>>(), [("b", 1, 1), ("a", 3, 2)]);
    }
}
