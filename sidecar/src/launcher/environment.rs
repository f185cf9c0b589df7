//! The variables that ranks get: torchrun's, and those that switch the watching on.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use rankwarden_protocol::{Plan, env};

use super::{Options, assets, their_plugin};
use crate::{DUMP_PIPE, DUMP_PREFIX};

pub type Variables = Vec<(&'static str, OsString)>;

pub const PLUGIN: &str = "NCCL_PROFILER_PLUGIN";
/// The variable with the name that the job has for its ranks.
pub const RUN_ID: &str = "TORCHELASTIC_RUN_ID";
const ERROR_FILE: &str = "TORCHELASTIC_ERROR_FILE";

/// What torchrun would set for this rank, and the rank's folder.
pub fn of_rank(
    plan: &Plan,
    local_rank: u32,
    dir: &Path,
    inherited: impl Fn(&str) -> Option<OsString>,
) -> Variables {
    let own = vec![
        (ERROR_FILE, dir.join("error.json").into()),
        (env::PLANNED_WORLD_SIZE, plan.world_size().to_string().into()),
    ];
    [of_place(plan, local_rank), of_folder(dir, inherited), own].concat()
}

/// What torchrun's flags add to the variables of this rank, or change in them.
pub fn of_options(options: &Options, plan: &Plan, local_rank: u32) -> Variables {
    let own = options.rank_variables.get(local_rank as usize).into_iter().flatten();
    let mut variables: Variables = vec![("ROLE_NAME", options.role().into())];
    variables.extend(options.variables.iter().chain(own).map(|(name, it)| (*name, it.into())));
    let logs = options.logs.rank_folder(plan, local_rank);
    variables.extend(logs.map(|folder| (ERROR_FILE, folder.join("error.json").into())));
    variables
}

/// What a launcher in the command gets of those.
pub fn of_launcher(plan: &Plan) -> Variables {
    let mut variables = of_place(plan, 0);
    // Accelerate leaves the numbers of a node's only rank to the environment.
    if plan.local_world_size > 1 {
        let of_one = ["RANK", "WORLD_SIZE", "LOCAL_RANK", "ROLE_RANK", "ROLE_WORLD_SIZE"];
        variables.retain(|(name, _)| !of_one.contains(name));
    }
    variables
}

fn of_place(plan: &Plan, local_rank: u32) -> Variables {
    let (rank, world_size) = (plan.ranks().start + local_rank, plan.world_size());
    let numbers = [
        ("RANK", rank),
        ("WORLD_SIZE", world_size),
        ("LOCAL_RANK", local_rank),
        ("LOCAL_WORLD_SIZE", plan.local_world_size),
        ("GROUP_RANK", plan.slot),
        ("GROUP_WORLD_SIZE", plan.slots),
        ("ROLE_RANK", rank),
        ("ROLE_WORLD_SIZE", world_size),
        (env::RESTART_COUNT, plan.attempt.saturating_sub(1)),
    ];
    let mut variables: Variables = numbers.map(|(name, it)| (name, it.to_string().into())).into();
    variables.extend(of_release(plan).into_iter().map(|(name, value)| (name, value.into())));
    // Rank 0 starts the store, so each attempt has a new one, free of the last one's keys.
    variables.push(("TORCHELASTIC_USE_AGENT_STORE", "False".into()));
    variables
}

/// Those of a rank's place that cannot be foreseen, and which a standby gets at its release.
pub fn of_release(plan: &Plan) -> BTreeMap<&'static str, String> {
    BTreeMap::from([
        ("MASTER_ADDR", plan.master.ip().to_string()),
        ("MASTER_PORT", plan.master.port().to_string()),
        ("TORCHELASTIC_MAX_RESTARTS", plan.max_restarts.to_string()),
    ])
}

/// The rank's folder, and the files in it that others write.
pub fn of_folder(dir: &Path, inherited: impl Fn(&str) -> Option<OsString>) -> Variables {
    let is_unset = |names: &[&str]| names.iter().all(|name| inherited(name).is_none());
    let prefixes = ["TORCH_FR_DUMP_TEMP_FILE", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE"];
    let pipe = "TORCH_NCCL_DEBUG_INFO_PIPE_FILE";
    // Dumps go where they are saved with an incident, unless the user has a place for them.
    let dumps = [(prefixes[0], dir.join(DUMP_PREFIX).into()), (pipe, dir.join(DUMP_PIPE).into())];
    let dumps = dumps
        .into_iter()
        .filter(|_| is_unset(&prefixes) && is_unset(&[pipe, "RANKWARDEN_DUMP_PREFIX"]));
    [(env::RANK_DIR, dir.into())].into_iter().chain(dumps).collect()
}

/// The defaults of a job whose launcher we are. The user's own values, which `inherited` gives, are kept.
pub fn of_job(plan: &Plan, inherited: impl Fn(&str) -> Option<OsString>) -> Variables {
    let mut variables: Variables = vec![("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1".into())];
    if plan.local_world_size > 1 {
        variables.push(("OMP_NUM_THREADS", "1".into()));
    }
    variables.push((RUN_ID, "none".into()));
    // Ranks that differ in this run different schedules. So it does not depend on a machine's own
    // settings, and is not set where some ranks may be started without us.
    variables.push((env::FUSE_BROADCASTS, "0".into()));
    variables.retain(|(name, _)| inherited(name).is_none());
    variables
}

/// What every command gets, so that its ranks are watched.
pub fn of_command(assets: &Path, inherited: impl Fn(&str) -> Option<OsString>) -> Variables {
    let mut variables = of_watching(assets, &inherited);
    if inherited("PYTHONUNBUFFERED").is_none() {
        variables.push(("PYTHONUNBUFFERED", "1".into()));
    }
    let mut path = OsString::from(assets::shim(assets));
    // An empty entry would put the current folder on the path.
    if let Some(theirs) = inherited("PYTHONPATH").filter(|theirs| !theirs.is_empty()) {
        path.extend([":".into(), theirs]);
    }
    variables.push(("PYTHONPATH", path));
    variables
}

/// What switches the plugin and the flight recorder on.
pub fn of_watching(assets: &Path, inherited: impl Fn(&str) -> Option<OsString>) -> Variables {
    let (mut variables, theirs): (Variables, _) = (Vec::new(), inherited(PLUGIN));
    // NCCL reads `none` as an order to load no plugin at all.
    let watched = inherited(env::WATCH_LEVEL).is_none_or(|level| level != "off")
        && !theirs.as_ref().is_some_and(|name| name.eq_ignore_ascii_case("none"));
    if watched {
        // Tells NCCL's spinning threads from the rank's own work.
        variables.push(("NCCL_SET_THREAD_NAME", "1".into()));
    }
    if inherited("TORCH_NCCL_TRACE_BUFFER_SIZE").is_none() {
        variables.push(("TORCH_FR_BUFFER_SIZE", "2000".into()));
    }
    variables.retain(|(name, _)| inherited(name).is_none());
    if watched && plugin_to_keep(&inherited).is_none() {
        let is_nested = inherited(env::NEXT_PLUGIN).is_some();
        variables.extend(of_plugins(assets::plugin(assets).into(), theirs, is_nested));
    }
    variables
}

/// The user's plugin, if ours stays out so that it runs. Setting a level asks for ours all the same.
pub fn plugin_to_keep(inherited: impl Fn(&str) -> Option<OsString>) -> Option<PathBuf> {
    inherited(env::WATCH_LEVEL).is_none().then(|| their_plugin::with_old_interface(inherited))?
}

/// Adds our plugin to the user's. Under another launcher, that has been done once already.
fn of_plugins(ours: OsString, theirs: Option<OsString>, is_nested: bool) -> Variables {
    match theirs {
        // NCCL 2.32.6 and later take a list, but load only two plugins. So ours takes the second's
        // place, and runs it.
        Some(list) if list.as_bytes().contains(&b',') => {
            let mut names: Vec<_> = list.as_bytes().split(|byte| *byte == b',').collect();
            let second = std::mem::replace(&mut names[1], ours.as_bytes());
            let mut variables = vec![(PLUGIN, OsString::from_vec(names.join(&b',')))];
            if !is_nested {
                // NCCL would run a plugin that is listed twice only once.
                let next = if second.is_empty() || second == names[0] { b"none" } else { second };
                variables.push((env::NEXT_PLUGIN, OsString::from_vec(next.into())));
            }
            variables
        }
        Some(theirs) if !is_nested => vec![(PLUGIN, ours), (env::NEXT_PLUGIN, theirs)],
        _ => vec![(PLUGIN, ours)],
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn plan() -> Plan {
        Plan {
            attempt: 3,
            slot: 2,
            slots: 4,
            first_rank: 16,
            local_world_size: 8,
            world_size: 32,
            master: "10.0.0.1:20001".parse().unwrap(),
            max_restarts: 5,
        }
    }

    fn get(variables: &Variables, wanted: &str) -> Option<String> {
        variables
            .iter()
            .find(|(name, _)| *name == wanted)
            .map(|(_, value)| value.to_string_lossy().into())
    }

    #[test]
    fn a_rank_learns_its_place_as_from_torchrun() {
        let variables = of_rank(&plan(), 5, Path::new("/r"), |_| None);
        let names = [
            "RANK",
            "WORLD_SIZE",
            "LOCAL_RANK",
            "GROUP_RANK",
            "MASTER_ADDR",
            "TORCHELASTIC_RESTART_COUNT",
        ];
        assert_eq!(
            names.map(|name| get(&variables, name).unwrap()),
            ["21", "32", "5", "2", "10.0.0.1", "2"]
        );
    }

    #[test]
    fn the_users_values_are_kept() {
        let theirs = |name: &str| {
            [PLUGIN, "PYTHONPATH", "OMP_NUM_THREADS"].contains(&name).then(|| "theirs".into())
        };
        assert_eq!(get(&of_job(&plan(), theirs), "OMP_NUM_THREADS"), None);
        let variables = of_command(Path::new("/a"), theirs);
        assert_eq!(get(&variables, env::NEXT_PLUGIN).unwrap(), "theirs");
        let unwatched = of_command(Path::new("/a"), |name| (name == PLUGIN).then(|| "None".into()));
        assert_eq!(get(&unwatched, PLUGIN), None);
        assert_eq!(get(&variables, "PYTHONPATH").unwrap(), "/a/python:theirs");
    }

    #[test]
    fn our_plugin_is_second_in_a_list_and_runs_the_one_that_it_displaces() {
        for (theirs, is_nested, list, next) in [
            ("a,b", false, "a,/ours.so", Some("b")),
            ("a,b,c", false, "a,/ours.so,c", Some("b")),
            ("a,a", false, "a,/ours.so", Some("none")),
            ("a,", false, "a,/ours.so", Some("none")),
            ("a,/outer.so", true, "a,/ours.so", None),
        ] {
            let variables = of_plugins("/ours.so".into(), Some(theirs.into()), is_nested);
            assert_eq!(get(&variables, PLUGIN).unwrap(), list);
            assert_eq!(get(&variables, env::NEXT_PLUGIN).as_deref(), next, "{theirs}");
        }
    }

    #[test]
    fn broadcasts_are_fused_on_all_ranks_or_on_none() {
        let level_off = |name: &str| (name == env::WATCH_LEVEL).then(|| "off".into());
        let unwatched_machine = of_job(&plan(), level_off);
        let watched_machine = of_job(&plan(), |_| None);
        for variables in [unwatched_machine, watched_machine] {
            assert_eq!(get(&variables, env::FUSE_BROADCASTS).unwrap(), "0");
        }
        assert_eq!(get(&of_command(Path::new("/a"), |_| None), env::FUSE_BROADCASTS), None);
    }
}
