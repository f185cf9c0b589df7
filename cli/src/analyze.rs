//! `rankwarden analyze`: a verdict from whatever files a job left behind.

use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use rankwarden_analysis::{Options, analyze};
use rankwarden_render::Answer;

use crate::output::{print, say, wants_colour, write};

/// A shorter read shows no progress bar.
const LONG_READ: Duration = Duration::from_millis(500);
const MAX_WARNINGS: usize = 20;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Flight recorder dumps, logs, kernel logs, pod lists or incidents: files, folders, archives,
    /// or - for standard input.
    #[arg(value_name = "PATH", required = true)]
    pub paths: Vec<PathBuf>,
    /// Print the verdict as JSON.
    #[arg(long)]
    pub json: bool,
    /// Also write a self-contained HTML report.
    #[arg(long, value_name = "FILE")]
    pub html: Option<PathBuf>,
    /// Also write a trace that Perfetto opens.
    #[arg(long, value_name = "FILE")]
    pub trace: Option<PathBuf>,
    /// Log rules and Xid classes that extend or override the built-in ones.
    #[arg(long, value_name = "FILE", env = rankwarden_protocol::env::RULES)]
    pub rules: Option<PathBuf>,
}

/// Exits with 0 whatever the verdict, and with 2 if there is none.
pub fn run(args: &Args) -> ExitCode {
    answer(args).map_or_else(
        |error| {
            say(&format!("Error: {error:#}"));
            ExitCode::from(2)
        },
        |()| ExitCode::SUCCESS,
    )
}

fn answer(args: &Args) -> anyhow::Result<()> {
    let style =
        ProgressStyle::with_template("reading {wide_bar} {bytes}/{total_bytes}, {eta} left")?;
    let bar = ProgressBar::hidden().with_style(style);
    let shown = bar.clone();
    let progress = move |done, total| {
        if shown.is_hidden() && shown.elapsed() > LONG_READ && io::stderr().is_terminal() {
            shown.set_draw_target(ProgressDrawTarget::stderr());
        }
        shown.set_length(total);
        shown.set_position(done);
    };
    let analysis = analyze(
        &args.paths,
        &Options { rules: args.rules.clone(), progress: Some(Box::new(progress)) },
    );
    bar.finish_and_clear();
    let analysis = analysis?;

    let warnings = &analysis.warnings;
    warnings.iter().take(MAX_WARNINGS).for_each(|warning| say(&format!("warning: {warning}")));
    if warnings.len() > MAX_WARNINGS {
        say(&format!("warning: and {} more like these", warnings.len() - MAX_WARNINGS));
    }
    let answer = Answer {
        verdict: &analysis.verdict,
        waits: &analysis.waits,
        case: &analysis.case,
        warnings,
    };
    let text = match args.json {
        true => format!("{}\n", serde_json::to_string_pretty(answer.verdict)?),
        false => answer.terminal(wants_colour()),
    };
    print(&text)?;
    if let Some(path) = &args.html {
        write(path, |file| file.write_all(answer.html().as_bytes()))?;
    }
    args.trace.as_ref().map_or(Ok(()), |path| write(path, |file| answer.write_trace(file)))
}
