//! `status`: jobs as a table or as data, once or as they change.

use std::collections::{HashMap, HashSet};

use futures::stream::{self, StreamExt};
use jiff::Timestamp;
use kube::ResourceExt;
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::{self, Event, watcher};
use rankwarden_operator::CallError;
use serde_json::json;

use super::args::{self, DataFormat, Layout};
use super::cluster::Cluster;
use super::jobs::{self, Found, Job, JobKind};
use super::table::Table;
use crate::output::{print, say};

pub async fn run(args: args::StatusArgs) -> anyhow::Result<()> {
    let cluster = Cluster::connect(&args.connection).await?;
    let scope = cluster.scope(args.all_namespaces);
    let mut found = Found::default();
    if args.jobs.is_empty() {
        found = jobs::list(&cluster, scope, args.selector.as_deref().unwrap_or_default()).await?;
        for refusal in &found.refusals {
            say(&format!("warning: {refusal}"));
        }
    }
    for target in &args.jobs {
        let more = jobs::find_all(&cluster, scope, target).await?;
        found.kinds.extend(more.iter().map(|job| job.kind));
        found.jobs.extend(more);
    }
    found.sort();
    if found.jobs.is_empty() && matches!(args.output, None | Some(Layout::Wide)) {
        say(&scope
            .map_or("No jobs found.".into(), |it| format!("No jobs found in {it} namespace.")));
    }
    let mut printer = StatusPrinter::new(&args);
    if print(&printer.show(&found.jobs, None)?)? && args.watch {
        follow(&cluster, &args, &found.kinds, printer).await?;
    }
    Ok(())
}

/// Returns once the output is closed.
async fn follow(
    cluster: &Cluster,
    args: &args::StatusArgs,
    kinds: &[JobKind],
    mut printer: StatusPrinter<'_>,
) -> anyhow::Result<()> {
    let config = watcher::Config::default().labels(args.selector.as_deref().unwrap_or_default());
    let watches = kinds.iter().map(|&kind| {
        let api = kind.api(cluster, cluster.scope(args.all_namespaces));
        watcher(api, config.clone()).default_backoff().map(move |event| (kind, event)).boxed()
    });
    let (mut events, mut listed) = (stream::select_all(watches), HashMap::new());
    let mut is_cut_off = false;
    while let Some((kind, event)) = events.next().await {
        let listed: &mut HashSet<_> = listed.entry(kind.word()).or_default();
        let event = match event {
            Ok(event) => event,
            Err(error) => {
                let Some(failure) = explain(cluster, error) else { continue };
                if !failure.may_pass() {
                    return Err(failure.into());
                } else if !std::mem::replace(&mut is_cut_off, true) {
                    say(&format!("warning: {failure}; trying again"));
                }
                continue;
            }
        };
        is_cut_off &= matches!(event, Event::Init);
        let text = match event {
            Event::Init => {
                listed.clear();
                continue;
            }
            Event::InitApply(object) => {
                listed.insert(object.uid());
                printer.change(Job::new(kind, object))?
            }
            Event::Apply(object) => printer.change(Job::new(kind, object))?,
            Event::Delete(object) => printer.forget(|job| job.object.uid() == object.uid())?,
            Event::InitDone => {
                printer.forget(|job| job.kind == kind && !listed.contains(&job.object.uid()))?
            }
        };
        if !print(&text)? {
            break;
        }
    }
    Ok(())
}

/// Nothing for a watch that has only expired, and begins again with a list.
fn explain(cluster: &Cluster, error: watcher::Error) -> Option<CallError> {
    use watcher::Error::{InitialListFailed, WatchError, WatchFailed, WatchStartFailed};
    let error = match error {
        InitialListFailed(error) | WatchStartFailed(error) | WatchFailed(error) => error,
        WatchError(status) => kube::Error::Api(status),
        _ => return None,
    };
    Some(cluster.explain(&error)).filter(|failure| failure.code != Some(410))
}

/// Turns jobs into text, and remembers how it last showed each.
struct StatusPrinter<'a> {
    args: &'a args::StatusArgs,
    table: Table,
    needs_header: bool,
    shown: HashMap<Option<String>, Job>,
}

impl<'a> StatusPrinter<'a> {
    fn new(args: &'a args::StatusArgs) -> Self {
        let is_wide = args.output == Some(Layout::Wide);
        let table = Table { has_namespaces: args.all_namespaces, is_wide, widths: Vec::new() };
        Self { args, table, needs_header: !args.no_headers, shown: HashMap::new() }
    }

    fn show(&mut self, jobs: &[Job], state: Option<&str>) -> anyhow::Result<String> {
        if self.args.watch && state.is_none() {
            self.shown.extend(jobs.iter().map(|job| (job.object.uid(), job.clone())));
        }
        let data = match self.args.output {
            Some(Layout::Json) => DataFormat::Json,
            Some(Layout::Yaml) => DataFormat::Yaml,
            Some(Layout::Name) => {
                return Ok(jobs.iter().map(|job| job.full_name() + "\n").collect());
            }
            None | Some(Layout::Wide) => {
                let now = Timestamp::now().as_second() as f64;
                let has_header = !jobs.is_empty() && std::mem::take(&mut self.needs_header);
                let rows = jobs.iter().map(|job| self.table.row(job, state, now));
                let header = has_header.then(|| self.table.header());
                let rows: Vec<_> = header.into_iter().chain(rows).collect();
                return Ok(self.table.write(&rows));
            }
        };
        let objects: Vec<_> = jobs.iter().map(|job| &job.object).collect();
        match (&objects[..], self.args.jobs.len()) {
            _ if self.args.watch => {
                let start = if data == DataFormat::Yaml { "---\n" } else { "" };
                objects.iter().map(|it| Ok(format!("{start}{}", data.write(it)?))).collect()
            }
            ([only], 1) => data.write(only),
            _ => data.write(&json!({"apiVersion": "v1", "kind": "List", "items": objects})),
        }
    }

    /// Nothing, if the job is not wanted or would look as it did.
    fn change(&mut self, job: Job) -> anyhow::Result<String> {
        let targets = &self.args.jobs;
        let is_wanted = targets.is_empty() || targets.iter().any(|target| target.means(&job));
        let is_same = |old: &Job| match self.args.output {
            Some(Layout::Json | Layout::Yaml | Layout::Name) => {
                old.object.resource_version() == job.object.resource_version()
            }
            _ => self.table.row(old, None, 0.0) == self.table.row(&job, None, 0.0),
        };
        if !is_wanted || self.shown.get(&job.object.uid()).is_some_and(is_same) {
            return Ok(String::new());
        }
        self.show(&[job], None)
    }

    fn forget(&mut self, is_gone: impl Fn(&Job) -> bool) -> anyhow::Result<String> {
        let gone = self.shown.extract_if(|_, job| is_gone(job)).map(|(_, job)| job);
        let gone: Vec<_> = gone.collect();
        self.show(&gone, Some("Deleted"))
    }
}
