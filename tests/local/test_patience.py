"""What `run` waits for, and what it does not: pauses, debuggers, checkpoints and shutdowns."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.paths import JOBS, ROOT
from support.system import read
from support.waiting import wait_for

pytestmark = pytest.mark.xdist_group("heavy")


def pauses(start, habit, *flags, **options):
    flags = ["--nproc-per-node", 2, "--max-restarts", 1, *flags]
    return start("run", *flags, JOBS / "pauses.py", habit, **options)


def test_background_threads_do_not_hide_a_hang_and_a_hung_rank_gets_no_grace(start):
    flags = ["--stall-timeout", "4s", "--shutdown-timeout", "1h"]
    run = pauses(start, "hangs_beside_background_threads", *flags).finish()
    assert run.incidents == [("absent", [1], "restart")]


def test_a_pdb_prompt_is_left_alone(start):
    run = pauses(start, "debugs", "--stall-timeout", "1s", stdin=subprocess.PIPE)
    # A wait is named when it is due, so it would have been acted on by then.
    wait_for(lambda: "Rank 1 is in a debugger" in run.err, "the wait to be named")
    run.process.stdin.write(b"continue\n")
    run.process.stdin.close()
    assert run.finish().incidents == []


def test_a_traced_rank_is_left_alone(start):
    tracer = """
import ctypes, os, sys, time
while not os.path.exists("pid"): time.sleep(0.05)
libc, pid, SEIZE, INTERRUPT = ctypes.CDLL(None), int(open("pid").read()), 0x4206, 0x4207
assert libc.ptrace(SEIZE, pid, 0, 0) == libc.ptrace(INTERRUPT, pid, 0, 0) == 0
sys.stdin.read()"""
    script = """if [ $RANK = 1 ]; then echo $$ >new; mv new pid; fi
        until [ -e go ]; do sleep 0.05; done"""
    run = start("run", "--nproc-per-node", 2, "--stall-timeout", "1s", "--", "sh", "-c", script)
    with subprocess.Popen([sys.executable, "-c", tracer], cwd=run.folder, stdin=subprocess.PIPE):
        wait_for(lambda: "Rank 1 is in a debugger" in run.err, "the wait to be named")
        (run.folder / "go").touch()
    assert run.finish().incidents == []


def test_a_checkpoint_is_finished_before_sigterm(start):
    run = pauses(start, "dies_during_a_checkpoint").finish()
    assert run.incidents == [("crashed", [1], "restart")]
    assert (run.folder / "optimizer.pt").exists()


def test_a_hang_is_named_after_the_runs_folders_were_removed(start, tmp_path):
    env = {"TMPDIR": str(tmp_path)}
    run = pauses(start, "loses_its_folder", "--stall-timeout", "4s", env=env)
    named = run.folder / "folder"
    shared = Path(wait_for(lambda: named.exists() and named.read_text())).parent.parent
    for folder in [shared, *tmp_path.glob("rankwarden-*")]:
        # In one step, as the launcher makes it again.
        shutil.rmtree(folder.rename(f"{folder}-removed"))
    (run.folder / "removed").touch()
    assert run.finish().incidents == [("absent", [1], "restart")]
    assert not shared.exists()


def test_a_script_can_join_the_job_again_and_again(start):
    assert pauses(start, "joins_again").finish().incidents == []


def test_the_store_keeps_no_copy_of_a_large_rank(start):
    run = pauses(start, "is_large")
    wait_for((run.folder / "joined").exists)
    states = [read(pid, "status") for pid in run.processes()]
    (store,) = (it for it in states if it.startswith("Name:\trankwarden-stor"))
    assert int(store.split("RssAnon:")[1].split()[0]) < 500_000
    (run.folder / "go").touch()
    run.finish()


@pytest.mark.parametrize(("place", "code"), [("thread", 1), ("teardown", 0)])
def test_a_shutdown_that_hangs_succeeds_only_if_no_work_was_left(start, place, code):
    flags = ["--nproc-per-node", 2, "--busy-timeout", "8s"]
    run = start("run", *flags, JOBS / "lingers.py", place).finish(code)
    assert run.incidents == [("frozen", [0], "fail" if code else "none")]
    threads = run.err.split("threads of rank 0")[1]
    assert ("uploader:" in threads) == (place == "thread") and "in hang" in threads
    (saved, _) = json.loads((run.evidence(0).parent / "incident.json").read_text())["ranks"]
    assert len(saved["threads"]) == 1 + code


def shim(program):
    env = os.environ | {"PYTHONPATH": str(ROOT / "sidecar/shim")}
    return subprocess.check_output([sys.executable, "-B", "-c", program], env=env, text=True)


@pytest.mark.parametrize(
    ("program", "is_last"),
    [
        ("destroy()", True),
        ("def main():\n try: pass\n finally: destroy()\nif True: main()", True),
        ("if sys: destroy()\nelse: print()", True),
        ("destroy(); sys.stdout.flush()", False),
        ("def main(): destroy()\nmain(); sys.stdout.flush()", False),
        ("for _ in [1]: destroy()", False),
        ("threading.Thread(target=threading.main_thread().join).start(); destroy()", False),
    ],
)
def test_only_a_call_that_nothing_follows_is_the_last(program, is_last):
    start = "import sys, threading, _rankwarden.ending as ending\n"
    start += "def destroy(): print(ending.is_last_call(sys._getframe(1)))\n"
    assert shim(start + program) == f"{is_last}\n"


def test_the_probe_tells_one_long_call_from_a_loop_of_calls():
    program = """
import threading, time
from _rankwarden.main_thread import MainThreadProbe
probe, may_return, done = MainThreadProbe(), threading.Lock(), []
def watch():
    while probe.has_run(): time.sleep(0.01)
    print([time.sleep(0.05) or probe.has_run() for _ in range(3)])
    may_return.release()
    for _ in range(3):
        while not probe.has_run(): time.sleep(0.01)
    done.append(True)
may_return.acquire()
threading.Thread(target=watch).start()
may_return.acquire()
while not done: time.sleep(0.01)
"""
    assert shim(program) == "[False, False, False]\n"
