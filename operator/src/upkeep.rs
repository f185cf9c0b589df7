//! What the chart's hooks do.

/// The arguments of the hidden subcommand `upkeep`.
pub async fn run(_arguments: &[String]) -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
    Ok(())
}
