#!/usr/bin/env python3
"""Stock PyTorch and JAX on real NCCL, four ranks on one GPU, watched through the plugin.

    tests/gpu/run.py BINARY [CASE...]

Needs a rankwarden binary, a C compiler, and Python with CUDA builds of PyTorch and JAX (NCCL 2.28
or later). Prints how long each fault took to be named, and fails if that is later than promised.
"""

import os
import re
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from runner import run_cases

from harness import JOBS, compile_library, counting_plugin, ddp, place_of

STALL = 8
FLAGS = ["--stall-timeout", f"{STALL}s"]
SECONDS_TO_NAME = {"crashed": 2, "mismatch": 2, "absent": 7, "frozen": 7}
SECONDS_TO_NAME |= {"gpu-stuck": 7, "link": 7, "deadlock": 7, "cuda-error": 9, "out-of-memory": 9}
FAILS = {"mismatch", "deadlock"}
weights = set()


def named(run, cause, rank, *words):
    ranks = rank if isinstance(rank, list) else [rank]
    assert run.incidents == [(cause, ranks, "fail" if cause in FAILS else "restart")], run.report
    (incident,) = run.report["incidents"]
    assert all(word in incident["summary"] for word in words), (words, incident["summary"])
    seconds = incident["detected_at"] - float((run.folder / "fault").read_text())
    assert 0 < seconds <= SECONDS_TO_NAME[cause], f"named after {seconds:.3f} s"
    # The saved evidence must give the same answer.
    again = run.analyze()
    assert (again["cause"], again["culprit_ranks"]) == (cause, ranks), again
    kept = sorted({path.name.rstrip("0123456789") for path in run.evidence(0).parent.rglob("*")})
    print("   kept:", *(name for name in kept if not name[0].isdigit()))
    return f"named after {seconds:.3f} s: {incident['summary']}"


def train(start, fault, rank, **env):
    """Runs DDP to its end, which must have the weights of every other such run."""
    run = start(*ddp("nccl", fault, rank, *FLAGS), **env).finish()
    weights.update(re.findall(r"weights (\w+)", run.out))
    assert len(weights) == 1 and "weights" in run.out, weights
    return run


def healthy(fault, start):
    assert train(start, fault, 0, CHECKPOINT_SECONDS=str(3 * STALL)).incidents == []
    return "no incident"


def recovers(fault, rank, cause, start, **env):
    words = (
        [] if fault in ("killed", "stopped", "sticks", "asserts", "exhausts") else [place_of(fault)]
    )
    return named(train(start, fault, rank, **env), cause, rank, *words)


def mismatch(start):
    run = start(*ddp("nccl", "mismatch", 0, *FLAGS)).finish(1)
    return named(run, "mismatch", 0, "of 1048576 f32", "of 4194304 f32")


def fails(fault, rank, cause, culprits, start):
    return named(start(*ddp("nccl", fault, rank, *FLAGS)).finish(1), cause, culprits)


def stalled_link(start):
    with tempfile.TemporaryDirectory() as folder:
        preload = compile_library(f"{folder}/stall.so", "stall_link.c")
        run = train(start, "cannot-send", 1, LD_PRELOAD=preload)
    return named(run, "link", [0, 1], "Rank 1 cannot get its data to rank 0")


def straggler(start):
    run = start(*ddp("nccl", "straggles", 2, *FLAGS), STEPS="30").finish()
    assert run.incidents == [] and [v["culprit_ranks"] for v in run.report["stragglers"]] == [
        [2]
    ], run.report
    return run.report["stragglers"][0]["summary"]


def framework(name, operation, start):
    flags = ["--nproc-per-node", 4, "--max-restarts", 1, *FLAGS]
    run = start("run", *flags, JOBS / "frameworks.py", name).finish()
    return named(run, "absent", 2, operation, place_of("sleeps", "frameworks.py"))


def chained(version, start):
    with tempfile.TemporaryDirectory() as folder:
        theirs = counting_plugin(folder, version)
        run = train(start, "sleeps", 2, NCCL_PROFILER_PLUGIN=theirs, COUNTING_MASK="66")
    # Each of the 10 steps of the second attempt has 7 all-reduces.
    assert max(map(int, re.findall(r"counted (\d+) collectives", run.out))) > 70
    return named(run, "absent", 2)


def pauses(habit, causes, start, *, flags=(), timeout=3 * 3600, says="", has_result=False):
    """The job must finish, after a restart of rank 1 for each of `causes`."""
    job = ["--nproc-per-node", 2, "--max-restarts", 1, *flags, JOBS / "pauses_nccl.py", habit]
    run = start("run", *job, COLLECTIVE_TIMEOUT=str(timeout)).finish()
    assert run.incidents == [(cause, [1], "restart") for cause in causes], run.report
    assert says in run.err and (run.folder / "result").exists() == has_result, run.err
    return " ".join(line for line in run.err.splitlines() if "waiting" in line)[:400]


def numa_binding(start):
    show = ["--numa-binding", "node", "--no-python", "grep", "allowed_list", "/proc/self/status"]
    theirs = subprocess.check_output([sys.executable, "-m", "torch.distributed.run", *show])
    ours = start("run", *show).finish().out
    assert ours == theirs.decode(), (ours, theirs)
    return ours


CASES = {
    "none": partial(healthy, "none"),
    "checkpoints": partial(healthy, "checkpoints"),
    "killed": partial(recovers, "killed", 1, "crashed"),
    "raises": partial(recovers, "raises", 3, "crashed"),
    "sleeps": partial(recovers, "sleeps", 2, "absent"),
    "holds-gil": partial(recovers, "holds-gil", 1, "absent", BACKENDS="cpu:gloo,cuda:nccl"),
    "cascade": partial(recovers, "cascade", 3, "absent"),
    "stopped": partial(recovers, "stopped", 0, "frozen"),
    "mismatch": mismatch,
    "other-root": partial(fails, "other-root", 3, "mismatch", 3),
    "sticks": partial(recovers, "sticks", 1, "gpu-stuck"),
    "cannot-send": stalled_link,
    "swaps": partial(fails, "swaps", 1, "deadlock", [0, 1, 2, 3]),
    "straggles": straggler,
    "exhausts": partial(recovers, "exhausts", 3, "out-of-memory"),
    "asserts": partial(recovers, "asserts", 2, "cuda-error"),
    # Six steps have 6 all-gathers each: one for each layer, forward and backward.
    "fsdp": partial(framework, "fsdp", "all-gather #37"),
    "graph": partial(framework, "graph", "all-reduce #8"),
    "ring": partial(framework, "ring", "a receive"),
    "jax": partial(framework, "jax", "all-reduce #7"),
    "chained-v4": partial(chained, 4),
    "chained-v5": partial(chained, 5),
    "patient": partial(pauses, "sleeps", [], says="3h"),
    "own-timeout": partial(pauses, "hangs", ["absent"], timeout=25, says="25s"),
    "evaluates": partial(pauses, "evaluates", [], flags=FLAGS),
    "spins-in-item": partial(pauses, "waits_for_a_stuck_gpu", ["absent"], flags=FLAGS),
    "blocked": partial(
        pauses, "dies_beside_a_handler", ["crashed"], flags=["--shutdown-timeout", "1h"]
    ),
    "saves": partial(pauses, "dies_during_a_checkpoint", ["crashed"], has_result=True),
    "uploads": partial(pauses, "uploads_after_the_end", [], flags=FLAGS, has_result=True),
    "outlives-rank-0": partial(pauses, "outlives_rank_0", [], has_result=True),
    "numa": numa_binding,
}


def with_this_python(case, start):
    return case(lambda *args, **env: start(*args, env={"PYTHON_EXEC": sys.executable, **env}))


if __name__ == "__main__":
    if len(sys.argv) < 2 or not set(sys.argv[2:]) <= CASES.keys():
        sys.exit(f"{__doc__}\nThe cases are {', '.join(CASES)}.")
    os.environ["RANKWARDEN_BINARY"] = str(Path(sys.argv[1]).resolve())
    chosen = [(name, partial(with_this_python, CASES[name])) for name in sys.argv[2:] or CASES]
    sys.exit(not run_cases(chosen))
