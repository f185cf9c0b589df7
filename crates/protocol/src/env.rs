//! The environment variables by which the launcher talks to code inside a rank.

/// The folder in which a rank writes its health page. Its presence means "under a launcher".
pub const RANK_DIR: &str = "RANKWARDEN_RANK_DIR";

/// Which events the NCCL plugin asks for: `off`, `light` or `full`.
pub const WATCH_LEVEL: &str = "RANKWARDEN_WATCH_LEVEL";

/// The NCCL profiler plugin that ours displaced, which ours then runs.
pub const NEXT_PLUGIN: &str = "RANKWARDEN_NEXT_PLUGIN";
