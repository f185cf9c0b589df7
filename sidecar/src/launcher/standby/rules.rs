//! Which commands can stand by, and for which attempts.

use std::ffi::OsString;

use rankwarden_protocol::Plan;

use crate::launcher::command::{is_python, python_options};

/// Why `command` cannot be started ahead of time, if so.
pub fn refusal(command: &[OsString], is_launcher: bool) -> Option<&'static str> {
    if is_launcher {
        return Some("the command is a launcher, which starts the ranks itself");
    }
    if !command.first().is_some_and(|program| is_python(program)) {
        return Some("the command does not begin with python");
    }
    let (switches, _) = python_options(command);
    let skips_shim = switches.contains(['E', 'I', 'S']);
    skips_shim.then_some("with -E, -I or -S, Python does not run rankwarden's shim")
}

/// PyTorch and `modules`, as the shim takes them.
pub fn packages(modules: &[String]) -> String {
    let named = modules.iter().map(|it| it.trim()).filter(|it| !it.is_empty() && !it.contains(':'));
    ["torch"].into_iter().chain(named).collect::<Vec<_>>().join(",")
}

/// Whether the two differ only in what a standby is told at its release.
pub fn is_same_place(expected: &Plan, plan: &Plan) -> bool {
    Plan { master: plan.master, max_restarts: plan.max_restarts, ..*expected } == *plan
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_python_that_runs_the_shim_can_stand_by() {
        for (command, can) in [
            ("/venv/bin/python3.12 -u train.py -I", true),
            ("python -um train -S", true),
            ("python -mIPython", true),
            ("python -Wignore::ImportWarning -X dev train.py", true),
            ("python -uI train.py", false),
            ("python -W error -E train.py", false),
            ("bash train.sh", false),
            ("./train.py", false),
        ] {
            let words: Vec<_> = command.split(' ').map(OsString::from).collect();
            assert_eq!(refusal(&words, false).is_none(), can, "{command}");
        }
    }

    #[test]
    fn a_pool_serves_another_master_but_no_other_slot_or_attempt() {
        let master = "10.0.0.1:20001".parse().unwrap();
        let plan = Plan {
            attempt: 2,
            slot: 1,
            slots: 4,
            first_rank: 8,
            local_world_size: 8,
            world_size: 32,
            master,
            max_restarts: 5,
        };
        let master = "10.0.0.2:20002".parse().unwrap();
        assert!(is_same_place(&plan, &Plan { master, max_restarts: 9, ..plan }));
        assert!(!is_same_place(&plan, &Plan { slot: 2, ..plan }));
        assert!(!is_same_place(&plan, &Plan { attempt: 3, ..plan }));
    }
}
