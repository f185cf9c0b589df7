"""Stock PyTorch on Gloo, watched through its flight recorder."""

import subprocess
import textwrap

import pytest

from support.paths import JOBS, ROOT
from support.training import ddp, place_of
from support.waiting import wait_for

pytestmark = pytest.mark.xdist_group("heavy")
STALL = 5


def train(start, fault, rank, **env):
    return start(*ddp("gloo", fault, rank, "--stall-timeout", f"{STALL}s"), env=env)


@pytest.fixture(scope="module")
def weights(start):
    run = train(start, "none", 0).finish()
    assert run.incidents == []
    return run.out.split()[-1]


@pytest.mark.parametrize(
    ("fault", "rank", "cause"),
    [
        ("killed", 1, "crashed"),
        ("raises", 3, "crashed"),
        ("sleeps", 2, "absent"),
        ("holds-gil", 1, "absent"),
        ("cascade", 3, "absent"),
        ("quits", 2, "absent"),
        ("stopped", 0, "frozen"),
    ],
)
def test_the_rank_is_named_and_the_job_ends_with_the_same_weights(
    start, weights, fault, rank, cause
):
    run = train(start, fault, rank).finish()
    assert run.incidents == [(cause, [rank], "restart")]
    assert run.out == f"resumed at 10 weights {weights}\n"
    if fault in ("raises", "sleeps", "holds-gil", "cascade"):
        assert place_of(fault) in run.report["incidents"][0]["summary"]


def test_a_rank_that_writes_a_checkpoint_for_three_stall_timeouts_is_left_alone(start, weights):
    run = train(start, "checkpoints", 0, CHECKPOINT_SECONDS=str(3 * STALL)).finish()
    assert (run.incidents, run.out) == ([], f"resumed at 0 weights {weights}\n")
    assert "waiting, absent: Rank 0" in run.err and "the wait is over" in run.err


def test_victims_that_time_out_first_are_not_blamed(start):
    run = start(*ddp("gloo", "cascade", 1), env={"COLLECTIVE_TIMEOUT": "10"}).finish()
    assert run.incidents == [("absent", [1], "restart")]
    assert "timeout of init_process_group" in run.err


def test_the_receiver_that_aborts_on_a_size_mismatch_is_not_blamed(start):
    (incident,) = train(start, "mismatch", 3).finish(1).report["incidents"]
    assert (incident["cause"], incident["action"]) == ("mismatch", "fail")
    assert incident["culprit_ranks"] in ([], [3])


@pytest.mark.parametrize(
    ("fault", "call"), [("never-starts", "init_process_group"), ("misses-group", "new_group")]
)
def test_a_rank_that_is_missing_while_groups_are_built_is_named_from_the_stacks(start, fault, call):
    run = train(start, fault, 2)
    said = f"rendezvous: Rank 2 has not reached {call}, in which ranks 0-1,3 wait; rank 2 is at"
    wait_for(lambda: said in run.err and place_of(fault) in run.err, "the rank to be named")
    run.process.terminate()
    assert run.finish(143).incidents[0][0] == "preempted"


def habits(start, *names, stall="2s", **options):
    script = " && ".join(f"python {JOBS}/habits.py {name}" for name in names)
    flags = ["--nproc-per-node", 3, "--stall-timeout", stall]
    return start("run", *flags, "--", "bash", "-c", script, **options)


@pytest.mark.parametrize(
    ("programs", "cause"),
    [
        (["starts_again"], "absent"),
        (["finishes", "sleeps"], "absent"),
        (["waits_on_a_handle"], "absent"),
        (["passes_along"], "absent"),
        (["listens_meanwhile"], "absent"),
        (["wraps_errors"], "crashed"),
    ],
)
def test_only_the_rank_at_fault_is_named(start, programs, cause):
    assert habits(start, *programs).finish(1).incidents == [(cause, [2], "fail")]


def test_a_hung_worker_of_a_data_loader_is_shown(start):
    run = habits(start, "loads_data", stall="15s").finish(1)
    (incident,) = run.report["incidents"]
    assert (incident["cause"], incident["culprit_ranks"]) == ("absent", [2])
    assert f"whose worker is at {JOBS}/{place_of('fetches', 'habits.py')}" in incident["summary"]
    assert "watching Gloo with PyTorch's flight recorder" in run.err


def test_a_mismatch_shows_each_sides_line(start):
    (incident,) = habits(start, "disagrees").finish(1).report["incidents"]
    assert (incident["cause"], incident["culprit_ranks"]) == ("mismatch", [2])
    for mark in ("broadcasts", "reduces"):
        assert place_of(mark, "habits.py").strip() in incident["summary"]


def test_a_rank_is_not_restarted_for_a_slow_reader_of_its_output(start):
    run = habits(start, "prints", stdout=subprocess.PIPE)
    # The wait is named at the stall timeout, which is when an idle rank would be restarted.
    wait_for(lambda: "absent" in run.err, "the wait to be named")
    assert len(run.process.stdout.read()) == 1_000_001
    assert run.finish().incidents == []


def test_watching_and_protect_keep_none_of_the_jobs_tensors_alive(start):
    run = start("run", "--nproc-per-node", 2, JOBS / "frees_tensors.py").finish()
    assert run.out.split() == ["alive:", "[]"] * 2 and "will not be rescued" not in run.err


@pytest.mark.parametrize("example", ["pytorch.yaml", "indexed-job.yaml"])
def test_the_cluster_example_holds_the_local_one(example):
    script = textwrap.indent((ROOT / "examples/train.py").read_text(), "    ")
    assert (ROOT / "examples" / example).read_text().endswith(script)
