//! Prints the verdict on the paths given, without building the whole command line.

use std::path::PathBuf;

use rankwarden_analysis::{Error, Options, analyze};

fn main() -> Result<(), Error> {
    let paths: Vec<_> = std::env::args_os().skip(1).map(PathBuf::from).collect();
    let analysis = analyze(&paths, &Options::default())?;
    analysis.warnings.iter().for_each(|warning| eprintln!("{}", warning.escape_debug()));
    println!("{}", serde_json::json!(analysis.verdict));
    Ok(())
}
