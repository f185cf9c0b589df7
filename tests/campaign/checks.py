"""What must hold after a launch, given the faults that really struck it."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

from campaign.plans import DEATHS, STEPS, Fault

RIGHT, NAMELESS, WRONG = "named rightly", "no name", "wrongly named"
# What a verdict that names a rank may call its fault.
CAUSES = dict.fromkeys([*DEATHS, "raise"], {"crashed"}) | {
    "stop": {"frozen", "rendezvous"},
    "hang": {"absent", "rendezvous", "link", "frozen"},
    "quit": {"absent", "rendezvous"},
    "nan": {"nan"},
    "stall": {"link"},
    "mismatch": {"mismatch"},
}


@dataclass
class Strike:
    fault: Fault
    attempt: int
    # Whether the job had been started before.
    is_restart: bool
    in_company: bool = False
    outcome: str = NAMELESS

    @property
    def moment(self):
        if self.fault.point in ("start", "rendezvous"):
            return "restart" if self.is_restart else "start-up"
        return {"term": "being stopped", "exit": "shutdown"}.get(self.fault.point, self.fault.point)


def lacks_a_majority(incident, fault, job):
    """Slow ranks can be ended before they reach a mismatch. The rank is then only a suspect."""
    agreeing = re.search(r"but ranks (\S+) called", incident["summary"])
    if not agreeing or incident["suspect_ranks"] != [fault.rank]:
        return False
    spans = ([*map(int, span.split("-"))] for span in agreeing[1].split(","))
    return 2 * sum(span[-1] - span[0] + 1 for span in spans) <= job.ranks


def must_be_named(fault, job):
    """Whether docs/concepts/verdicts.md promises a name for this fault, if it comes alone."""
    if fault.kind in (*DEATHS, "raise", "stop", "nan", "stall"):
        return True
    if fault.kind == "mismatch":
        return job.ranks > 2
    is_last = job.pytorch and fault.point == "exit"
    return fault.kind in ("hang", "quit") and fault.point in ("step", "checkpoint") or is_last


def may_be_named(incident, strikes, job):
    """The ranks whose fault fits the verdict. A stalled link has two ends."""
    fitting = [it.fault for it in strikes if incident["cause"] in CAUSES.get(it.fault.kind, ())]
    ranks = {fault.rank for fault in fitting}
    if incident["cause"] == "link":
        ranks |= {(fault.rank + 1) % job.ranks for fault in fitting}
    return ranks


def judge(job, report, strikes):
    """Sets each strike's outcome, and yields what is wrong with the report."""
    for attempt in range(1, report["attempts"] + 1):
        # What strikes a rank that is being stopped comes after the verdict.
        causes = [it for it in strikes if it.attempt == attempt and it.fault.point != "term"]
        incidents = [it for it in report["incidents"] if it["attempt"] == attempt]
        if len(incidents) > 1 or not incidents and attempt < report["attempts"]:
            yield f"attempt {attempt} has {len(incidents)} incidents"
        for incident in incidents:
            said = f"attempt {attempt}, {incident['cause']}: {incident['summary']}"
            if not causes:
                yield f"no fault had struck {said}"
            if (
                incident["cause"] == "preempted"
                and causes
                and causes[0].fault.kind == "launcher-term"
            ):
                continue
            named = set(incident["culprit_ranks"])
            innocent = named - may_be_named(incident, causes, job)
            if innocent:
                yield f"ranks {sorted(innocent)} are wrongly named for {causes} in {said}"
            for strike in causes:
                strike.in_company = len(causes) > 1
                strike.outcome = (
                    WRONG if innocent else RIGHT if strike.fault.rank in named else NAMELESS
                )
            is_due = len(causes) == 1 and must_be_named(causes[0].fault, job)
            if is_due and not named and not lacks_a_majority(incident, causes[0].fault, job):
                yield f"nobody is named for {causes[0].fault} in {said}"


def final_weights(folder):
    """Those of every checkpoint of the last step. A rank that died as it wrote has an older one."""
    saved = [json.loads(path.read_text()) for path in folder.glob("checkpoints/*.json")]
    return {tuple(it["weights"]) for it in saved if it["step"] == STEPS}


def leftovers(run, ledger, temporary):
    """Yields what is left of a launch, given the events and details of the saboteur's ledger."""
    yield from (f"process {pid} is left" for pid in run.processes())
    tables = [path for name in ("tcp", "tcp6") if (path := Path("/proc/net", name)).exists()]
    sockets = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    ports = {fields[9]: int(fields[1].split(":")[1], 16) for fields in sockets}
    for event, detail in sorted(set(ledger)):
        if event == "socket" and detail in ports:
            yield f"port {ports[detail]} is left"
        # The launch's own folder is the first below /dev/shm.
        if event == "folder" and (shared := Path(*Path(detail).parts[:4])).exists():
            yield f"{shared} is left"
        if event == "overlap":
            yield "an attempt began while a process of the last one lived"
    yield from (f"{path} is left" for path in temporary.glob("rankwarden*"))
