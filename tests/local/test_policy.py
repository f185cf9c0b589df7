"""What `run` decides, with real processes."""

import json
from pathlib import Path

import pytest

from support.waiting import wait_for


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


POLICY = """
recovery:
  maxRestarts: 1
  backoff: 200ms
  rules:
    - {exitCodes: [75], action: restart, free: true}
    - {causes: [crashed], exitCodes: [3], action: fail}
"""


def test_a_policy_gives_rules_and_back_off_and_a_command_gets_each_incident(start, tmp_path):
    (policy := tmp_path / "policy.yaml").write_text(POLICY)
    hook = 'cat >"incident-$$"; echo told; exit 9'
    script = "case $TORCHELASTIC_RESTART_COUNT in 0|1) exit 75;; *) exit 3;; esac"
    run = start("run", "--policy", policy, "--on-incident", hook, "--", "sh", "-c", script)
    assert [incident["decision"] for incident in run.finish(3).report["incidents"]] == [
        "Restarting all ranks (free restart 1 of 50), by rule 1.",
        "Restarting all ranks in 200ms (free restart 2 of 50), by rule 1.",
        "Not restarting, because rule 2 says to fail.",
    ]
    told = [json.loads(file.read_text()) for file in run.folder.glob("incident-*")]
    for got, incident in zip(
        sorted(told, key=lambda it: it["number"]), run.report["incidents"], strict=True
    ):
        assert got.pop("evidence_dir").endswith(f"/attempt-{incident['attempt']}")
        assert got == incident | {"version": 1}
    assert run.out == "" and run.err.count("--on-incident command exited with code 9") == 3


def test_a_second_incident_of_an_attempt_leaves_the_evidence_of_the_first(start, tmp_path):
    (policy := tmp_path / "policy.yaml").write_text("rules: [{action: hold, causes: [crashed]}]")
    flags = ["--policy", policy, "--nproc-per-node", 2, "--on-incident", "cat >>told"]
    run = start("run", *flags, "--", "sh", "-c", "[ $RANK = 0 ] || exit 3; exec sleep 999")
    wait_for((run.folder / "told").exists, "the hold")
    run.process.terminate()
    assert [cause for cause, _, _ in run.finish(143).incidents] == ["crashed", "preempted"]
    told = map(json.loads, (run.folder / "told").read_text().splitlines())
    folders = [Path(it["evidence_dir"]) for it in told]
    saved = {it.name: json.loads((it / "incident.json").read_text()) for it in folders}
    causes = {name: it["incident"]["cause"] for name, it in saved.items()}
    assert causes == {"attempt-1": "crashed", "incident-2": "preempted"}


@pytest.mark.parametrize("text", [None, "rules: [{action: retry}]", "maxRestarts: [1"])
def test_a_bad_policy_is_refused_before_the_job_starts(start, tmp_path, text):
    if text:
        (tmp_path / "policy.yaml").write_text(text)
    run = start("run", "--policy", tmp_path / "policy.yaml", "--", "echo", "started").finish(1)
    assert "cannot use the policy in" in run.err and run.out == ""
