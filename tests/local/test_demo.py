"""`rankwarden demo`: comm-lib's ranks through the whole loop."""

import json
import re
import subprocess

import pytest

from support.paths import ROOT


@pytest.mark.xdist_group("heavy")
def test_the_readme_shows_what_the_demo_prints(start):
    run = start("demo", stderr=subprocess.STDOUT).finish()
    assert run.incidents == [("absent", [2], "restart")]
    assert (run.report["outcome"], run.report["attempts"]) == ("succeeded", 2)

    def comparable(text):
        # A rank may notice that its peer was stopped just before it is stopped itself.
        text = re.sub(r"Error: lost the connection.*\n", "", text)
        # On a busy machine the wait can be acted on as soon as it is named.
        text = re.sub(r"rankwarden: waiting, .*\n", "", text)
        return re.sub(r"saved in \S+|for \d+s", "", text).strip()

    shown = (ROOT / "README.md").read_text().split("$ cargo run -- demo\n")[1]
    assert comparable(run.out) == comparable(shown.split("```")[0])


@pytest.mark.parametrize(
    ("kind", "rank", "ranks"),
    [("crashed", 0, 2), ("frozen", 4, 5), ("nan", 1, 3), ("gpu-fault", 1, 2)],
)
def test_a_fault_is_named_and_the_weights_are_the_same(start, kind, rank, ranks):
    run = start("demo", "--fault", f"{kind}:{rank}", "--ranks", ranks).finish()
    assert run.incidents == [(kind, [rank], "restart")]
    before, after = re.findall(r"weights:? (\w+)\.", run.out)
    assert before == after
    assert "resuming from the checkpoint of step 100" in run.out


def test_a_mismatch_fails_the_job_and_keeps_the_evidence(start):
    run = start("demo", "--fault", "mismatch:1").finish(1)
    (incident,) = run.report["incidents"]
    # A rank that is ended before it makes the call leaves no majority, and so only suspects.
    has_majority = "ranks 0,2-3 called" in incident["summary"]
    assert run.incidents == [("mismatch", [1] if has_majority else [], "fail")]
    assert has_majority or 1 in incident["suspect_ranks"]
    assert (run.report["outcome"], run.report["attempts"]) == ("failed", 1)
    assert "64 f32" in run.err and "129 f32" in run.err
    saved = run.folder / re.findall(r"evidence saved in (\S+)", run.err)[0]
    index = json.loads((saved / "incident.json").read_text())
    assert (index["version"], index["incident"]) == (1, run.report["incidents"][0])
    assert len(list(saved.glob("rank-*/*.page"))) == 4


def test_no_fault_is_no_incident(start):
    run = start("demo", "--fault", "none").finish()
    assert (run.report["attempts"], run.incidents, run.err) == (1, [], "")


@pytest.mark.parametrize(
    ("fault", "code", "message"),
    [("melted", 2, "the kinds of fault are"), ("absent:4", 1, "there is no rank 4")],
)
def test_a_fault_that_cannot_be_planted_is_refused(start, fault, code, message):
    assert message in start("demo", "--fault", fault).finish(code).err


def test_cargo_run_knows_which_binary_to_run():
    """The tests of the README replace cargo, so they would not notice."""
    command = ["cargo", "metadata", "--no-deps", "--format-version=1"]
    packages = json.loads(subprocess.check_output(command, cwd=ROOT))["packages"]
    assert [it["default_run"] for it in packages if it["default_run"]] == ["rankwarden"]
