"""The jobs of data/jobs/launched, and what must come of their faults."""

import os
from pathlib import Path

from support.paths import JOBS
from support.training import place_of

LAUNCHED = JOBS / "launched"
# Lightning does not end at SIGTERM while it hangs, so the wait for SIGKILL is short.
TWO_RESTARTS = ["--max-restarts", 2, "--stall-timeout", "3s", "--shutdown-timeout", 2]
FINISHED = ["rank 0 of 2 finished with 16", "rank 1 of 2 finished with 16"]


def python_with(package):
    return Path(os.environ["RANKWARDEN_TOOLS"]) / package / "bin/python"


def hang_then_kill(hung, killed):
    """The variables for a rank that hangs in the first attempt, and one killed in the second."""
    return {"FAULTS": f"sleeps:{hung},killed:{killed}"}


def assert_both_were_named(run, hung, killed):
    assert_recovered(run, hung, [("crashed", [killed], "restart")])


def assert_recovered(run, hung, kills):
    """The second incident must be one of `kills`."""
    assert run.incidents in [[("absent", [hung], "restart"), kill] for kill in kills], run.err
    assert (run.report["outcome"], run.report["attempts"]) == ("succeeded", 3)
    for incident in run.report["incidents"]:
        assert incident["summary"] in run.err
    assert place_of("sleeps", "launched/faults.py") in run.report["incidents"][0]["summary"]


def lines(text, part=""):
    return sorted(line for line in text.splitlines() if part in line)
