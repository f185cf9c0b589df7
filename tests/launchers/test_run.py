"""`rankwarden run` under Slurm, and over ranks that the script starts itself."""

from launched import FINISHED, LAUNCHED, TWO_RESTARTS, assert_both_were_named, hang_then_kill, lines
from support.slurm import SRUN
from support.system import free_port

ONE_RANK = [LAUNCHED / "one_rank.py", "torchrun"]


def test_a_slurm_job_with_torchruns_flags_recovers(start):
    flags = ["--nnodes", 2, "--rdzv-backend", "c10d", "--rdzv-endpoint", f"node-1:{free_port()}"]
    run = start("run", *flags, *TWO_RESTARTS, *ONE_RANK, under=SRUN, env=hang_then_kill(1, 0))
    assert_both_were_named(run.finish(), 1, 0)
    assert lines(run.out) == FINISHED
