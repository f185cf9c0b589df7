//! The environment variables by which the launcher talks to code inside a rank.

/// The folder in which a rank writes its health page and its hints. Its presence means "watched".
pub const RANK_DIR: &str = "RANKWARDEN_RANK_DIR";

/// Which events the NCCL plugin asks for: `off`, `light` or `full`.
pub const WATCH_LEVEL: &str = "RANKWARDEN_WATCH_LEVEL";

/// The NCCL profiler plugin that ours displaced, which ours then runs.
pub const NEXT_PLUGIN: &str = "RANKWARDEN_NEXT_PLUGIN";

/// NCCL's switch for fusing broadcasts. Unless it is 0, their start and end are hidden from plugins.
pub const FUSE_BROADCASTS: &str = "NCCL_ALLGATHERV_ENABLE";

/// Faults to inject, for comm-lib and the plugin: see [`Fault`](crate::Fault).
pub const FAULT: &str = "RANKWARDEN_FAULT";

/// How often the launcher has restarted the job, under torchrun's name.
pub const RESTART_COUNT: &str = "TORCHELASTIC_RESTART_COUNT";

/// Whether the command is itself a launcher: `true` or `false`. Unset, its name decides.
pub const COMMAND_IS_LAUNCHER: &str = "RANKWARDEN_COMMAND_IS_LAUNCHER";

/// Further variables whose values are kept out of evidence, separated by commas.
pub const SECRETS: &str = "RANKWARDEN_SECRETS";
/// The value of every variable whose name begins like this is a secret.
pub const SECRET_VALUE_PREFIX: &str = "RANKWARDEN_REDACT_";

/// In a pod that has no launcher of ours: the folder of the shim, which every Python is to run.
/// Empty to switch that off.
pub const SHIM: &str = "RANKWARDEN_SHIM";

/// The folder in which ranks register. Empty in a process that is a rank already, or a rank's helper.
pub const SHARED: &str = "RANKWARDEN_SHARED";

/// In a rank that the launcher has started itself: the size of the job that it planned.
pub const PLANNED_WORLD_SIZE: &str = "RANKWARDEN_PLANNED_WORLD_SIZE";

/// A value that only the ranks of one job know. comm-lib lets no rank join without it.
pub const JOB_KEY: &str = "RANKWARDEN_JOB_KEY";

/// The attempt, from 1.
pub const ATTEMPT: &str = "RANKWARDEN_ATTEMPT";

/// The folder in which protected ranks keep their training state between attempts.
pub const RESCUE_DIR: &str = "RANKWARDEN_RESCUE_DIR";

/// A file with a site's log rules and Xid classes.
pub const RULES: &str = "RANKWARDEN_RULES";

/// For a pod's launcher: the packages that standbys import, separated by commas. Unset, there are
/// no standbys.
pub const STANDBY: &str = "RANKWARDEN_STANDBY";
