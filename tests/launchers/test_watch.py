"""`rankwarden watch` around the launchers that people use."""

import json
import os
import re
import signal

import pytest

from launched import (
    FINISHED,
    LAUNCHED,
    TWO_RESTARTS,
    assert_both_were_named,
    assert_recovered,
    hang_then_kill,
    lines,
    python_with,
)
from support.slurm import SRUN, jobs_of, scancel
from support.system import free_port
from support.waiting import wait_for

MPIRUN = ["mpirun", "-n", 2]
LIGHTNING = [python_with("lightning"), LAUNCHED / "lightning_ddp.py"]
LIGHTNING_FINISHED = ["rank 0 of 2 finished at step 8", "rank 1 of 2 finished at step 8"]


def recover(start, *command, hung=1, killed=0, under=()):
    """Runs a job that hangs, then loses a rank, and then finishes."""
    faults = hang_then_kill(hung, killed)
    run = start("watch", *TWO_RESTARTS, "--", *command, under=under, env=faults).finish()
    assert_both_were_named(run, hung, killed)
    return run


def test_mp_spawn(start):
    run = recover(start, "python", LAUNCHED / "spawn.py", free_port())
    assert lines(run.out) == FINISHED
    assert run.analyze(rank=1)["culprit_ranks"] == [1]


def test_lightning_that_starts_its_own_ranks(start):
    # Rank 0 is the command's own process, and also the parent of rank 1.
    run = recover(start, *LIGHTNING, 1, hung=0, killed=1)
    assert lines(run.out, "finished") == LIGHTNING_FINISHED
    assert run.out.count("rank 0 starts at step 4") == 2


def test_around_mpirun(start):
    rank = [python_with("mpi4py"), LAUNCHED / "one_rank.py", "mpi-init", free_port()]
    assert lines(recover(start, *MPIRUN, *rank).out, "finished") == FINISHED


def test_under_mpirun(start):
    # Open MPI lets each task call MPI_Init only once, so this job reads its variables instead.
    rank = ["python", LAUNCHED / "one_rank.py", "mpi-variables", free_port()]
    assert lines(recover(start, *rank, under=MPIRUN).out) == FINISHED


def test_under_srun(start):
    run = recover(start, *LIGHTNING, 2, under=SRUN)
    assert lines(run.out, "finished") == LIGHTNING_FINISHED
    assert run.out.count("rank 0 starts at step 4") == 2


@pytest.mark.ray
def test_ray_train(start):
    command = python_with("ray"), LAUNCHED / "ray_train.py"
    run = start("watch", *TWO_RESTARTS, "--", *command, env=hang_then_kill(1, 0)).finish()
    # If Ray's health check comes at once, it ends the other rank too soon to tell who was first.
    assert_recovered(run, 1, [("crashed", [0], "restart"), ("unknown", [], "restart")])
    assert run.out.count("the driver finished") == 1


def test_lightning_saves_and_requeues_at_slurms_signal(start):
    sbatch = ["sbatch", LAUNCHED / "requeue.sbatch"]
    job = [*LIGHTNING, 2, "--until-requeued"]
    run = start("watch", "--max-restarts", 1, "--shutdown-timeout", 2, "--", *job, under=sbatch)
    assert run.process.wait() == 0, run.err
    log = run.folder / "job.out"
    wait_for(lambda: log.exists() and log.read_text().count("waits for SIGUSR1") == 2, "training")
    scancel(run, "--signal=USR1")
    wait_for(lambda: not jobs_of(run), "the job to be requeued and to finish")

    said = log.read_text()
    assert lines(said, "got SIGUSR1") == ["rank 0 got SIGUSR1", "rank 1 got SIGUSR1"], said
    assert [it.name for it in run.folder.glob("*.ckpt")] == ["hpc_ckpt_1.ckpt"]
    assert lines(said, "starts at") == [f"rank {r} starts at step {s}" for r in "01" for s in "04"]
    assert lines(said, "finished at") == LIGHTNING_FINISHED
    assert said.endswith("srun exited with 0\n")
    # Slurm ends a job that it requeues with SIGTERM, for which no rank is to blame.
    before = json.loads((run.folder / "report-before-requeue.json").read_text())
    assert [it["cause"] for it in before["incidents"]] == ["preempted"] and before["attempts"] == 1
    assert run.incidents == [] and run.processes() == {}


def signal_all_processes(run, number):
    """What scancel does under proctrack/linuxproc, which this Slurm has."""
    scancel(run, f"--signal={number}")


def signal_top_processes(run, number):
    """What scancel does under proctrack/cgroup, which needs cgroups that the sandbox lacks."""
    for pid in re.findall(r"is ready in (\d+)", run.out):
        os.kill(int(pid), number)


@pytest.mark.parametrize("send", [signal_all_processes, signal_top_processes])
def test_slurms_signal_reaches_each_task_once(start, send):
    run = start("watch", "--", "python", LAUNCHED / "counts_signals.py", under=SRUN)
    wait_for(lambda: run.out.count("is ready") == 2, "the tasks to start")
    send(run, signal.SIGUSR1.value)
    wait_for(lambda: len(set(lines(run.out, "got"))) == 2, "the signal to arrive")
    # Only `watch` can pass this on, so a second SIGUSR1 from it would come first.
    signal_top_processes(run, signal.SIGUSR2.value)
    assert lines(run.finish().out, "got") == ["task 0 got SIGUSR1", "task 1 got SIGUSR1"]
    assert run.incidents == []


@pytest.mark.parametrize("under", [[], SRUN, MPIRUN], ids=["alone", "srun", "mpirun"])
def test_it_adds_none_of_torchruns_variables(start, under):
    run = start("watch", "--", "sh", "-c", "env >>variables", under=under).finish()
    variables = (run.folder / "variables").read_text()
    assert lines(variables, "RANKWARDEN_ATTEMPT=") == ["RANKWARDEN_ATTEMPT=1"] * (2 if under else 1)
    torchruns = (
        r"^(?:(?:LOCAL_|GROUP_|NODE_)?(?:RANK|WORLD_SIZE)|(?:MASTER|ROLE|TORCHELASTIC|PET)_\w+)="
    )
    assert re.findall(torchruns, variables, re.M) == []


@pytest.mark.parametrize("code", [0, 7])
def test_a_command_without_ranks_keeps_its_input_output_and_exit_code(start, tmp_path, code):
    (tmp_path / "input").write_text("a line\n")
    with (tmp_path / "input").open() as stdin:
        run = start("watch", "--", "sh", "-c", f"cat; echo warned >&2; exit {code}", stdin=stdin)
    assert run.finish(code).out == "a line\n"
    ours = ("rankwarden:", "    ")
    assert [line for line in run.err.splitlines() if not line.startswith(ours)] == ["warned"]


def test_the_whole_command_is_restarted_and_told_its_attempt(start):
    script = 'echo "$RANKWARDEN_ATTEMPT"; [ "$RANKWARDEN_ATTEMPT" = 3 ]'
    run = start("watch", "--max-restarts", 2, "--", "sh", "-c", script).finish()
    assert run.out.split() == ["1", "2", "3"]
