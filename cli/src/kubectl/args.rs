//! The commands' flags. Where kubectl has a flag for the same thing, they have its name.

use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgAction, Args, Subcommand, ValueEnum, value_parser};
use jiff::Timestamp;
use rankwarden_operator::api::{CAUSES, word};
use rankwarden_operator::wire::is_name;
use rankwarden_protocol::{Cause, parse_duration};

use super::target::{Target, node_name};

#[derive(Debug, Subcommand)]
pub enum Command {
    /// List the jobs in a cluster, each with its latest verdict.
    Status(Box<StatusArgs>),
    /// Say why a job in a cluster waits, or why it last stopped.
    Why(Box<WhyArgs>),
    /// List the recorded incidents, including those of deleted jobs.
    Incidents(Box<IncidentsArgs>),
    /// List nodes by the number of faults that they were blamed for.
    Nodes(Box<NodesArgs>),
    /// Save the evidence of a running job now, and leave it running.
    Dump(Box<DumpArgs>),
    /// Stop a job's ranks, with time for a checkpoint, and start them again.
    Restart(Box<RestartArgs>),
    /// Keep new pods off nodes.
    Quarantine(Box<QuarantineArgs>),
    /// Let pods onto quarantined nodes again.
    Release(Box<ReleaseArgs>),
    /// Print a shell completion script.
    Completion { shell: Shell },
    /// Print what the last of these words could become.
    #[command(skip)]
    Complete { words: Vec<String>, is_plugin: bool },
}

#[derive(Debug, Args)]
pub struct StatusArgs {
    /// Only these jobs, as NAME or KIND/NAME.
    #[arg(value_name = "JOB")]
    pub jobs: Vec<Target>,
    /// Look in every namespace.
    #[arg(short = 'A', long)]
    pub all_namespaces: bool,
    /// Only jobs with these labels, such as team=a,tier!=test.
    #[arg(short = 'l', long, conflicts_with = "jobs")]
    pub selector: Option<String>,
    /// Keep watching, and print each job again when it changes.
    #[arg(short, long)]
    pub watch: bool,
    /// Print more columns, the resources, or only their names.
    #[arg(short, long, value_name = "FORMAT")]
    pub output: Option<Layout>,
    /// Do not print the column headers.
    #[arg(long)]
    pub no_headers: bool,
    #[command(flatten)]
    pub connection: Connection,
}

#[derive(Debug, Args)]
pub struct WhyArgs {
    /// NAME or KIND/NAME, such as pretrain, job/train or sts/serve.
    pub job: Target,
    /// Look in every namespace.
    #[arg(short = 'A', long)]
    pub all_namespaces: bool,
    /// Explain the incident with this number.
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    pub incident: Option<u32>,
    /// Explain the latest dump.
    #[arg(long, conflicts_with = "incident")]
    pub dump: bool,
    #[command(flatten)]
    pub outputs: Outputs,
    #[command(flatten)]
    pub connection: Connection,
}

#[derive(Debug, Args)]
pub struct IncidentsArgs {
    /// Only incidents of jobs or owners with this name.
    pub job: Option<Target>,
    /// Look in every namespace.
    #[arg(short = 'A', long)]
    pub all_namespaces: bool,
    /// Only incidents that blame this node.
    #[arg(long, value_name = "NAME", value_parser = node_name)]
    pub node: Option<String>,
    /// Only incidents with this cause, such as gpu-fault.
    #[arg(long, value_parser = cause)]
    pub cause: Option<Cause>,
    /// Only incidents newer than this age or time, such as 24h or 2026-01-31T08:00:00Z.
    #[arg(long, value_name = "TIME", value_parser = moment)]
    pub since: Option<Timestamp>,
    /// Only incidents older than this age or time.
    #[arg(long, value_name = "TIME", value_parser = moment)]
    pub until: Option<Timestamp>,
    /// Print the summaries too, the rows as data, or only the resources' names.
    #[arg(short, long, value_name = "FORMAT")]
    pub output: Option<Layout>,
    /// Do not print the column headers.
    #[arg(long)]
    pub no_headers: bool,
    #[command(flatten)]
    pub connection: Connection,
}

#[derive(Debug, Args)]
#[command(after_help = "Without --namespace, the faults of every namespace count.")]
pub struct NodesArgs {
    /// Count only faults newer than this age or time, such as 7d or 2026-01-31T08:00:00Z.
    #[arg(long, value_name = "TIME", value_parser = moment)]
    pub since: Option<Timestamp>,
    /// Print the rows as data.
    #[arg(short, long, value_name = "FORMAT")]
    pub output: Option<DataFormat>,
    /// Do not print the column headers.
    #[arg(long)]
    pub no_headers: bool,
    #[command(flatten)]
    pub connection: Connection,
}

#[derive(Debug, Args)]
#[command(after_help = "Without --bundle or --html, the evidence goes to NAME-dump-N.tar.gz.")]
pub struct DumpArgs {
    /// NAME or KIND/NAME, such as pretrain, job/train or sts/serve.
    pub job: Target,
    #[command(flatten)]
    pub outputs: Outputs,
    /// How long to wait for the operator; 0 means no limit.
    #[arg(long, value_name = "DURATION", default_value = "1m", value_parser = limit)]
    pub timeout: Duration,
    #[command(flatten)]
    pub connection: Connection,
}

#[derive(Debug, Args)]
pub struct RestartArgs {
    /// NAME or KIND/NAME, such as pretrain, job/train or sts/serve.
    pub job: Target,
    /// Test the job's nodes in pairs before the ranks start again, and replace a bad one.
    #[arg(long)]
    pub check: bool,
    #[command(flatten)]
    pub waiting: WaitOptions,
    #[command(flatten)]
    pub connection: Connection,
}

#[derive(Debug, Args)]
pub struct QuarantineArgs {
    /// The names of the nodes.
    #[arg(value_name = "NODE", required = true, value_parser = node_name)]
    pub nodes: Vec<String>,
    /// The reason, which is recorded in the NodeQuarantine.
    #[arg(long, value_name = "TEXT")]
    pub reason: Option<String>,
    /// Keep the node out until it is released (manual), or until it passes its probe (automatic)
    /// [default: as its quarantine says; manual for a new one].
    #[arg(long, value_name = "HOW", value_parser = ["manual", "automatic"])]
    pub release: Option<String>,
    #[command(flatten)]
    pub waiting: WaitOptions,
    #[command(flatten)]
    pub connection: Connection,
}

#[derive(Debug, Args)]
pub struct ReleaseArgs {
    /// The names of the nodes.
    #[arg(value_name = "NODE", required = true, value_parser = node_name)]
    pub nodes: Vec<String>,
    #[command(flatten)]
    pub waiting: WaitOptions,
    #[command(flatten)]
    pub connection: Connection,
}

/// Where a verdict and its evidence go.
#[derive(Debug, Args)]
pub struct Outputs {
    /// Print the verdict as data.
    #[arg(short, long, value_name = "FORMAT")]
    pub output: Option<DataFormat>,
    /// The same as -o json.
    #[arg(long, conflicts_with = "output")]
    pub json: bool,
    /// Also write a self-contained HTML report.
    #[arg(long, value_name = "FILE")]
    pub html: Option<PathBuf>,
    /// Also write the evidence, as a .tar.gz that `analyze` opens.
    #[arg(long, value_name = "FILE")]
    pub bundle: Option<PathBuf>,
}

#[derive(Debug, Args)]
pub struct WaitOptions {
    /// Wait until the operator has done it.
    #[arg(long, value_name = "BOOL", action = ArgAction::Set, default_value_t = true)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub wait: bool,
    /// How long to wait; 0 means no limit.
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = limit)]
    pub timeout: Duration,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Options of kubectl")]
pub struct Connection {
    /// The namespace, if not the context's.
    #[arg(short, long, value_parser = namespace)]
    pub namespace: Option<String>,
    /// The file to use, in place of those in KUBECONFIG or ~/.kube/config.
    #[arg(long, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context, if not the current one.
    #[arg(long, value_name = "NAME")]
    pub context: Option<String>,
    /// The kubeconfig's cluster, if not the context's.
    #[arg(long, value_name = "NAME")]
    pub cluster: Option<String>,
    /// The kubeconfig's user, if not the context's.
    #[arg(long, value_name = "NAME")]
    pub user: Option<String>,
    /// The user to impersonate.
    #[arg(long = "as", value_name = "USER")]
    pub as_user: Option<String>,
    /// A group to impersonate; can be repeated.
    #[arg(long, value_name = "GROUP")]
    pub as_group: Vec<String>,
    /// The UID to impersonate.
    #[arg(long, value_name = "UID")]
    pub as_uid: Option<String>,
    /// How long one request may go unanswered; 0 means no limit.
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = limit)]
    pub request_timeout: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Layout {
    Wide,
    Json,
    Yaml,
    Name,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum DataFormat {
    Json,
    Yaml,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum Shell {
    Bash,
    Zsh,
    Fish,
}

impl Connection {
    pub fn grammar() -> clap::Command {
        Self::augment_args(clap::Command::new("connection").no_binary_name(true))
    }

    /// The one of these flags that `word` is, with no value attached.
    pub fn flag(word: &str) -> Option<clap::Arg> {
        Self::grammar().get_arguments().find(|flag| is_spelt(flag, word)).cloned()
    }
}

impl DataFormat {
    pub fn write(self, value: &impl serde::Serialize) -> anyhow::Result<String> {
        Ok(match self {
            Self::Json => serde_json::to_string_pretty(value)? + "\n",
            Self::Yaml => serde_yaml::to_string(value)?,
        })
    }
}

pub fn is_spelt(flag: &clap::Arg, word: &str) -> bool {
    flag.get_long().is_some_and(|long| word.strip_prefix("--") == Some(long))
        || flag.get_short().is_some_and(|short| word == format!("-{short}"))
}

/// As kubectl reads one: a bare number is seconds, and zero is no limit.
fn limit(text: &str) -> Result<Duration, String> {
    match text.strip_suffix('s').unwrap_or(text).parse() {
        Ok(0) => Ok(Duration::MAX),
        Ok(seconds) => Ok(Duration::from_secs(seconds)),
        Err(_) => parse_duration(text),
    }
}

fn moment(text: &str) -> Result<Timestamp, &'static str> {
    let ago = || Timestamp::now().checked_sub(parse_duration(text).ok()?).ok();
    text.parse()
        .ok()
        .or_else(ago)
        .ok_or("write a duration like 24h, or a time like 2026-01-31T08:00:00Z")
}

fn cause(text: &str) -> Result<Cause, String> {
    let known = CAUSES.contains(&text).then(|| word(text));
    known.ok_or_else(|| format!("write one of {}", CAUSES.join(", ")))
}

fn namespace(text: &str) -> Result<String, &'static str> {
    is_name(text).then(|| text.into()).ok_or("this is not a valid namespace name")
}
