//! `--on-incident`: runs the user's command beside the job, which never waits for it.

use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, Seek, Write};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;

use rankwarden_protocol::{BundleId, Incident};
use rankwarden_sidecar::agent::find_evidence;
use tokio::task::JoinSet;

/// Once the job is over, commands get this long before `run` exits and leaves them running.
const LAST_WAIT: Duration = Duration::from_secs(60);

pub struct OnIncident {
    command: Option<OsString>,
    /// Where this machine saves evidence.
    incidents: PathBuf,
    /// The latest incident that it was run for, and whether that had a node. A check can add one.
    told: (BundleId, bool),
    running: JoinSet<()>,
}

impl OnIncident {
    pub fn new(command: Option<OsString>, incidents: PathBuf) -> Self {
        Self { command, incidents, told: Default::default(), running: JoinSet::new() }
    }

    /// Runs it for those new incidents whose evidence is saved, which are those up to `saved`.
    pub fn run_for(&mut self, incidents: &[Incident], saved: BundleId) {
        let Some(command) = &self.command else { return };
        for incident in incidents.iter().filter(|it| BundleId::of(it) <= saved) {
            if version(incident) <= self.told {
                continue;
            }
            self.told = version(incident);
            let mut json = serde_json::json!(incident);
            json["version"] = 1.into();
            let folder = find_evidence(&self.incidents, incident);
            json["evidence_dir"] = folder.as_ref().map(|it| it.to_string_lossy()).into();
            let command = command.clone();
            self.running.spawn_blocking(move || {
                match run(&command, &format!("{json}\n")).as_deref() {
                    Ok("0") => {}
                    Ok("") => tracing::warn!("the --on-incident command was killed"),
                    Ok(code) => tracing::warn!("the --on-incident command exited with code {code}"),
                    Err(error) => tracing::warn!("cannot run the --on-incident command: {error}"),
                }
            });
        }
    }

    /// Leaves the incidents up to this one to another machine.
    pub fn skip(&mut self, incident: Option<&Incident>) {
        self.told = self.told.max(incident.map(version).unwrap_or_default());
    }

    pub async fn finish(mut self, incidents: &[Incident]) {
        self.run_for(incidents, incidents.last().map(BundleId::of).unwrap_or_default());
        if tokio::time::timeout(LAST_WAIT, self.running.join_all()).await.is_err() {
            tracing::warn!("the --on-incident command is still running; not waiting for it");
        }
    }
}

fn version(incident: &Incident) -> (BundleId, bool) {
    (BundleId::of(incident), incident.verdict.node.is_some())
}

/// Returns its exit code. The launcher reaps every child of this process, so a coordinator passes that on.
fn run(command: &OsString, input: &str) -> io::Result<String> {
    let mut file = tempfile::tempfile()?;
    file.write_all(input.as_bytes())?;
    file.rewind()?;
    let (code, code_writer) = io::pipe()?;
    let mut coordinator = Command::new("sh");
    coordinator.args(["-c", r#"sh -c "$1" >&2; echo $?"#, "sh"]).arg(command).process_group(0);
    let mut child = coordinator.stdin(file).stdout(Stdio::from(code_writer)).spawn()?;
    drop(coordinator);
    let line = BufReader::new(code).lines().next().transpose()?;
    let _ = child.try_wait();
    Ok(line.unwrap_or_default())
}
