//! Prints the verdict on the paths given, without building the whole command line.
//!
//! It is JSON, or with `--text` what a terminal shows.

use std::path::PathBuf;

use rankwarden_analysis::{Analysis, Error, Options, analyze};
use rankwarden_render::Answer;

fn main() -> Result<(), Error> {
    let (flags, paths): (Vec<_>, Vec<_>) =
        std::env::args_os().skip(1).map(PathBuf::from).partition(|it| it.as_os_str() == "--text");
    let analysis = analyze(&paths, &Options::default())?;
    let Analysis { verdict, waits, case, warnings } = &analysis;
    warnings.iter().for_each(|warning| eprintln!("{}", warning.escape_debug()));
    if flags.is_empty() {
        println!("{}", serde_json::json!(verdict));
    } else {
        print!("{}", Answer { verdict, waits, case, warnings }.terminal(false));
    }
    Ok(())
}
