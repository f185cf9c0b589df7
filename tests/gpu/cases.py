"""The cases of run.py. Each takes a function that starts `rankwarden` with further variables."""

import importlib.util
import os
import re
import subprocess
import sys
import tempfile
from functools import partial

from runner import Skipped, preloading, versions
from verdicts import finish, left_alone, named, waits

from support.libraries import compile_library, counting_plugin
from support.paths import JOBS
from support.training import ddp, place_of

STALL = 8
FLAGS = ["--stall-timeout", f"{STALL}s"]
# For the cases in which PyTorch's timeout expires.
SHORT_TIMEOUT = 16
PYTORCH_TIMED_OUT = "Watchdog caught collective operation timeout|Operation timed out after"
first_weights = {}


def launch(start, ranks, job, *args, flags=FLAGS, **env):
    flags = ["--nproc-per-node", ranks, "--max-restarts", 1, *flags]
    return start("run", *flags, JOBS / job, *args, **env)


def need(module):
    if not importlib.util.find_spec(module):
        raise Skipped(f"{module} is not installed")


def start_ddp(start, fault, rank, **env):
    return start(*ddp("nccl", fault, rank, *FLAGS), SHORT="1", **env)


def train(start, fault, rank, acts_within=35, **env):
    run = finish(start_ddp(start, fault, rank, **env), acts_within=acts_within)
    return with_the_usual_weights(run)


def with_the_usual_weights(run):
    """DDP must end with the weights of every other such run."""
    (weights,) = re.findall(r"weights (\w+)", run.out)
    assert weights == first_weights.setdefault("ddp", weights), (weights, first_weights)
    return run


def healthy(fault, start):
    seconds = 3 * STALL
    return left_alone(train(start, fault, 0, seconds + 35, CHECKPOINT_SECONDS=str(seconds)))


def recovers(fault, rank, cause, start, **env):
    has_place = fault in ("raises", "sleeps", "holds-gil", "cascade")
    words = [place_of(fault)] if has_place else []
    return named(train(start, fault, rank, **env), cause, rank, *words)


def fails(fault, rank, cause, culprits, start, *, words=(), within=None):
    run = finish(start_ddp(start, fault, rank), 1)
    return named(run, cause, culprits, *words, within=within)


def stalled_link(start):
    with tempfile.TemporaryDirectory() as folder:
        preload = preloading(compile_library(f"{folder}/stall.so", "stall_link.c"))
        run = train(start, "cannot-send", 1, LD_PRELOAD=preload)
    return named(run, "link", [0, 1], "Rank 1")


def watched(fault, rank, cause, start, *, has_shim=True):
    """A shell starts the ranks. Without the shim, the plugin has to register them."""
    shell = """
        export WORLD_SIZE=4 MASTER_ADDR=127.0.0.1 MASTER_PORT=$((RAS_PORT + 4 + RANKWARDEN_ATTEMPT))
        export TORCHELASTIC_RESTART_COUNT=$((RANKWARDEN_ATTEMPT - 1))
        for rank in 0 1 2 3; do RANK=$rank "$@" & done
        for rank in 0 1 2 3; do wait -n || exit; done
    """
    path = [] if has_shim else ["env", f"PYTHONPATH={os.environ.get('PYTHONPATH', '')}"]
    job = ["bash", "-c", shell, "-", *path, sys.executable, JOBS / "ddp.py", "nccl", fault, rank]
    run = finish(start("watch", "--max-restarts", 1, *FLAGS, "--", *job, SHORT="1"))
    return named(with_the_usual_weights(run), cause, rank)


def straggler(start):
    run = start_ddp(start, "straggles", 2, STEPS="30").finish()
    stragglers = run.report["stragglers"]
    assert run.incidents == [] and [it["culprit_ranks"] for it in stragglers] == [[2]], run.report
    return stragglers[0]["summary"]


def chained(version, start):
    with tempfile.TemporaryDirectory() as folder:
        theirs = counting_plugin(folder, version)
        run = train(start, "sleeps", 2, NCCL_PROFILER_PLUGIN=theirs, COUNTING_MASK="66")
    # Each of the 3 steps of the second attempt has 7 all-reduces.
    assert max(map(int, re.findall(r"counted (\d+) collectives", run.out))) > 21
    return named(run, "absent", 2)


def listed(start):
    if tuple(map(int, versions()[1].split("."))) < (2, 32, 6):
        raise Skipped("this NCCL takes no list of plugins")
    with tempfile.TemporaryDirectory() as one, tempfile.TemporaryDirectory() as other:
        theirs = f"{counting_plugin(one, 5)},{counting_plugin(other, 5)}"
        run = train(start, "sleeps", 2, NCCL_PROFILER_PLUGIN=theirs, COUNTING_MASK="2")
    counts = [int(count) for count in re.findall(r"counted (\d+) collectives", run.out)]
    # Both plugins print on each of four ranks, for each of three communicators.
    assert len(counts) >= 24 and max(counts) > 21 and "profiler plugin at level" in run.err, counts
    return named(run, "absent", 2)


def other_use(name, operation, start):
    run = finish(launch(start, 4, "frameworks.py", name))
    summary = run.report["incidents"][0]["summary"]
    assert re.search(rf"(?:{operation})(?!\d)", summary), summary
    return named(run, "absent", 2, place_of("sleeps", "frameworks.py"))


def jax(start):
    need("jax")
    probe = "import jax; jax.config.update('jax_platforms', 'cuda'); jax.devices()"
    command = ["env", "XLA_PYTHON_CLIENT_PREALLOCATE=false", sys.executable, "-c", probe]
    if subprocess.run(command, capture_output=True).returncode:
        raise Skipped("JAX finds no GPU")
    return other_use("jax", "#7", start)


def legal(start):
    run = finish(launch(start, 3, "legal.py"))
    assert run.out.count("trained") == 3, run.out
    return left_alone(run)


def framework(module, ranks, job, fault, culprit, start):
    need(module)
    # A slow first step makes the stall timeout grow.
    run = finish(launch(start, ranks, *job, fault, culprit), acts_within=60)
    assert run.out.count("trained") == ranks, run.out[-500:]
    if fault == "none":
        return left_alone(run)
    if fault == "sleeps":
        return named(run, "absent", culprit, place_of(fault, "planted.py"))
    return named(run, "gpu-stuck", culprit)


def pause(start, habit, flags=(), timeout=600, **env):
    env["COLLECTIVE_TIMEOUT"] = str(timeout)
    return finish(launch(start, 2, "pauses_nccl.py", habit, flags=flags, **env), acts_within=45)


def harmless(habit, start, *, seems=(), says="", has_result=False, **options):
    """The job is left alone. If rank 1 `seems` anything, its pause must be named as one of them."""
    run = pause(start, habit, **options)
    result = left_alone(run, may_seem=seems)
    is_named = any(cause in seems and "rank 1" in words.lower() for cause, words in waits(run))
    assert is_named or not seems, waits(run)
    assert says in run.err and (run.folder / "result").exists() == has_result
    return result


def dies(habit, start, *, has_result=False, **options):
    run = pause(start, habit, **options)
    assert run.incidents == [("crashed", [1], "restart")], run.report
    assert (run.folder / "result").exists() == has_result


def spins_in_item(start):
    return named(pause(start, "waits_for_a_stuck_gpu", FLAGS), "gpu-stuck", 1)


def own_timeout(start):
    run = pause(start, "hangs", timeout=SHORT_TIMEOUT)
    assert f"{SHORT_TIMEOUT}s" in run.err
    return named(run, "absent", 1)


def pytorch_is_first(habit, cause, start):
    """With a short wait for its dumps, PyTorch aborts the rank that waits before we would act."""
    run = pause(start, habit, timeout=SHORT_TIMEOUT, TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC="250")
    assert re.search(PYTORCH_TIMED_OUT, run.err), "PyTorch's timeout has not expired"
    return named(run, cause, 1)


def numa_binding(start):
    show = ["--numa-binding", "node", "--no-python", "grep", "allowed_list", "/proc/self/status"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    theirs = subprocess.check_output([*torchrun, "--local-addr=127.0.0.1", *show])
    ours = start("run", *show).finish().out
    assert ours == theirs.decode(), (ours, theirs)
    return " ".join(ours.split())


def at_level(level, cases):
    def at_that_level(case, start):
        return case(partial(start, RANKWARDEN_WATCH_LEVEL=level))

    return {f"{name}-{level}": partial(at_that_level, case) for name, case in cases.items()}


# Each has its package, its ranks, its job, and the ranks that sleep and whose GPU sticks.
TRAINERS = {
    "titan-tp": ("torchtitan", 4, ["titan.py", "tp"], 3, 1),
    "titan-pp": ("torchtitan", 4, ["titan.py", "pp"], 2, 1),
    "titan-fsdp": ("torchtitan", 2, ["titan.py", "fsdp"], 1, 1),
    "megatron": ("megatron", 4, ["megatron_gpt.py"], 1, 2),
    "trainer": ("transformers", 2, ["hf_trainer.py", "nccl"], 1, 1),
}
FRAMEWORKS = {
    f"{name}-{fault}": partial(framework, module, ranks, job, fault, culprit)
    for name, (module, ranks, job, sleeper, stuck) in TRAINERS.items()
    for fault, culprit in [("sleeps", sleeper), ("sticks", stuck), ("none", 0)]
}
mismatch = partial(fails, "mismatch", 0, "mismatch", 0, words=["1048576", "4194304"])
swaps = partial(fails, "swaps", 1, "deadlock", [0, 1, 2, 3])
CORE = {
    "sleeps": partial(recovers, "sleeps", 2, "absent"),
    "sticks-in-item": partial(recovers, "sticks-in-item", 1, "gpu-stuck"),
    "cannot-send": stalled_link,
    "killed": partial(recovers, "killed", 1, "crashed"),
    "none": partial(healthy, "none"),
    "mismatch": mismatch,
}
LIGHT = at_level("light", CORE)
# The flight recorder shows no transfers, and is read only once the job pauses.
RECORDER_SHOWS = {name: case for name, case in CORE.items() if name != "cannot-send"}
OFF = at_level("off", RECORDER_SHOWS | {"mismatch": partial(mismatch, within=7)})
TIMEOUTS = {
    "own-timeout": own_timeout,
    "timeout-spins": partial(pytorch_is_first, "spins", "absent"),
    "timeout-sticks": partial(pytorch_is_first, "waits_for_a_stuck_gpu", "gpu-stuck"),
}
# Stuck GPUs outside DDP's `item`, and what must not be taken for one.
STUCK = {
    "sticks": partial(recovers, "sticks", 1, "gpu-stuck"),
    "spins-in-item": spins_in_item,
    "long-kernel": partial(harmless, "runs_a_long_kernel", seems=["gpu-stuck", "absent"]),
    "evaluates": partial(harmless, "evaluates", seems=["absent"], flags=FLAGS),
    "evaluates-by-default": partial(harmless, "evaluates", seems=["absent"]),
    "captures": partial(harmless, "captures_graphs", seems=["absent"], has_result=True),
}
# They start in this order, so the long ones come first.
CASES = {
    **FRAMEWORKS,
    **TIMEOUTS,
    "straggles": straggler,
    "checkpoints": partial(healthy, "checkpoints"),
    "holds-gil": partial(recovers, "holds-gil", 1, "absent", BACKENDS="cpu:gloo,cuda:nccl"),
    "cascade": partial(recovers, "cascade", 3, "absent"),
    "stopped": partial(recovers, "stopped", 0, "frozen"),
    "chained-v4": partial(chained, 4),
    "chained-v5": partial(chained, 5),
    "listed": listed,
    "watch-sleeps": partial(watched, "sleeps", 2, "absent"),
    "watch-killed": partial(watched, "killed", 1, "crashed"),
    "watch-without-shim": partial(watched, "sleeps", 2, "absent", has_shim=False),
    "jax": jax,
    # Six steps have 6 all-gathers each: one for each layer, forward and backward.
    "fsdp": partial(other_use, "fsdp", "all-gather #37"),
    "graph": partial(other_use, "graph", "all-reduce #8"),
    "ring": partial(other_use, "ring", "receive"),
    "raises": partial(recovers, "raises", 3, "crashed"),
    "exhausts": partial(recovers, "exhausts", 3, "out-of-memory"),
    "asserts": partial(recovers, "asserts", 2, "cuda-error"),
    **CORE,
    **LIGHT,
    **OFF,
    **STUCK,
    "legal": legal,
    # Rank 1 runs ahead to the last barrier, so either that or the receive is named.
    **at_level("off", {"ring": partial(other_use, "ring", "receive|barrier")}),
    **at_level("off", {"legal": legal, "swaps": swaps}),
    "swaps": swaps,
    "other-root": partial(fails, "other-root", 3, "mismatch", 3),
    "saves": partial(dies, "dies_during_a_checkpoint", has_result=True),
    "blocked": partial(dies, "dies_beside_a_handler", flags=["--shutdown-timeout", "1h"]),
    "patient": partial(harmless, "sleeps", seems=["absent"], says="3h", timeout=3 * 3600),
    "uploads": partial(harmless, "uploads_after_the_end", flags=FLAGS, has_result=True),
    "outlives-rank-0": partial(harmless, "outlives_rank_0", has_result=True),
    "numa": numa_binding,
}
# Other jobs on the GPU delay all of its ranks, and then none stands out.
ALONE = {"straggles"}
GROUPS = {
    "core": CORE,
    "core-light": LIGHT,
    "core-off": OFF,
    "frameworks": FRAMEWORKS,
    "timeouts": TIMEOUTS,
    "stuck": STUCK,
}
