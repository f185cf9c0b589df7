//! How an attempt's command is started: how often, with which arguments and with which variables.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;

use rankwarden_protocol::{Plan, env, name_ranks};

use super::command::{self, LauncherKind};
use super::environment::{self, Variables};
use super::options::{Config, Options};
use crate::SharedDir;
use crate::link::{CommandRole, Secrets};

pub struct Launch {
    pub plan: Plan,
    /// The attempt's folder.
    pub shared: SharedDir,
    rescue: PathBuf,
    pub role: CommandRole,
    /// With the flags that tell a launcher its place.
    pub command: Vec<OsString>,
    /// What every process gets.
    common: Variables,
    /// The defaults of a launcher's flags. Its ranks do not inherit them.
    pub of_launcher: Variables,
}

fn inherited(name: &str) -> Option<OsString> {
    std::env::var_os(name)
}

impl Launch {
    pub fn new(config: &Config, plan: Plan) -> Self {
        let mut launch = Self {
            plan,
            shared: config.shared.attempt(plan.attempt),
            rescue: config.shared.rescue(),
            role: CommandRole::Any,
            command: config.command.clone(),
            common: environment::of_command(&config.assets, inherited),
            of_launcher: Vec::new(),
        };
        let Options { only_watches, variables: from_flags, .. } = &config.options;
        if *only_watches {
            return launch;
        }
        launch.common.extend(environment::of_job(&plan, inherited));
        launch.common.retain(|(name, _)| from_flags.iter().all(|(set, _)| set != name));
        let Some(kind) = command::kind(&config.command) else {
            return Self { role: CommandRole::Rank, ..launch };
        };
        launch.role = match kind {
            LauncherKind::Wrapper => CommandRole::Wrapper,
            _ => CommandRole::Launcher,
        };
        let (hostfile, picks_gpus) =
            (launch.hostfile(), inherited("CUDA_VISIBLE_DEVICES").is_some());
        launch.command = command::with_flags(&config.command, kind, &plan, &hostfile, picks_gpus);
        launch.of_launcher = command::variables(&config.command, &plan);
        launch.of_launcher.retain(|(name, _)| inherited(name).is_none());
        launch
    }

    fn hostfile(&self) -> PathBuf {
        self.shared.0.join("hostfile")
    }

    /// How many processes to start.
    pub fn count(&self) -> u32 {
        if self.role == CommandRole::Rank { self.plan.local_world_size } else { 1 }
    }

    /// Makes the folders and files that they need. Without its folder a rank runs unwatched.
    pub fn write_files(&self) {
        for rank in self.plan.ranks() {
            let _ = std::fs::create_dir_all(self.shared.rank(rank));
        }
        if self.role.is_launcher() {
            let _ = std::fs::write(self.hostfile(), command::hostfile(&self.plan));
        }
    }

    pub fn set_variables(&self, process: &mut Command, options: &Options, local_rank: u32) {
        let Self { plan, shared, role, .. } = self;
        let dir = shared.rank(plan.ranks().start + local_rank);
        process.envs(self.common.iter().cloned());
        process.env(env::SHARED, &shared.0).env(env::ATTEMPT, plan.attempt.to_string());
        process.env(env::RESCUE_DIR, &self.rescue);
        process.env_remove(env::RANK_DIR).env_remove(env::PLANNED_WORLD_SIZE);
        // Our ranks are no business of an agent that is attached to this pod.
        process.env(env::SHIM, "");
        if *role == CommandRole::Rank {
            process.envs(environment::of_rank(plan, local_rank, &dir, inherited));
            process.envs(command::guard(local_rank));
        } else if plan.slots == 1 {
            // Ranks that do not register share this folder, which shows a stall. Beside other slots
            // they would be blamed under a number that is not theirs.
            // The command of `watch` may start ranks where the folder does not exist, and PyTorch
            // fails if it cannot make its dump pipe.
            let is_safe =
                |(name, _): &(&str, _)| *role != CommandRole::Any || *name == env::RANK_DIR;
            process.envs(environment::of_folder(&dir, inherited).into_iter().filter(is_safe));
        }
        if role.is_launcher() {
            process.envs(self.of_launcher.iter().cloned()).envs(environment::of_launcher(plan));
        }
        if *role != CommandRole::Any {
            process.envs(environment::of_options(options, plan, local_rank));
        }
    }

    /// Tells the user in one line what starts. The variables that it gets are logged at debug level.
    pub fn log(&self) {
        if self.role == CommandRole::Rank {
            let ranks: Vec<_> = self.plan.ranks().collect();
            let (ranks, world_size) = (name_ranks(&ranks), self.plan.world_size());
            tracing::info!(target: "environment", "starting {ranks} ({world_size} in the job)");
        } else {
            tracing::info!(target: "environment", "starting the command and watching its ranks");
        }
        let settings: Vec<_> =
            self.common.iter().map(|(name, value)| format!("{name}={}", value.display())).collect();
        let settings = Secrets::own().redact(&settings.join(" "));
        let nccl = match self.common.iter().any(|(name, _)| *name == environment::PLUGIN) {
            true => "NCCL with the profiler plugin or, if that does not load, with",
            false => "NCCL, like Gloo, with",
        };
        tracing::debug!(target: "environment", "will watch {nccl} PyTorch's flight recorder");
        if let Some(theirs) = environment::plugin_to_keep(inherited) {
            tracing::warn!(
                "rankwarden's profiler plugin is not loaded, because {} may need an NCCL \
                 interface older than version 4. To load it anyway, set {}=light or full",
                theirs.display(),
                env::WATCH_LEVEL
            );
        }
        if self.role == CommandRole::Any {
            tracing::debug!(target: "environment", "the command gets {settings}");
        } else {
            tracing::debug!(target: "environment", "ranks get torchrun's variables and {settings}");
        }
        if self.role.is_launcher() {
            tracing::info!("the command is a launcher, so it runs once and starts the ranks");
        }
    }
}
