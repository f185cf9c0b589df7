"""What an agent sees of ranks that no launcher of ours has started."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from support.attached_pod import SECRET, Pod, exit_of
from support.paths import JOBS
from support.training import place_of
from support.waiting import wait_for


@pytest.fixture
def pod(tmp_path):
    pod = Pod(tmp_path / "pod")
    yield pod
    pod.close()


def place(frames):
    return f"{Path(frames[0]['file']).name}:{frames[0]['line']} "


def test_ranks_of_torchrun_are_seen_through_a_script_that_sets_its_own_path(pod):
    script = 'umask 077; export PYTHONPATH=/it; torchrun --standalone --nproc-per-node=2 "$@"'
    job = pod.start("bash", "-c", script, "-", JOBS / "obeys.py", "gloo", pod.folder / "orders")
    pod.until_training(2)
    assert (pod.folder / "out").read_text().count("PYTHONPATH is /it\n") == 2

    # The agent may be another user.
    assert {it.stat().st_mode & 0o4 for it in pod.folder.glob("shared/ranks/*/*.python")} == {0o4}

    children = Path(f"/proc/{pod.attendant.pid}/task/{pod.attendant.pid}/children")
    os.kill(int(children.read_text()), signal.SIGKILL)
    pod.order(1, "sleep")
    pod.wanted = [1]
    asleep = pod.until(1, lambda it: it.get("stack") and it["idle"] > 1000, "a new agent's report")
    assert (pod.attendant.poll(), place(asleep["stack"])) == (None, place_of("sleep", "obeys.py"))

    records = pod.folder.glob("shared/ranks/*.jsonl")
    (record,) = (it for it in records if '"rank": 1' in it.read_text())
    os.kill(int(next(record.with_suffix("").glob("*.python")).stem), signal.SIGABRT)
    # It may have been a watchdog's victim, and nobody has heard its last words.
    aborted = pod.until(1, exit_of, "its exit")
    assert (exit_of(aborted), aborted["failure"]["origin"]) == ({"signal": 6}, "launcher")
    assert job.wait() == 1


@pytest.mark.parametrize("how", ["spawn", "fork"])
def test_ranks_that_a_program_starts_tell_their_own_errors(pod, how):
    job = pod.start(sys.executable, JOBS / "obeys.py", "gloo", pod.folder / "orders", 2, how)
    pod.until_training(2)
    pod.order(1, "raise")
    failed = pod.until(1, exit_of, "its exit")
    assert exit_of(failed) == {"code": 1} and SECRET not in str(pod.report)
    assert failed["failure"]["message"] == "ValueError: a bad batch, says [redacted]"
    assert place(failed["failure"]["frames"]) == place_of("raise", "obeys.py")
    assert job.wait() == 1
    wait_for(lambda: pod.report["launcher"]["empty"], "all ranks to be gone")
    vanished = pod.report["discovered"]["vanished"]
    assert "symptom" in pod.rank(0).get("failure", {}) or vanished == [0]


def test_ranks_are_found_where_sshd_has_cleared_the_environment(pod):
    # The library stands in for /etc/ld.so.preload, which sshd does not clear.
    kept = {it: pod.env[it] for it in pod.env if not it.startswith("RANKWARDEN_")}
    command = [sys.executable, JOBS / "obeys.py", "gloo", pod.folder / "orders", "2", "fork"]
    job = subprocess.Popen(command, env=kept, stdout=subprocess.DEVNULL)
    pod.until_training(2)
    pod.order(0, "finish")
    assert job.wait() == 0
    for rank in range(2):
        assert exit_of(pod.until(rank, exit_of, "its exit")) == {"code": 0}


def test_other_programs_do_not_notice_it(pod, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('theirs')")
    show = "import os, subprocess, sys; print(sys.path, os.environ.get('PYTHONPATH')); sys.exit(3)"
    for command in [[sys.executable, "-c", show], ["sh", "-c", "echo $PYTHONPATH"]]:
        for path in [{}, {"PYTHONPATH": str(tmp_path)}]:
            plain, watched = (
                subprocess.run(command, env=env | path, capture_output=True)
                for env in [{}, {k: v for k, v in pod.env.items() if k != "PYTHONPATH"}]
            )
            assert vars(plain) == vars(watched)
    assert not (pod.folder / "shared/ranks").exists()
    symbols = subprocess.check_output(["objdump", "-T", pod.env["LD_PRELOAD"]], text=True)
    versions = {word.strip("()") for word in symbols.split() if "GLIBC_" in word}
    assert versions in ({"GLIBC_2.2.5"}, {"GLIBC_2.17"})
