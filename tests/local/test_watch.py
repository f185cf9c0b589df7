"""`watch` over commands of our own. tests/launchers has it under other people's launchers."""

import fcntl
import os
import pty
import signal
import termios

import pytest

from support.paths import JOBS, RECORDINGS
from support.training import place_of
from support.waiting import wait_for

TRIALS = ["python", JOBS / "trials.py"]


def without_shim(recording, then="wait"):
    """A shell that starts four ranks in which only the NCCL plugin is ours."""
    rank = f"RANK=$rank python -S {JOBS}/replay.py {RECORDINGS}/{recording} 5"
    return ["--", "bash", "-c", f"for rank in 0 1 2 3; do {rank} & done; {then}"]


def test_the_plugin_registers_ranks_that_have_no_python(start):
    run = start("watch", "--stall-timeout", "2s", *without_shim("async-absent"))
    assert run.finish(1).incidents == [("absent", [3], "fail")]
    assert (run.analyze()["cause"], run.analyze()["culprit_ranks"]) == ("absent", [3])


def test_such_ranks_finish_without_an_incident(start):
    run = start("watch", *without_shim("healthy-quick")).finish()
    assert run.incidents == [] and "has not been seen" not in run.err


@pytest.mark.parametrize(("then", "code"), [("wait -n; exit 7", 7), ("wait", 1)])
def test_a_killed_rank_is_named_whether_or_not_the_command_notices(start, then, code):
    run = start("watch", *without_shim("async-absent", then))
    wait_for(lambda: "waiting, absent" in run.err, "the wait to be named")
    (pid,) = (pid for pid, env in run.processes().items() if env.get("RANK") == "3")
    os.kill(pid, signal.SIGKILL)
    assert run.finish(code).incidents == [("crashed", [3], "fail")]


@pytest.mark.xdist_group("heavy")
def test_a_sweep_goes_on_after_failed_trials_and_its_parallel_trials_are_not_mixed(start):
    run = start("watch", "--stall-timeout", "2s", "--", *TRIALS, "raises", "killed", "pauses+ok")
    assert run.finish().incidents == []
    assert run.out == "raises failed\nkilled failed\npauses finished\nok finished\n"


@pytest.mark.xdist_group("heavy")
@pytest.mark.parametrize(("trial", "cause"), [("raises", "crashed"), ("sleeps", "absent")])
def test_a_driver_that_fails_of_its_ranks_gets_the_verdict_on_them(start, trial, cause):
    """The sleeping rank's peer fails first, of its own timeout."""
    run = start("watch", "--", *TRIALS, "--strict", "ok", trial).finish(1)
    assert run.incidents == [(cause, [1], "fail")]
    assert place_of(trial, "trials.py").strip() in run.report["incidents"][0]["summary"]


@pytest.mark.xdist_group("heavy")
def test_a_torchrun_keeps_its_own_restarts(start):
    script = "[ $RANK$TORCHELASTIC_RESTART_COUNT != 10 ] || exit 3; sleep 2; echo $RANK"
    torchrun = "torchrun --standalone --nproc-per-node 2 --max-restarts 1 --no-python".split()
    run = start("watch", "--", *torchrun, "sh", "-c", script).finish()
    assert (run.incidents, sorted(run.out.split())) == ([], ["0", "1"])


def test_a_sites_rules_apply_to_a_running_job(start, tmp_path):
    (rules := tmp_path / "rules.yaml").write_text(
        "rules: [{name: licence, any: [licence has expired], means: config}]"
    )
    command = ["--", "sh", "-c", "echo 'RuntimeError: the licence has expired' >&2; exit 1"]
    assert start("run", *command).finish(1).incidents == [("crashed", [0], "fail")]
    assert start("run", "--rules", rules, *command).finish(1).incidents == [("config", [], "fail")]
    rules.write_text("rule: []")
    refused = start("watch", "--rules", rules, "--", "echo", "started").finish(1)
    assert "unknown field `rule`" in refused.err and refused.out == ""


@pytest.mark.parametrize("subcommand", [["watch"], ["run", "--nproc-per-node=1"]])
def test_a_launchers_rank_begins_without_pytorch(start, subcommand):
    """A script may set variables and its path before it imports PyTorch."""
    rank = "import os, sys; print('RANKWARDEN_REGISTERED_BY' in os.environ, 'torch' in sys.modules)"
    launcher = f"""if True:
        import os, subprocess, sys
        env = dict(os.environ, RANK="1", WORLD_SIZE="2")
        subprocess.run([sys.executable, "-c", {rank!r}], env=env)
    """
    assert start(*subcommand, "--", "python", "-c", launcher).finish().out == "True False\n"


def in_terminal(start, script):
    """`watch` in the foreground of a terminal, and the end at which the user types."""
    keyboard, terminal = pty.openpty()
    foreground = {
        "start_new_session": True,
        "stdin": terminal,
        "preexec_fn": lambda: (
            signal.signal(signal.SIGINT, signal.SIG_DFL),
            fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        ),
    }
    run = start("watch", "--", "python", "-c", script, **foreground)
    wait_for(lambda: "ready" in run.out, "the command to start")
    return run, keyboard


def test_a_command_can_ask_for_a_password_on_the_terminal(start):
    run, keyboard = in_terminal(start, "print('ready'); print(open('/dev/tty').readline())")
    os.write(keyboard, b"sesame\n")
    assert "sesame" in run.finish().out


@pytest.mark.parametrize("sender", ["terminal", "kill"])
def test_in_a_terminal_an_interrupt_arrives_once(start, sender):
    script = """
import os, signal, time
signal.signal(signal.SIGINT, lambda *_: print("interrupted"))
print("ready")
while not os.path.exists("go"): time.sleep(0.01)
time.sleep(0.5)"""
    run, keyboard = in_terminal(start, script)
    os.write(keyboard, b"\x03") if sender == "terminal" else run.process.send_signal(signal.SIGINT)
    wait_for(lambda: "interrupted" in run.out, "the signal")
    (run.folder / "go").touch()
    assert run.finish(130).out.count("interrupted") == 1
