"""Rescue between real pods, each with a rescue folder of its own."""

import sys
from functools import partial

from jobs import Job, demo, kill_rank, pod_spec, trainer, with_python
from support.paths import JOBS
from support.rescue import digests, events, launch, resumed
from support.run import Run
from support.waiting import wait_for

ARGUMENTS = ["--steps=300", "--gate=3"]


def protected_job(folder):
    resource = with_python(demo("rescued", spares=1))
    command = ["python", str(JOBS / "protected.py"), *ARGUMENTS, "--step-seconds=0.5"]
    trainer(resource).update(command=command, workingDir="/notes")
    trainer(resource)["volumeMounts"].append({"name": "notes", "mountPath": "/notes"})
    pod_spec(resource)["volumes"].append({"name": "notes", "hostPath": {"path": str(folder)}})
    return Job.of(resource, "privileged")


def test_a_spare_gets_the_state_of_a_lost_pod_and_planned_stops_lose_no_step(tmp_path):
    def finished(attempt):
        return [it["step"] for it in events(tmp_path, "finished") if it["attempt"] == attempt]

    job = protected_job(tmp_path)
    wait_for(lambda: len(finished(1)) > 3 and job.status().get("readySpares"), "steps and a spare")
    kill_rank("rescued-1", 1)
    job.kubectl("delete", "pod", "rescued-1", "--force")
    wait_for(lambda: len(finished(2)) > 1, "the second attempt to train")
    assert job.holder(1)[0] == "rescued-s0"
    step = resumed(tmp_path)[1]
    # The lost rank may have been about to save something, so its last step can run again.
    assert step >= max(finished(1)) - 1 and f"Step {step} was rescued" in job.until_event("Rescued")
    rescue = job.status()["incidents"][0]["rescue"]
    assert rescue["step"] == step and rescue["stepsLost"] <= 1

    job.kubectl("annotate", f"nccljob/{job.name}", "rankwarden.dev/restart=once")
    wait_for(lambda: finished(3), "the third attempt to train")
    assert resumed(tmp_path)[2] >= max(finished(2))

    wait_for(lambda: len(finished(3)) > 2 and job.status().get("readySpares"), "steps and a spare")
    job.kubectl("delete", "pod", job.holder(1)[0], "--wait=false")
    wait_for(lambda: finished(4), "the fourth attempt to train")
    assert resumed(tmp_path)[3] >= max(finished(3))
    (tmp_path / "open").touch()
    job.until("Succeeded", 4)
    job.delete()

    options = {"forks": True, "PYTHON_EXEC": sys.executable, "OMP_NUM_THREADS": "1"}
    healthy = launch(partial(Run, tmp_path / "healthy"), 2, *ARGUMENTS, **options).finish()
    assert digests(tmp_path) == digests(healthy.folder)
