"""Jobs for the real controllers."""

from controllers import workloads

from jobs import FOREVER, Watched, demo, trainer, with_python
from support.paths import JOBS
from support.waiting import wait_for


def submit(job, *flags, labels, on_template=(), resources=None, **spec):
    resource = demo(job.name, *(flags or FOREVER), **spec)
    resource["metadata"]["labels"] = labels
    resource["spec"]["template"]["metadata"] = {"labels": dict(on_template)}
    trainer(resource)["resources"] = resources
    return job.apply(resource)


def uid(job):
    (workload,) = wait_for(lambda: workloads(job), "the Workload")
    return workload["metadata"]["uid"]


def python_pod(folder, mode, rank, master, resources=None):
    """The template of a pod with one of two ranks, which obeys the orders in `folder`."""
    resource = demo("unused")
    variables = f"RANK={rank} WORLD_SIZE=2 MASTER_ADDR={master} MASTER_PORT=29500"
    script = f"export {variables}; exec python {JOBS}/obeys.py gloo /checkpoints"
    trainer(resource).update(command=["/bin/sh", "-c", script], args=[], resources=resources)
    template = with_python(resource)["spec"]["template"]
    template["spec"]["volumes"][0] = {"name": "checkpoints", "hostPath": {"path": str(folder)}}
    template["spec"]["terminationGracePeriodSeconds"] = 2
    annotations = {"rankwarden.dev/stall-timeout": "6s"}
    template["metadata"] = {"labels": {"rankwarden.dev/watch": mode}, "annotations": annotations}
    return template


def job_set(name, folder, mode, labels=None, resources=None, jobs=(), of_job=(), **spec):
    """A JobSet that trains. `labels` is called with its namespace."""
    job = Watched(f"{name}-jobset", name, "privileged")
    template = python_pod(folder, mode, "$JOB_COMPLETION_INDEX", f"{name}-w-0-0.{name}", resources)
    template["spec"]["restartPolicy"] = "Never"
    child = {"completions": 2, "parallelism": 2, "backoffLimit": 0, "template": template}
    spec["replicatedJobs"] = [{"name": "w", "template": {"spec": child | dict(of_job)}}, *jobs]
    metadata = {"name": name, "labels": labels and labels(job.namespace)}
    head = {"apiVersion": "jobset.x-k8s.io/v1alpha2", "kind": "JobSet", "metadata": metadata}
    return until_training(job.apply(head | {"spec": spec}), 1)


def trainers(job):
    pods = job.pods("rankwarden.dev/watch").items()
    is_live = lambda it: "deletionTimestamp" not in it["metadata"]
    return {name: it for name, it in pods if it["status"]["phase"] == "Running" and is_live(it)}


def until_training(job, attempt):
    job.until("Running", attempt, "Watching Gloo")
    wait_for(lambda: sum("PYTHONPATH" in job.log(it) for it in trainers(job)) == 2, "the ranks")
    return job
