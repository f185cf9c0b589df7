"""Attempts that start from interpreters which have done their imports ahead of time."""

import json
import os
import signal
import sys

import pytest

from support.libraries import compile_library
from support.paths import JOBS
from support.training import place_of
from support.waiting import wait_for

HEAVY = """
import os
SEEN, WAS_AHEAD = os.environ.get("SET_BY_SCRIPT"), "MASTER_PORT" not in os.environ
os.environ["SET_BY_HEAVY"] = "yes"
os.write(1, b"heavy is imported\\n")
"""
DRIVER = """
int cuDeviceGetCount(int *count) { *count = 2; return 0; }
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) { *active = device; }
"""
# PyTorch's rendezvous without its retries, and with a rank 0 that is late.
# Rank 0 comes last. Rank 1 looks at the store's port at the moment when PyTorch would connect.
COMES_FIRST = """
import os, socket, sys, time
import torch.distributed as dist
module = sys.modules["torch.distributed.rendezvous"]
def connect(*args, **options):
    socket.create_connection((os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"])).close()
    return dist.TCPStore(*args, **options)
if os.environ["RANK"] == "1":
    module.TCPStore = connect
    while not os.path.exists("imported"):
        time.sleep(0.05)
    open("came", "w").close()
else:
    open("imported", "w").close()
    while not os.path.exists("came"):
        time.sleep(0.1)
    time.sleep(0.1)
dist.init_process_group("gloo")
dist.destroy_process_group()
"""
SCRIPT = [JOBS / "describes.py", "--an", "argument"]


@pytest.fixture
def library(tmp_path):
    (tmp_path / "heavy").mkdir()
    (tmp_path / "heavy/__init__.py").write_text(HEAVY)
    (tmp_path / "heavy/late.py").write_text("")
    return tmp_path


@pytest.fixture
def describe(start, library):
    def describe(*program, **env):
        flags = ["--nproc-per-node", 2, "--max-restarts", 2, "--standby-modules", "heavy"]
        return start("run", *flags, *program, env={"LIBRARY": str(library), **env})

    return describe


def hear(run, words):
    wait_for(lambda: words in run.err or run.process.poll() is not None, words)
    assert words in run.err


def told(run, restarts, rank=1):
    path = run.folder / f"told-{restarts}-{rank}"
    wait_for(lambda: path.exists() or run.process.poll() is not None, path.name)
    assert path.exists(), run.err
    return json.loads(path.read_text())


def end(run, restarts, how):
    told(run, restarts, 0), told(run, restarts, 1)
    (run.folder / "next").write_text(how)
    (run.folder / "next").rename(run.folder / f"end-{restarts}")


def standbys(run):
    """The interpreters that wait for attempt 2, without their reapers."""
    ours = run.processes().items()
    waiting = [pid for pid, env in ours if env.get("TORCHELASTIC_RESTART_COUNT") == "1"]
    return [pid for pid in waiting if "python" in os.readlink(f"/proc/{pid}/exe")]


@pytest.mark.parametrize(
    "program", [SCRIPT, ["--", sys.executable, "-OW", "error", "-m", "describes", "x"]]
)
def test_a_program_cannot_tell_that_it_starts_from_standby(describe, program):
    run = describe(*program, PYTHONPATH=str(JOBS))
    hear(run, "standby is ready for attempt 2")
    cold = told(run, 0)
    # Each rank and its worker. What the standbys have printed is held back.
    wait_for(lambda: run.out.count("heavy is imported") == 4)
    for pid in standbys(run):
        os.kill(pid, signal.SIGUSR1)
    end(run, 0, "raise")
    warm = told(run, 1)
    assert (cold["was ahead"], warm["was ahead"]) == (False, True)
    assert warm["same"] == cold["same"]
    assert warm["same"]["seen by heavy"] == "rank 1"
    assert warm["variables"].keys() - cold["variables"].keys() == {"SET_BY_HEAVY"}
    moved = {name for name, value in cold["variables"].items() if warm["variables"][name] != value}
    moved = {name for name in moved if "/attempt-2/" not in warm["variables"][name] + "/"}
    assert moved == {"MASTER_PORT", "RANKWARDEN_ATTEMPT", "TORCHELASTIC_RESTART_COUNT"}
    end(run, 1, "succeed")
    assert run.finish().out.count("heavy is imported") == 8


def test_a_rank_from_standby_is_named_and_has_a_standby_in_its_turn(describe):
    run = describe(*SCRIPT)
    for restarts, how in enumerate(["exit", "raise"]):
        hear(run, f"standby is ready for attempt {restarts + 2}")
        end(run, restarts, how)
    assert told(run, 2)["was ahead"]
    end(run, 2, "succeed")
    assert run.finish().incidents == [("crashed", [1], "restart")] * 2
    assert place_of("raises", "describes.py").strip() in json.dumps(run.report["incidents"][1])


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP])
def test_without_all_its_standbys_an_attempt_starts_afresh(describe, blow):
    run = describe(*SCRIPT)
    hear(run, "standby is ready")
    os.kill(standbys(run)[0], blow)
    end(run, 0, "raise")
    assert not told(run, 1)["was ahead"]
    end(run, 1, "succeed")
    assert run.finish().incidents == [("crashed", [1], "restart")]


def test_a_module_that_takes_a_gpu_ends_the_standbys(describe, library):
    driver = compile_library(library / "libcuda.so.1", DRIVER, "-Wl,-soname,libcuda.so.1")
    (library / "heavy/late.py").write_text(f"import ctypes; ctypes.CDLL('{driver}')")
    run = describe(*SCRIPT)
    hear(run, "without standby: importing heavy.late takes a GPU")
    wait_for(lambda: "1" not in restart_counts(run))
    end(run, 0, "succeed")
    assert run.finish().incidents == []


def restart_counts(run):
    return [env.get("TORCHELASTIC_RESTART_COUNT") for env in run.processes().values()]


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_standbys_end_with_the_launcher(describe, ending):
    run = describe(*SCRIPT)
    hear(run, "standby is ready")
    assert len(standbys(run)) == 2
    run.process.send_signal(ending)
    if ending == signal.SIGTERM:
        run.finish(128 + ending)
    wait_for(lambda: run.processes() == {})
    assert not list(run.folder.glob("told-1-*"))


@pytest.mark.parametrize(
    ("flags", "why"),
    [
        (["--max-restarts", 1, "--", "true"], "does not begin with python"),
        (["--max-restarts", 1, "--", sys.executable, "-Ic", ""], "with -E, -I or -S"),
        (["--", sys.executable, "-c", ""], "no restarts are allowed"),
    ],
)
def test_a_job_that_can_have_no_standby_is_told_once(start, flags, why):
    assert start("run", "--standby", *flags).finish().err.count(why) == 1


@pytest.mark.xdist_group("heavy")
def test_pytorch_from_standby_is_watched_and_has_its_hidden_imports_done(start):
    flags = ["--nproc-per-node", 2, "--max-restarts", 1, "--standby"]
    run = start("run", *flags, JOBS / "recovers.py", "gloo")
    hear(run, "standby is ready")
    wait_for((run.folder / "first-step-0-1").exists)
    pids = standbys(run)
    (run.folder / "end-1").write_text("")
    (run.folder / "end-0").write_text("killed")
    assert run.finish().incidents == [("crashed", [1], "restart")]
    cold, warm = (json.loads((run.folder / f"first-step-{n}-1").read_text()) for n in range(2))
    assert warm["pid"] in pids and warm["is watched"]
    assert (cold["ahead"], warm["ahead"][:1]) == ([], ["torch"])


def test_a_rank_that_comes_before_rank_0_connects_only_once_the_store_is_open(start):
    start("run", "--nproc-per-node", 2, "--", sys.executable, "-c", COMES_FIRST).finish()
