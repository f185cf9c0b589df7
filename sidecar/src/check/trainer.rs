//! The NCCL library and settings that the job's own ranks use, so that a pair test can use them too.
//!
//! A script may set them itself, so the shim notes them when a rank makes a process group. Until then,
//! and for programs without PyTorch, those of the container stand.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use rankwarden_protocol::env::FUSE_BROADCASTS;
use serde::{Deserialize, Serialize};

use super::collective::configured_library;
use crate::{files_in, rank_files};

/// The extensions of the shim's files, which lie beside the ranks' folders.
const OF_NCCL: &str = "nccl-settings";
const OF_OTHER_BACKEND: &str = "host-settings";
const MAX_BYTES: u64 = 1 << 20;
const VISIBLE_GPUS: &str = "CUDA_VISIBLE_DEVICES";
/// NCCL's variables, and those that find and set up its network plugins. The shim notes these too.
const PREFIXES: [&str; 5] = ["NCCL_", "FI_", "OFI_", "UCX_", "LD_LIBRARY_PATH"];
/// These would overwrite the job's files or take its ports, or are the launcher's own.
const LEFT_OUT: [&str; 8] = [
    "NCCL_DEBUG",
    "NCCL_PROFILER_PLUGIN",
    "NCCL_TOPO_DUMP_FILE",
    "NCCL_GRAPH_DUMP_FILE",
    "NCCL_COMM_ID",
    "NCCL_RAS_",
    "NCCL_SET_THREAD_NAME",
    FUSE_BROADCASTS,
];
/// Prints where pip has put the NCCL that PyTorch and JAX load.
const FIND_LIBRARY: &str = "import importlib.util as u; print(list(u.find_spec('nvidia.nccl').submodule_search_locations)[0])";

type Variables = BTreeMap<String, String>;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct TrainerSettings {
    /// Whether a rank has noted them.
    pub is_known: bool,
    pub differs_from_container: bool,
    /// No test can stand for such ranks.
    pub differs_by_rank: bool,
    /// Whether the ranks have made process groups, but none on NCCL.
    pub is_host_only: bool,
    /// The job's interpreter.
    pub python: OsString,
    noted: Noted,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Noted {
    library: Option<PathBuf>,
    variables: Variables,
}

impl TrainerSettings {
    /// Takes what ranks have noted in these folders, if they have.
    pub fn update(&mut self, folders: &[PathBuf]) {
        let files: Vec<_> = folders.iter().flat_map(|folder| files_in(folder)).collect();
        let with = |extension| {
            files.iter().filter(move |it| it.extension() == Some(OsStr::new(extension)))
        };
        let read =
            |file: &PathBuf| serde_json::from_slice(&rank_files::read(file, MAX_BYTES)?).ok();
        let all: Vec<Noted> = with(OF_NCCL).filter_map(read).collect();
        let Some(first) = all.first() else {
            self.is_host_only |= !self.is_known && with(OF_OTHER_BACKEND).next().is_some();
            return;
        };
        (self.noted, self.is_known, self.is_host_only) = (first.clone(), true, false);
        self.differs_by_rank = all.iter().any(|it| it.passed_on() != first.passed_on());
        self.differs_from_container = first.passed_on() != of_container(is_passed_on);
    }

    /// Gives the variables of the trainer to the process that tests this many GPUs.
    pub fn apply_to(&self, command: &mut Command, gpus: u32) {
        let is_dropped = |name: &str| is_setting(name) && (self.is_known || !is_passed_on(name));
        of_container(is_dropped).keys().for_each(|name| _ = command.env_remove(name));
        command.envs(self.noted.passed_on()).env("NCCL_RAS_ENABLE", "0");
        // A shorter list is that of one rank alone.
        let visible = self.noted.variables.get(VISIBLE_GPUS);
        command.envs(
            visible
                .filter(|it| it.split(',').count() >= gpus as usize)
                .map(|it| (VISIBLE_GPUS, it)),
        );
    }

    /// `None` leaves it to the loader.
    pub fn library(&self) -> Option<PathBuf> {
        self.noted.library.clone().or_else(configured_library).or_else(|| {
            let mut python = Command::new(&self.python);
            let output = python.args(["-c", FIND_LIBRARY]).stdin(Stdio::null()).output().ok()?;
            let folder =
                String::from_utf8(output.stdout).ok().filter(|_| output.status.success())?;
            Some(Path::new(folder.lines().last()?).join("lib/libnccl.so.2"))
                .filter(|it| it.exists())
        })
    }
}

impl Noted {
    fn passed_on(&self) -> Variables {
        self.variables.clone().into_iter().filter(|(name, _)| is_passed_on(name)).collect()
    }
}

fn is_setting(name: &str) -> bool {
    PREFIXES.iter().any(|prefix| name.starts_with(prefix))
}

fn is_passed_on(name: &str) -> bool {
    is_setting(name) && !LEFT_OUT.iter().any(|prefix| name.starts_with(prefix))
}

fn of_container(is_wanted: impl Fn(&str) -> bool) -> Variables {
    let text =
        |(name, value): (OsString, OsString)| name.into_string().ok().zip(value.into_string().ok());
    std::env::vars_os().filter_map(text).filter(|(name, _)| is_wanted(name)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_test_gets_the_trainers_library_and_network_settings_but_not_its_files() {
        let (folder, mut settings) = (tempfile::tempdir().unwrap(), TrainerSettings::default());
        let mut after = |name: &str, text: &str| {
            std::fs::write(folder.path().join(name), text).unwrap();
            settings.update(&[folder.path().into()]);
            settings.clone()
        };
        assert!(after("1.host-settings", "").is_host_only);
        let variables = r#"{"NCCL_IB_HCA": "mlx5_9", "NCCL_DEBUG_FILE": "log", "LD_PRELOAD": "x"}"#;
        let noted = after(
            "1.nccl-settings",
            &format!(r#"{{"library": "/n.so", "variables": {variables}}}"#),
        );
        assert!(noted.differs_from_container && !noted.is_host_only);
        assert_eq!(noted.library(), Some("/n.so".into()));
        let mut command = Command::new("test");
        noted.apply_to(&mut command, 1);
        let set: Vec<_> = command.get_envs().filter_map(|(name, it)| it.map(|_| name)).collect();
        assert_eq!(set, ["NCCL_IB_HCA", "NCCL_RAS_ENABLE"]);
        let other = r#"{"library": "/n.so", "variables": {"NCCL_IB_HCA": "mlx5_0"}}"#;
        assert!(!noted.differs_by_rank && after("2.nccl-settings", other).differs_by_rank);
    }
}
