//! torchrun's flags for the ranks' output.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::Context;
use rankwarden_sidecar::launcher::{Logs, Selection};

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Logs")]
pub struct LogFlags {
    /// The folder for log files [default: a new one in $TMPDIR].
    #[arg(long, alias = "log_dir", env = "PET_LOG_DIR", value_name = "DIR")]
    log_dir: Option<String>,
    /// Send streams to log files only: 1 for stdout, 2 for stderr, 3 for both, or by local rank, as in 0:1,1:3.
    // The alias is an abbreviation that --report would make ambiguous.
    #[arg(short, long, alias = "re", env = "PET_REDIRECTS", value_name = "STREAMS")]
    redirects: Option<Selection>,
    /// Send streams to log files, and with a prefix to the console. Same format as --redirects.
    #[arg(short, long, env = "PET_TEE", value_name = "STREAMS")]
    tee: Option<Selection>,
    /// The prefix for --tee, which can use ${role_name}, ${local_rank}, ${rank} and ${hostname}.
    #[arg(
        long,
        alias = "log_line_prefix_template",
        env = "PET_LOG_LINE_PREFIX_TEMPLATE",
        value_name = "TEXT"
    )]
    log_line_prefix_template: Option<String>,
    /// Show only these local ranks on the console.
    #[arg(
        long,
        alias = "local_ranks_filter",
        env = "PET_LOCAL_RANKS_FILTER",
        value_name = "N,..."
    )]
    local_ranks_filter: Option<String>,
    /// Collect the lines of --tee that hold one of these texts in filtered_stdout.log. Two commas stand for one.
    #[arg(
        long,
        alias = "duplicate_stdout_filters",
        env = "PET_DUPLICATE_STDOUT_FILTERS",
        value_name = "TEXT,..."
    )]
    duplicate_stdout_filters: Option<String>,
    /// Like the previous flag, but for filtered_stderr.log.
    #[arg(
        long,
        alias = "duplicate_stderr_filters",
        env = "PET_DUPLICATE_STDERR_FILTERS",
        value_name = "TEXT,..."
    )]
    duplicate_stderr_filters: Option<String>,
}

impl LogFlags {
    /// Whether any of them changes where output goes.
    pub fn is_any_given(&self) -> bool {
        self.needs_folder() || given(&self.local_ranks_filter).is_some()
    }

    fn needs_folder(&self) -> bool {
        let selections = [&self.redirects, &self.tee];
        given(&self.log_dir).is_some() || selections.into_iter().flatten().any(|it| !it.is_empty())
    }

    /// Makes the run's folder, if it needs one.
    pub fn prepare(&self, run_id: &str) -> anyhow::Result<Logs> {
        let shown = given(&self.local_ranks_filter).into_iter().flat_map(|list| list.split(','));
        let shown: Result<_, _> = shown.map(|rank| rank.trim().parse()).collect();
        let shown = shown.context("--local-ranks-filter takes local ranks, as in 0,1,2")?;
        let is_off = given(&self.log_dir) == Some("/dev/null");
        let folder =
            (self.needs_folder() && !is_off).then(|| self.make_folder(run_id)).transpose()?;
        let template = given(&self.log_line_prefix_template).map(String::from);
        let texts = |list: &Option<String>| {
            let parts = given(list).map(|list| list.replace(",,", "\0")).unwrap_or_default();
            parts.split_terminator(',').map(|text| text.replace('\0', ",")).collect()
        };
        Ok(Logs {
            folder,
            redirects: self.redirects.clone().unwrap_or_default(),
            tee: self.tee.clone().unwrap_or_default(),
            shown,
            prefix: template
                .or_else(|| std::env::var("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE").ok()),
            filters: [texts(&self.duplicate_stdout_filters), texts(&self.duplicate_stderr_filters)],
        })
    }

    fn make_folder(&self, run_id: &str) -> anyhow::Result<PathBuf> {
        let parent =
            given(&self.log_dir).map_or_else(std::env::temp_dir, |dir| Path::new(dir).into());
        let make = || {
            std::fs::create_dir_all(&parent)?;
            let prefix = format!("{}_", run_id.replace('/', "_"));
            let private = PermissionsExt::from_mode(0o700);
            tempfile::Builder::new().prefix(&prefix).permissions(private).tempdir_in(&parent)
        };
        let folder = make()
            .with_context(|| format!("cannot make a log folder in {}", parent.display()))?
            .keep();
        tracing::info!("the ranks' logs are in {}", folder.display());
        Ok(folder)
    }
}

/// torchrun takes an empty value for none.
fn given(text: &Option<String>) -> Option<&str> {
    text.as_deref().filter(|text| !text.is_empty())
}
