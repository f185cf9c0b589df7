"""What `run` decides, with real processes."""

from harness import JOBS


def test_the_same_error_at_the_same_place_is_not_tried_a_third_time(start, tmp_path):
    (script := tmp_path / "train.py").write_text("raise KeyError('label')\n")
    run = start("run", "--max-restarts", 9, script).finish(1)
    assert run.incidents == [("crashed", [0], "restart"), ("crashed", [0], "fail")]
    assert "the same error at the same place" in run.report["incidents"][1]["decision"]


def test_an_observed_fault_is_named_and_the_other_ranks_are_left_to_finish(start):
    wait = (
        'until ls state/rankwarden/*/attempt-1; do sleep 0.1; done 2>/dev/null; echo "left alone"'
    )
    flags = ["--observe", "--nproc-per-node", 2, "--max-restarts", 1]
    run = start("run", *flags, "--", "sh", "-c", f"[ $RANK = 0 ] || exit 3; {wait}").finish(3)
    assert (run.incidents, run.report["attempts"]) == ([("crashed", [1], "restart")], 1)
    assert run.report["incidents"][0]["observed"] and "left alone" in run.out


def test_a_rank_that_hangs_after_its_work_is_done_is_ended_and_the_job_succeeds(start):
    run = start("run", "--nproc-per-node", 2, "--stall-timeout", "2s", JOBS / "lingers.py").finish()
    assert run.incidents == [("frozen", [0], "none")]
    assert (run.report["outcome"], run.report["attempts"]) == ("succeeded", 1)
