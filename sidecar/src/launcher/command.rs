//! Which commands are launchers, and how each is told its place in the job.

use std::ffi::{OsStr, OsString};
use std::path::Path;

use rankwarden_protocol::{Plan, env};

/// What stands between the reaper and the ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LauncherKind {
    Torchrun,
    /// Its own flags begin at this word of the command.
    Accelerate(usize),
    /// Likewise.
    DeepSpeed(usize),
    /// A shell command that starts a launcher, or what the user says does. It may do more before and after.
    Wrapper,
}

/// The launcher that `command` is, if any.
pub fn kind(command: &[OsString]) -> Option<LauncherKind> {
    recognise(command, users_choice())
}

/// Whether the command runs once and starts the ranks itself.
pub fn is_launcher(command: &[OsString]) -> bool {
    kind(command).is_some()
}

/// The variable by which the shim refuses to run a launcher that a rank's script turns out to start.
/// Each copy of it would train the whole job. The first rank may start one, as for an evaluation.
pub fn guard(local_rank: u32) -> Option<(&'static str, &'static str)> {
    (local_rank > 0 && users_choice().is_none()).then_some(("RANKWARDEN_REFUSE_LAUNCHER", "1"))
}

/// Whether the user says that the command is a launcher.
fn users_choice() -> Option<bool> {
    let word = std::env::var(env::COMMAND_IS_LAUNCHER).ok().filter(|word| !word.is_empty())?;
    let said = word.to_lowercase().parse().ok();
    if said.is_none() {
        tracing::warn!("{} must be true or false, and is ignored", env::COMMAND_IS_LAUNCHER);
    }
    said
}

fn recognise(command: &[OsString], said: Option<bool>) -> Option<LauncherKind> {
    match said {
        Some(false) => None,
        Some(true) => by_name(command).or(Some(LauncherKind::Wrapper)),
        None => by_name(command).or(in_shell(command).then_some(LauncherKind::Wrapper)),
    }
}

/// Whether the command is like `bash -c "cd x && torchrun ..."`.
fn in_shell(command: &[OsString]) -> bool {
    const SHELLS: [&str; 5] = ["sh", "bash", "dash", "zsh", "ash"];
    /// A command may follow these words.
    const LEADING: [&str; 9] = ["exec", "env", "time", "nohup", "uv", "poetry", "run", "do", "{"];
    let is_script_flag = |word: &OsString| {
        word.to_str()
            .is_some_and(|it| it.starts_with('-') && !it.starts_with("--") && it.contains('c'))
    };
    let script = command.iter().skip(1).skip_while(|word| !is_script_flag(word)).nth(1);
    let is_shell = program(command).is_some_and(|(name, _)| SHELLS.contains(&name));
    let Some(script) = script.filter(|_| is_shell) else { return false };
    let script = script.to_string_lossy().replace("\\\n", " ");
    // What runs only for some ranks is no launcher of the whole job.
    let is_per_rank =
        script.contains("LOCAL_RANK") || script.contains("if ") && script.contains("RANK");
    !is_per_rank
        && script.split([';', '&', '|', '(', ')', '\n']).any(|simple| {
            let is_leading = |word: &&str| word.contains('=') || LEADING.contains(word);
            let words = simple.split_whitespace().skip_while(is_leading);
            by_name(&words.map(OsString::from).collect::<Vec<_>>()).is_some()
        })
}

fn by_name(command: &[OsString]) -> Option<LauncherKind> {
    let (name, next) = program(command)?;
    let launches = command.get(next).is_some_and(|word| word == "launch");
    match name {
        "torchrun" | "torch.distributed.run" | "torch.distributed.launch" => {
            Some(LauncherKind::Torchrun)
        }
        "accelerate" | "accelerate.commands.accelerate_cli" if launches => {
            Some(LauncherKind::Accelerate(next + 1))
        }
        "accelerate-launch" | "accelerate.commands.launch" => Some(LauncherKind::Accelerate(next)),
        "deepspeed" | "deepspeed.launcher.runner" => Some(LauncherKind::DeepSpeed(next)),
        _ => None,
    }
}

/// Whether the program has the name of a Python interpreter.
pub fn is_python(program: &OsStr) -> bool {
    let version = Path::new(program).file_name().and_then(|it| it.to_str()?.strip_prefix("python"));
    version.is_some_and(|it| it.chars().all(|c| c.is_ascii_digit() || ".t".contains(c)))
}

/// The name of the program, or of the script or module that Python is to run, and where its
/// arguments begin.
fn program(command: &[OsString]) -> Option<(&str, usize)> {
    if is_python(command.first()?) { python_options(command).1 } else { name_at(command, 0) }
}

/// For a command that begins with Python: the letters of its switches, and its [`program`].
pub fn python_options(command: &[OsString]) -> (String, Option<(&str, usize)>) {
    let (mut switches, mut at) = (String::new(), 1);
    while let Some(letters) = command.get(at).and_then(|word| word.to_str()?.strip_prefix('-')) {
        at += 1;
        // Of Python's options these take a value, in the same word or in the next.
        let (plain, valued) =
            letters.split_at(letters.find(['c', 'm', 'W', 'X']).unwrap_or(letters.len()));
        switches += plain;
        match valued.split_at_checked(1) {
            Some(("c", _)) => return (switches, None),
            Some(("m", "")) => break,
            Some(("m", module)) => return (switches, Some((module, at))),
            Some((_, "")) => at += 1,
            _ => {}
        }
    }
    (switches, name_at(command, at))
}

fn name_at(command: &[OsString], at: usize) -> Option<(&str, usize)> {
    Some((Path::new(command.get(at)?).file_name()?.to_str()?, at + 1))
}

/// The defaults of torchrun's flags, which every kind of launcher may come to use.
pub fn variables(command: &[OsString], plan: &Plan) -> Vec<(&'static str, OsString)> {
    let mut variables = vec![
        ("PET_NPROC_PER_NODE", plan.local_world_size.to_string()),
        ("PET_MASTER_ADDR", plan.master.ip().to_string()),
        ("PET_MASTER_PORT", plan.master.port().to_string()),
    ];
    // It would wait for other nodes on a port that only it knows.
    if !has_flag(command, &["--standalone"]) {
        variables.push(("PET_NNODES", plan.slots.to_string()));
        variables.push(("PET_NODE_RANK", plan.slot.to_string()));
    }
    // c10d ignores the master's address. With the static rendezvous an endpoint would override
    // the user's `--master-addr`.
    if is_c10d(command) {
        variables.push(("PET_RDZV_ENDPOINT", plan.master.to_string()));
    }
    variables.into_iter().map(|(name, value)| (name, value.into())).collect()
}

/// The command with our flags. They come first, so that the user's override them.
///
/// A plan of one rank may only mean that the user gave no number, so the launcher then keeps its
/// own default. `picks_gpus` says that the environment does, which `--num_gpus` would undo.
pub fn with_flags(
    command: &[OsString],
    kind: LauncherKind,
    plan: &Plan,
    hostfile: &Path,
    picks_gpus: bool,
) -> Vec<OsString> {
    let Plan { slot, slots, local_world_size, master, .. } = *plan;
    let mut flags = Vec::new();
    let at = match kind {
        LauncherKind::Torchrun | LauncherKind::Wrapper => 0,
        LauncherKind::Accelerate(at) => {
            flags.push(format!("--main_process_port={}", master.port()));
            if plan.world_size() > 1 {
                flags.extend([
                    format!("--num_processes={}", plan.world_size()),
                    format!("--num_machines={slots}"),
                    format!("--machine_rank={slot}"),
                    format!("--main_process_ip={}", master.ip()),
                ]);
            }
            if slots > 1 {
                // The default reaches the other nodes by ssh.
                flags.push("--deepspeed_multinode_launcher=standard".into());
            }
            at
        }
        LauncherKind::DeepSpeed(at) => {
            flags.push(format!("--master_port={}", master.port()));
            let filters = ["-i", "--include", "-e", "--exclude"];
            // The script's flags may have the same names.
            let is_script = |word: &OsString| Path::new(word).extension() == Some("py".as_ref());
            let own = command[at..].split(is_script).next().unwrap_or_default();
            if slots > 1 {
                flags.extend([
                    "--no_ssh".into(),
                    format!("--hostfile={}", hostfile.display()),
                    format!("--node_rank={slot}"),
                    format!("--master_addr={}", master.ip()),
                ]);
            } else if local_world_size > 1 && !picks_gpus && !has_flag(own, &filters) {
                flags.push(format!("--num_gpus={local_world_size}"));
            }
            at
        }
    };
    let (before, after) = command.split_at(at);
    let flags = flags.into_iter().map(OsString::from);
    before.iter().cloned().chain(flags).chain(after.iter().cloned()).collect()
}

/// DeepSpeed learns the job's shape only from such a file. Without ssh the names are never used.
pub fn hostfile(plan: &Plan) -> String {
    (0..plan.slots).map(|slot| format!("slot-{slot} slots={}\n", plan.local_world_size)).collect()
}

/// A script may have a `c10d` of its own, as fairseq's `--ddp-backend` does.
fn is_c10d(command: &[OsString]) -> bool {
    let line = command.join(OsStr::new(" ")).to_string_lossy().replace(['-', '_', '='], " ");
    line.contains("rdzv backend c10d")
}

fn has_flag(command: &[OsString], flags: &[&str]) -> bool {
    let words = command.iter().map(OsString::as_os_str).filter_map(OsStr::to_str);
    words.filter_map(|word| word.split('=').next()).any(|flag| flags.contains(&flag))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words(command: &str) -> Vec<OsString> {
        command.split(' ').map(OsString::from).collect()
    }

    fn plan(slots: u32, local_world_size: u32) -> Plan {
        let master = "10.0.0.1:20001".parse().unwrap();
        let (slot, world_size) = (slots - 1, slots * local_world_size);
        let first_rank = slot * local_world_size;
        Plan {
            attempt: 1,
            slot,
            slots,
            first_rank,
            local_world_size,
            world_size,
            master,
            max_restarts: 0,
        }
    }

    #[test]
    fn a_launcher_is_known_by_its_name_unless_the_user_says_otherwise() {
        for (command, said, want) in [
            ("/opt/bin/torchrun t.py", None, Some(LauncherKind::Torchrun)),
            (
                "python3.12 -u -W ignore -m torch.distributed.run t.py",
                None,
                Some(LauncherKind::Torchrun),
            ),
            ("python -umtorch.distributed.launch t.py", None, Some(LauncherKind::Torchrun)),
            ("python -u /opt/bin/torchrun t.py", None, Some(LauncherKind::Torchrun)),
            ("accelerate launch t.py", None, Some(LauncherKind::Accelerate(2))),
            ("python -m accelerate.commands.launch t.py", None, Some(LauncherKind::Accelerate(3))),
            ("deepspeed t.py", None, Some(LauncherKind::DeepSpeed(1))),
            ("accelerate test", None, None),
            ("python t.py -m torch.distributed.run", None, None),
            ("python -c torchrun", None, None),
            ("python -m", None, None),
            ("bash train.sh", None, None),
            ("bash train.sh", Some(true), Some(LauncherKind::Wrapper)),
            ("torchrun t.py", Some(true), Some(LauncherKind::Torchrun)),
            ("torchrun t.py", Some(false), None),
        ] {
            assert_eq!(recognise(&words(command), said), want, "{command}");
        }
    }

    #[test]
    fn a_shell_command_that_starts_a_launcher_runs_once() {
        for (script, want) in [
            ("cd /tmp && torchrun --standalone --nproc-per-node=2 t.py", true),
            ("set -e\nA=1 exec python -m torch.distributed.run \\\n t.py | tee log", true),
            ("pip install -q x; uv run accelerate launch t.py", true),
            ("python t.py --note torchrun", false),
            ("pip install deepspeed && python t.py", false),
            ("python t.py; if [ $RANK = 0 ]; then\n torchrun eval.py\nfi", false),
        ] {
            let command = ["/bin/bash", "-euc", script].map(OsString::from);
            assert_eq!(
                recognise(&command, None),
                want.then_some(LauncherKind::Wrapper),
                "{script}"
            );
        }
    }

    #[test]
    fn our_flags_come_before_the_users() {
        for (command, plan, want) in [
            ("torchrun t.py", plan(2, 8), "torchrun t.py"),
            (
                "accelerate launch t.py",
                plan(1, 1),
                "accelerate launch --main_process_port=20001 t.py",
            ),
            (
                "accelerate launch --num_processes 4 t.py",
                plan(2, 8),
                "accelerate launch --main_process_port=20001 --num_processes=16 --num_machines=2 \
                 --machine_rank=1 --main_process_ip=10.0.0.1 \
                 --deepspeed_multinode_launcher=standard --num_processes 4 t.py",
            ),
            ("deepspeed t.py", plan(1, 4), "deepspeed --master_port=20001 --num_gpus=4 t.py"),
            ("deepspeed t.py -e", plan(1, 4), "deepspeed --master_port=20001 --num_gpus=4 t.py -e"),
            ("deepspeed -i a:0 t.py", plan(1, 4), "deepspeed --master_port=20001 -i a:0 t.py"),
            (
                "deepspeed t.py",
                plan(2, 4),
                "deepspeed --master_port=20001 --no_ssh --hostfile=/h --node_rank=1 \
                 --master_addr=10.0.0.1 t.py",
            ),
        ] {
            let command = words(command);
            let kind = recognise(&command, None).unwrap();
            assert_eq!(with_flags(&command, kind, &plan, Path::new("/h"), false), words(want));
        }
    }

    #[test]
    fn torchrun_is_told_only_what_its_rendezvous_can_use() {
        let get = |command: &str, wanted: &str| {
            let mut all = variables(&words(command), &plan(4, 8)).into_iter();
            all.find(|(name, _)| *name == wanted).map(|(_, value)| value)
        };
        assert_eq!(get("torchrun t.py", "PET_NODE_RANK").unwrap(), "3");
        assert_eq!(get("torchrun t.py", "PET_RDZV_ENDPOINT"), None);
        assert_eq!(get("torchrun --standalone t.py", "PET_NNODES"), None);
        assert_eq!(get("torchrun t.py --ddp-backend=c10d", "PET_RDZV_ENDPOINT"), None);
        for command in ["torchrun --rdzv-backend=c10d t.py", "torchrun --rdzv_backend c10d t.py"] {
            assert_eq!(get(command, "PET_RDZV_ENDPOINT").unwrap(), "10.0.0.1:20001");
        }
    }
}
