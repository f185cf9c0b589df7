"""Commands that are launchers themselves."""

import pytest

from support.paths import JOBS
from support.training import place_of

pytestmark = pytest.mark.xdist_group("heavy")

# Starts ranks as DeepSpeed does, and costs no import of PyTorch.
LAUNCHER = """
import os, subprocess, sys, time
size = os.environ["LOCAL_WORLD_SIZE"]
places = [{"RANK": str(rank), "WORLD_SIZE": size} for rank in range(int(size))]
ranks = [subprocess.Popen(["sh", "-c", sys.argv[1]], env=os.environ | it) for it in places]
while None in (codes := [rank.poll() for rank in ranks]) and not any(codes):
    time.sleep(0.05)
for rank in ranks:
    rank.terminate()
sys.exit(any([rank.wait() for rank in ranks]))
"""


def named(run):
    return [(i["cause"], i["culprit_ranks"], i["suspect_ranks"]) for i in run.report["incidents"]]


def test_the_ranks_of_a_bare_torchrun_are_told_apart(start):
    flags = ["--nproc-per-node", 3, "--max-restarts", 2, "--stall-timeout", "2s"]
    run = start("run", *flags, "--", "torchrun", JOBS / "nested.py", "killed:1", "sleeps:2")
    assert named(run.finish()) == [("crashed", [1], []), ("absent", [2], [])]
    assert place_of("sleeps", "nested.py") in run.report["incidents"][1]["summary"]
    assert sorted(run.out.splitlines()) == [f"rank {rank} of 3 finished" for rank in range(3)]


def test_another_number_of_ranks_than_planned_is_told_apart_too(start):
    script = "[ $RANK$TORCHELASTIC_RESTART_COUNT != 10 ] && echo $TORCHELASTIC_RESTART_COUNT"
    torchrun = ["torchrun", "--nproc-per-node", 2, "--no-python", "sh", "-c", script]
    run = start("run", "--max-restarts", 1, "--", *torchrun).finish()
    assert named(run) == [("crashed", [1], [])]
    assert run.out.count("1") == 2


@pytest.mark.parametrize(
    ("command", "code", "incidents"),
    [
        ("{0} --max-restarts 1 {1}", 0, []),
        ("{0} {1} || {0} {1}", 0, []),
        ("{0} {1}; echo cleaning up", 3, [("crashed", [1], [])]),
    ],
)
def test_with_no_restart_left_a_launcher_may_try_again_itself(start, command, code, incidents):
    fails_once = "--no-python sh -c '[ $RANK = 0 ] || ! mkdir failed 2>/dev/null || exit 3'"
    command = command.format("torchrun", fails_once)
    run = start("run", "--nproc-per-node", 2, "--", "bash", "-c", command).finish(code)
    assert named(run) == incidents


def test_a_wrapped_launcher_has_the_last_word_and_its_ranks_their_own_output(start):
    wrapper = """
        export ATTEMPT=$TORCHELASTIC_RESTART_COUNT
        [ $ATTEMPT != 0 ] || { echo 'launcher: error: no such flag' >&2; exit 2; }
        python -c "$0" "$1" && [ $ATTEMPT != 3 ] && echo uploaded"""
    rank = """
        echo "KeyError: $RANK" >&2
        case $ATTEMPT$RANK in
            10) trap 'exit 7' TERM; touch ready; sleep 999 & wait;;
            11) until [ -e ready ]; do sleep 0.05; done; exit 3;;
            20) sleep 999;;
            21) kill -STOP $$;;
        esac"""
    flags = ["--nproc-per-node", 2, "--max-restarts", 4, "--stall-timeout", "1s"]
    env = {"RANKWARDEN_COMMAND_IS_LAUNCHER": "true"}
    run = start("run", *flags, "--", "sh", "-c", wrapper, LAUNCHER, rank, env=env).finish()
    nobody = ("unknown", [], [])
    assert named(run) == [nobody, ("crashed", [1], []), ("frozen", [1], []), nobody]
    summaries = [incident["summary"] for incident in run.report["incidents"]]
    assert "code 2 after launcher: error: no such flag" in summaries[0]
    assert "code 3 after KeyError: 1" in summaries[1]
    assert run.out == "uploaded\n"


def test_a_launcher_in_a_shell_command_runs_once_and_one_in_a_script_is_refused(start, tmp_path):
    torchrun = "torchrun --standalone --nproc-per-node=2 --no-python printenv RANK"
    run = start("run", "--nproc-per-node", 2, "--", "bash", "-c", f"cd /tmp && {torchrun}")
    assert sorted(run.finish().out.split()) == ["0", "1"]
    (script := tmp_path / "train.sh").write_text(torchrun)
    run = start("run", "--nproc-per-node", 2, "--max-restarts", 3, "--", "bash", script).finish(1)
    assert run.incidents == [("config", [], "fail")] and "set commandIsLauncher: true" in run.err
