"""`rankwarden check` without a GPU, and with drivers that hang or crash as they are loaded."""

import ctypes.util
import json
import os
import subprocess

import pytest

from support.libraries import compile_library
from support.system import environments
from support.waiting import PATIENCE, wait_for


def command(*flags):
    return [os.environ["RANKWARDEN_BINARY"], "check", *flags]


def check(*flags, env=()):
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", **dict(env)}
    return subprocess.run(
        command(*flags), env=environment, capture_output=True, text=True, timeout=PATIENCE
    )


def driver(folder, deed):
    """The variables under which loading the driver runs the C statements `deed`."""
    source = "#include <signal.h>\n#include <unistd.h>\n"
    source += f"__attribute__((constructor)) static void load(void) {{ {deed} }}"
    compile_library(folder / "libcuda.so", source)
    return {"LD_LIBRARY_PATH": str(folder)}


def processes(env):
    return [pid for pid, theirs in environments().items() if env.items() <= theirs.items()]


def test_no_gpu_is_a_failure_whose_last_line_says_why():
    run = check()
    step, verdict = run.stdout.splitlines()
    assert (run.returncode, run.stderr, step.split()[:2]) == (1, "", ["FAILED", "gpus"])
    if ctypes.util.find_library("cuda"):
        assert verdict.startswith("The check failed: gpus (the NVIDIA driver ")
    else:
        cause = "there is no NVIDIA driver: libcuda.so.1 cannot be loaded"
        assert verdict == f"The check failed: gpus ({cause})."


def test_json_has_a_version_the_steps_and_the_verdict():
    run = check("--json")
    report = json.loads(run.stdout)
    cause = report["steps"][0]["detail"]
    assert run.returncode == 1 and "NVIDIA driver" in cause
    assert report == {
        "version": 1,
        "passed": False,
        "verdict": f"The check failed: gpus ({cause}).",
        "gpus": [],
        "steps": [{"name": "gpus", "gpu": None, "status": "failed", "detail": cause}],
    }


def test_a_driver_that_hangs_fails_its_step_at_the_timeout(tmp_path):
    env = driver(tmp_path, "for (;;) pause();")
    run = check("--timeout", "300ms", env=env)
    verdict = "The check failed: gpus (still running at the timeout of 300ms)."
    assert (run.returncode, run.stdout.splitlines()[-1], processes(env)) == (1, verdict, [])


def test_a_driver_that_prints_and_dies_spoils_no_report(tmp_path):
    run = check("--json", env=driver(tmp_path, 'write(1, "noise", 5); raise(SIGKILL);'))
    assert (run.returncode, run.stderr) == (1, "noise")
    assert "died (signal: 9" in json.loads(run.stdout)["verdict"]


def test_a_check_that_is_killed_leaves_no_worker(tmp_path):
    env = driver(tmp_path, 'write(1, "in\\n", 3); for (;;) pause();')
    with subprocess.Popen(command(), env=env, stderr=subprocess.PIPE) as run:
        run.stderr.readline()
        alive = processes(env)
        run.kill()
    assert len(alive) == 2
    wait_for(lambda: processes(env) == [], "the worker to end")


@pytest.mark.parametrize(
    "flag",
    [
        "--gpus=0",
        "--gpus=all",
        "--timeout=0s",
        "--timeout=10",
        "--min-memory-bandwidth=nan",
        "--min-host-bandwidth=-1",
    ],
)
def test_a_bad_flag_is_refused_by_name(flag):
    run = check(flag)
    assert (run.returncode, run.stdout) == (2, "") and flag.split("=")[0] in run.stderr
