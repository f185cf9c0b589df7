"""Rescue with real PyTorch on Gloo. Every job must end as it would have without its faults."""

import os
import re
import signal
from functools import cache
from pathlib import Path

import pytest

from campaign import rescue as campaign
from support.paths import JOBS, ROOT
from support.rescue import Fault, digests, events, in_turn, launch, planted, resumed
from support.system import free_port
from support.waiting import wait_for


@pytest.fixture(scope="module")
def healthy(start):
    return cache(lambda *job: digests(launch(start, *job, forks=True).finish().folder))


def reasons(run):
    return [it.get("reason", "") for it in run.report["rescues"]]


@pytest.mark.xdist_group("heavy")
def test_a_short_campaign(tmp_path):
    job = campaign.plan(seed=4, rounds=3)
    struck, costs, problems = campaign.play(job, tmp_path)
    assert (job.kind, len(struck), problems) == ("ddp", len(job.faults), [])
    assert costs and all(cost <= 1 for _, cost in costs)


@pytest.mark.xdist_group("rescue")
def test_three_ranks_go_on_bit_for_bit_and_no_copy_is_left_or_saved_as_evidence(start, healthy):
    job = 3, "--amp", "--batch-norm", "--logs", "--attributes", "--steps=12"
    # Step 3 overflows. Rank 0 has the buffers that count, and dies after its last all-reduce.
    # No rank has then begun step 7, so step 6 runs again.
    faults = in_turn((1, "raise", "start", 4), (0, "kill", "reduced", 6), (2, "stop", "forward", 9))
    run = launch(start, *job, faults=faults, forks=True).finish()
    assert (resumed(run.folder), digests(run.folder)) == ([0, 3, 5, 8], healthy(*job))
    assert run.report["incidents"][1]["rescue"] == {"attempt": 3, "step": 5, "steps_lost": 1}
    assert "Step 5 was rescued. Attempt 3 goes on from there" in run.err
    saved = [it.name for it in (run.folder / "state").rglob("*")]
    assert "incident.json" in saved and not [it for it in saved if "copy" in it or "records" in it]
    assert not any(Path(it["folder"]).exists() for it in events(run.folder, "resumed"))


@pytest.mark.xdist_group("rescue")
@pytest.mark.parametrize("mode", ["no-grad", "as-training"])
def test_an_evaluation_or_a_checkpoint_that_is_cut_short_runs_again(start, mode):
    job = 2, "--amp", "--batch-norm", f"--evaluate={mode}", "--checkpoint-every=14", "--steps=14"
    # Step 3 overflows. The evaluation after step 9 has ended, but has drawn random numbers.
    # The checkpoint is the last thing that the job does.
    faults = in_turn(
        (1, "kill", "evaluation", 3), (0, "raise", "loss", 10), (0, "kill", "checkpoint", 14)
    )
    run, plain = (launch(start, *job, faults=it, forks=True).finish() for it in (faults, []))
    assert (resumed(run.folder), digests(run.folder)) == ([0, 2, 8, 13], digests(plain.folder))
    results = lambda it: {
        (e["rank"], e["step"], e["result"]) for e in events(it.folder, "evaluated")
    }
    assert results(run) == results(plain) and (run.folder / "whole-14").exists()
    assert [it["steps_lost"] for it in run.report["rescues"]] == [1, 1, 1]


@pytest.mark.xdist_group("rescue")
def test_what_a_rank_was_about_to_save_alone_is_not_skipped(start):
    job = 2, "--export-every=4", "--steps=10"
    # Rank 0 begins the next step each time. Step 9 cannot be repeated, as it follows an export.
    faults = in_turn((1, "sleep", "end", 4), (1, "kill", "end", 9))
    run, plain = (launch(start, *job, faults=it, forks=True).finish() for it in (faults, []))
    assert (resumed(run.folder), digests(run.folder)) == ([0, 3, 0], digests(plain.folder))
    assert "after step 9, and that step cannot run again" in reasons(run)[1]
    first_export = events(run.folder, "exported")[0]
    assert (first_export["attempt"], first_export["step"]) == (2, 4)
    assert first_export["digest"] == events(plain.folder, "exported")[0]["digest"]


@pytest.mark.xdist_group("rescue")
def test_a_doubtful_copy_is_not_used(start, healthy):
    job = 2, "--checkpoint-every=4", "--steps=16"
    faults = [
        Fault(1, 1, "kill", "start", 7),
        Fault(2, 0, "corrupt", "before-protect"),
        Fault(2, 1, "kill", "start", 11),
        Fault(3, 1, "kill", "after-protect"),
        Fault(4, 1, "kill", "after-protect"),
        Fault(5, 1, "poison", "end", 14),
        Fault(5, 0, "poison", "end", 14),
        Fault(5, 1, "kill", "loss", 15),
    ]
    run = launch(start, *job, faults=faults, forks=True).finish()
    assert (resumed(run.folder), digests(run.folder)) == ([0, 4, 10, 10, 8, 12], healthy(*job))
    assert reasons(run) == [
        "the copy of step 6 is corrupted",
        "",
        "",
        "the rescued state has been used twice without a finished step",
        "the copy of step 14 holds NaN or infinity",
    ]
    assert run.report["rescues"][0]["steps_lost"] == 2


@pytest.mark.xdist_group("rescue")
def test_hsdp_survives_a_kill_and_fsdp_only_a_hang_or_an_exception(start, healthy):
    job = 4, "--kind=hsdp", "--attributes", "--steps=6"
    run = launch(start, *job, faults=in_turn((1, "kill", "backward", 4)), forks=True).finish()
    assert (resumed(run.folder), digests(run.folder)) == ([0, 3], healthy(*job))

    job = 2, "--kind=fsdp", "--fused", "--checkpoint-every=8", "--steps=12"
    faults = in_turn((1, "sleep", "loss", 3), (0, "raise", "start", 6), (1, "kill", "loss", 11))
    run = launch(start, *job, faults=faults, forks=True).finish()
    assert (resumed(run.folder), digests(run.folder)) == ([0, 2, 5, 8], healthy(*job))
    assert reasons(run)[2].startswith("shard 1 of step 10 has no copy")


def test_a_machine_that_is_told_to_end_costs_no_step_and_the_job_resumes_smaller(start, tmp_path):
    flags = ["--nnodes=1:2", f"--master-port={free_port()}"]
    job = ["--", "env", f"--chdir={tmp_path}", "python", JOBS / "protected.py", "--same"]
    job += ["--steps=2000", "--accumulate=1", "--gate=7", "--step-seconds=0.2", "--workers=1"]
    # The signal comes while its rank waits for a batch. It would also end that rank's worker.
    runs = [
        start("run", *flags, f"--node-rank={node}", *job, *more)
        for node, more in enumerate([[], ["--slow-batch=6"]])
    ]
    wait_for(lambda: len(events(tmp_path, "finished")) > 5)
    runs[1].process.send_signal(signal.SIGTERM)
    (again,) = wait_for(lambda: [it for it in events(tmp_path, "resumed") if it["attempt"] == 2])
    finished = max(it["step"] for it in events(tmp_path, "finished") if it["attempt"] == 1)
    assert (again["size"], again["is_rescued"]) == (1, True) and again["step"] >= finished
    wait_for(lambda: not list(Path(again["folder"]).glob("attempt-1")), "the used copy to go")
    assert Path(again["folder"]).stat().st_mode & 0o077 == 0


def trainer_options():
    python = os.environ["TRANSFORMERS_PYTHON"]
    options = {"job": "protected_trainer.py", "forks": True, "PYTHON_EXEC": python}
    return options | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


@pytest.mark.xdist_group("rescue")
def test_a_trainer_with_unsaved_state_is_told_so_before_any_fault(start):
    run = launch(start, 1, "--steps=3", "--average=unsaved", **trainer_options()).finish()
    assert "will not be rescued: `Averages.average` changes during training" in run.err


@pytest.mark.xdist_group("heavy")
@pytest.mark.parametrize(
    "order", [["--average=saved"], ["--group-by-length"]], ids=["random", "grouped"]
)
def test_trainer_goes_on_at_its_place_in_the_data(start, order):
    options = trainer_options()
    job = 2, "--steps=18", "--checkpoint-every=8", "--evaluate-every=3", *order
    # An epoch has seven steps. Early stopping counts the evaluations after the first.
    faults = in_turn((1, "kill", "reduced", 8), (0, "raise", "start", 12))
    faults.append(Fault(3, 0, "kill", "evaluation", 15))
    run = launch(start, *job, faults=faults, **options).finish()
    plain = launch(start, *job, "--unprotected", **options).finish()
    assert (resumed(run.folder), digests(run.folder)) == ([0, 7, 10, 14], digests(plain.folder))
    rescued, expected = (events(it.folder, "ended")[0] for it in (run, plain))
    assert rescued["logged"] == expected["logged"]
    assert rescued["patience_used"] == expected["patience_used"] == 5


def test_an_accelerate_loop_goes_on_at_its_place_in_the_data(start):
    job = "run", "--max-restarts=1", JOBS / "protected_accelerate.py"
    env = {"PYTHON_EXEC": os.environ["TRANSFORMERS_PYTHON"], "HF_HUB_OFFLINE": "1"}
    plain, run = (start(*job, *fault, env=env).finish() for fault in ([], [8]))
    assert [it["step"] for it in run.report["rescues"]] == [8]
    assert run.out == plain.out != ""


@pytest.mark.xdist_group("rescue")
def test_the_example_ends_with_the_same_weights_after_a_kill(start):
    job = ["--nproc-per-node=2", "--max-restarts=1", ROOT / "examples/rescue.py"]
    killed = start("run", *job, "--checkpoint=saved.pt", "--kill-at=70").finish()
    assert re.findall(r"after step (\d+)", killed.out) == ["0", "69"]
    assert killed.out.split()[-1] == start("run", *job).finish().out.split()[-1]


@pytest.mark.xdist_group("rescue")
@pytest.mark.parametrize("rank", [0, 1])
def test_a_change_that_one_survivor_has_lost_counts_whichever_made_the_copy(start, rank):
    job = 3, "--steps=5", f"--counts-on={rank}"
    run = launch(start, *job, faults=in_turn((2, "kill", "loss", 4)), forks=True).finish()
    assert resumed(run.folder) == [0, 3, 0] and "`4.calls` was" in reasons(run)[1]


@pytest.mark.xdist_group("rescue")
def test_a_script_that_resumes_with_another_batch_gets_its_checkpoint_in_a_free_restart(
    start, healthy
):
    job = JOBS / "forks.py", 2, JOBS / "protected.py", "--steps=8", "--other-batches"
    env = {"FAULTS": planted(in_turn((1, "kill", "loss", 5)))}
    run = start("run", "--max-restarts=1", *job, env=env).finish()
    assert (resumed(run.folder), digests(run.folder)) == ([0, 4, 0], healthy(2, "--steps=8"))
    assert "resumed with another batch" in reasons(run)[1] and "(free restart 1 of" in run.err


@pytest.mark.xdist_group("rescue")
def test_under_watch_a_copy_past_its_deadline_is_given_up(start, healthy):
    arguments = "--checkpoint-every=4", "--steps=8"
    faults = in_turn((1, "kill", "loss", 3), (1, "kill", "loss", 7))
    late = '[ "$RANKWARDEN_ATTEMPT" != 2 ] || export RANKWARDEN_RESCUE_TIMEOUT=0.000001; exec "$@"'
    job = ["sh", "-c", late, "-", "python", JOBS / "forks.py", 2, JOBS / "protected.py", *arguments]
    env = {"FAULTS": planted(faults), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    run = start("watch", "--max-restarts=2", "--", *job, env=env).finish()
    assert (resumed(run.folder), digests(run.folder)) == ([0, 2, 4], healthy(2, *arguments))
    assert "RANKWARDEN_RESCUE_TIMEOUT" in reasons(run)[1]


@pytest.mark.xdist_group("rescue")
def test_ranks_that_torchrun_has_started_save_their_state_before_any_verdict(start):
    # Both fail at once, and neither is alive when the launcher asks for a copy.
    faults = planted([Fault(1, rank, "raise", "loss", 4) for rank in (0, 1)])
    job = ["torchrun", JOBS / "protected.py", "--steps=5"]
    run = start("run", "--nproc-per-node=2", "--max-restarts=1", "--", *job, env={"FAULTS": faults})
    assert resumed(run.finish().folder) == [0, 3]
