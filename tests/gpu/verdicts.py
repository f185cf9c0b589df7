"""What the cases of run.py demand of a run."""

import re
import time

from support.waiting import PATIENCE

SECONDS_TO_NAME = {"crashed": 2, "mismatch": 2, "absent": 7, "frozen": 7}
SECONDS_TO_NAME |= {"gpu-stuck": 7, "link": 7, "deadlock": 7, "cuda-error": 9, "out-of-memory": 9}
FAILS = {"mismatch", "deadlock"}
# A healthy job may be seen to wait for a rank, as its ranks do not start at the same pace.
NEVER_HEALTHY = {"gpu-stuck", "link", "deadlock", "mismatch"}


def finish(run, code=0, *, acts_within=35):
    """As `Run.finish`, but gives up early on an attempt that outlives its fault."""
    stamp, began = run.folder / "fault", time.time()
    while run.process.poll() is None:
        assert time.time() - began < PATIENCE, "the job has not ended"
        if stamp.exists() and time.time() - stamp.stat().st_mtime > acts_within:
            ranks = [env for env in run.processes().values() if "RANK" in env]
            attempts = {env.get("TORCHELASTIC_RESTART_COUNT") for env in ranks}
            assert "0" not in attempts, f"the first attempt runs {acts_within} s after the fault"
        time.sleep(0.2)
    assert run.process.returncode == code, f"exit code {run.process.returncode}"
    return run.finish(code)


def waits(run):
    """The cause and the words of each wait that was named while it lasted."""
    return re.findall(r"^rankwarden: waiting, ([\w-]+): (.*)", run.err, re.MULTILINE)


def summaries(run):
    return run.incidents, [incident["summary"] for incident in run.report["incidents"]]


def left_alone(run, may_seem=()):
    assert run.incidents == [], summaries(run)
    causes = {cause for cause, _ in waits(run)}
    assert not causes & NEVER_HEALTHY - {*may_seem}, waits(run)
    return "no incident" + "".join(f"; waited, {cause}" for cause in sorted(causes))


def named(run, cause, rank, *words, within=None):
    ranks = rank if isinstance(rank, list) else [rank]
    action = "fail" if cause in FAILS else "restart"
    assert run.incidents == [(cause, ranks, action)], summaries(run)
    (incident,) = run.report["incidents"]
    summary = incident["summary"]
    assert all(re.search(rf"{re.escape(it.strip())}(?!\d)", summary) for it in words), summary
    seconds = incident["detected_at"] - float((run.folder / "fault").read_text())
    assert 0 < seconds <= (within or SECONDS_TO_NAME[cause]), f"named after {seconds:.3f} s"
    # The saved evidence must give the same answer.
    again = run.analyze()
    assert (again["cause"], again["culprit_ranks"]) == (cause, ranks), ("analyze", again)
    kept = sorted({path.name.strip("0123456789") for path in run.evidence(0).iterdir()})
    return f"named after {seconds:.2f} s: {summary} Kept: {' '.join(kept)}"
