"""Rescue between real pods, each with a rescue folder of its own."""

from jobs import REAL, Job, demo, kill_rank, pod_spec, trainer, with_python
from support.paths import JOBS
from support.rescue import digests, events, resumed
from support.waiting import wait_for

ARGUMENTS = ["--steps=300", "--gate=3", "--workers=1"]


def protected_job(name, folder, *arguments, **spec):
    resource = with_python(demo(name, **spec))
    command = ["python", str(JOBS / "protected.py"), *ARGUMENTS, *arguments]
    trainer(resource).update(command=command, workingDir="/notes")
    trainer(resource)["volumeMounts"].append({"name": "notes", "mountPath": "/notes"})
    pod_spec(resource)["volumes"].append({"name": "notes", "hostPath": {"path": str(folder)}})
    return Job.of(resource, "privileged")


def test_a_spare_gets_the_state_of_a_lost_pod_and_planned_stops_lose_no_step(tmp_path):
    def finished(attempt):
        return [it["step"] for it in events(tmp_path, "finished") if it["attempt"] == attempt]

    def is_ready(attempt):
        return len(finished(attempt)) > 2 and job.status().get("readySpares")

    def steps_lost(attempt):
        """Returns the attempt that trains next, and the finished steps that it repeats."""
        later = lambda: [it for it in events(tmp_path, "finished") if it["attempt"] > attempt]
        first = wait_for(later, f"an attempt after {attempt} to train")[0]
        return first["attempt"], max(finished(attempt)) - (first["step"] - 1)

    job = protected_job("rescued", tmp_path, "--step-seconds=0.5", spares=1)
    wait_for(lambda: is_ready(1), "steps and a spare")
    kill_rank("rescued-1", 1)
    # If this comes late, it ends the second attempt before that has trained.
    REAL.delete("pods", "rescued-1", job.namespace, "gracePeriodSeconds=0")
    attempt, lost = steps_lost(1)
    step = resumed(tmp_path)[-1]
    # The lost rank may have been about to save something, so its last step can run again.
    assert (job.holder(1)[0], lost <= 1) == ("rescued-s0", True)
    assert f"Step {step} was rescued" in job.until_event("Rescued")
    rescue = job.status()["rescue"]
    assert rescue["step"] == step and rescue["stepsLost"] <= 1

    wait_for(lambda: len(finished(attempt)) > 2, "steps")
    job.kubectl("annotate", f"nccljob/{job.name}", "rankwarden.dev/restart=once")
    attempt, lost = steps_lost(attempt)
    assert lost <= 0

    wait_for(lambda: is_ready(attempt), "steps and a spare")
    job.kubectl("delete", "pod", job.holder(1)[0], "--wait=false")
    attempt, lost = steps_lost(attempt)
    assert lost <= 0
    (tmp_path / "open").touch()
    job.until("Succeeded", attempt)
    job.delete()

    # This runs in pods too, because the machine's environment can select other BLAS kernels.
    reference = tmp_path / "reference"
    reference.mkdir()
    (reference / "open").touch()
    job = protected_job("not-rescued", reference)
    job.until("Succeeded", 1)
    job.delete()
    assert digests(tmp_path) == digests(reference)
