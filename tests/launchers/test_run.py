"""`rankwarden run` under Slurm, and over ranks that the script starts itself."""

import pytest

from launched import FINISHED, LAUNCHED, TWO_RESTARTS, assert_both_were_named, hang_then_kill, lines
from support.slurm import SRUN
from support.system import free_port

ONE_RANK = [LAUNCHED / "one_rank.py", "torchrun"]


def test_a_slurm_job_with_torchruns_flags_recovers(start):
    flags = ["--nnodes", 2, "--rdzv-backend", "c10d", "--rdzv-endpoint", f"node-1:{free_port()}"]
    run = start("run", *flags, *TWO_RESTARTS, *ONE_RANK, under=SRUN, env=hang_then_kill(1, 0))
    assert_both_were_named(run.finish(), 1, 0)
    assert lines(run.out) == FINISHED


def test_it_takes_its_size_and_endpoint_from_slurm(start):
    run = start("run", "--nproc-per-node", 1, *ONE_RANK, under=SRUN).finish()
    assert lines(run.out) == FINISHED
    assert run.incidents == [] and "alone" not in run.err


@pytest.mark.parametrize("flag", ["--standalone", "--nnodes=1"])
def test_it_warns_when_each_slurm_task_would_train_alone(start, flag):
    run = start("run", flag, "--", "printenv", "WORLD_SIZE", under=SRUN).finish()
    assert lines(run.out) == ["1", "1"]
    assert any("Slurm" in line and "alone" in line for line in lines(run.err, "rankwarden:"))


def test_one_slurm_task_is_no_reason_to_warn(start):
    run = start("run", "--standalone", "--", "printenv", "WORLD_SIZE", under=["srun"]).finish()
    assert run.out == "1\n" and "alone" not in run.err


def test_ranks_that_the_script_spawns_are_told_apart(start):
    job = [LAUNCHED / "spawn.py", free_port()]
    run = start("run", *TWO_RESTARTS, *job, env=hang_then_kill(1, 0)).finish()
    assert_both_were_named(run, 1, 0)
    assert lines(run.out) == FINISHED
