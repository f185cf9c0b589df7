"""An NcclJob in a namespace of its own."""

import json
import os
import signal
import subprocess
import sys
import uuid
from functools import cache

from api import Api, objects
from operators import NAMESPACE
from support.paths import ROOT
from support.system import environments, read, stat_fields
from support.waiting import wait_for

# The cluster with real nodes.
REAL = Api(os.path.dirname(os.environ["KUBECONFIG"]))
kubectl = REAL.kubectl
FOREVER = ("--steps=100000000", "--step-time=20ms")


@cache
def _example(name):
    return kubectl("create", "--dry-run=client", "-o=json", "-f", ROOT / "examples" / name)


def example(name):
    """The objects of an example, the job first."""
    items = objects(_example(name))
    for item in items:
        item["metadata"].pop("namespace", None)
    return items


def pod_spec(job):
    return job["spec"]["template"]["spec"]


def trainer(job):
    return pod_spec(job)["containers"][0]


def demo(name, *flags, **spec):
    """The demo's trainer, in two pods unless `spec` says otherwise."""
    (resource,) = example("demo.yaml")
    resource["metadata"] = {"name": name}
    resource["spec"].update({"replicas": 2, "ranksPerPod": 1} | spec)
    del pod_spec(resource)["topologySpreadConstraints"]
    trainer(resource)["command"] = ["rankwarden", "demo-trainer", "--checkpoints=/checkpoints"]
    trainer(resource)["args"] = list(flags)
    return resource


def with_python(resource):
    """No registry is in reach, so this machine's Python and PyTorch stand in for an image."""
    trainer(resource)["image"] = "busybox:test"
    trainer(resource)["env"] = [
        *trainer(resource).get("env", []),
        {"name": "PATH", "value": f"{sys.prefix}/bin"},
        {"name": "USER", "value": "root"},
        {"name": "OMP_NUM_THREADS", "value": "1"},
    ]
    pod_spec(resource).pop("securityContext", None)
    folders = [sys.prefix, str(ROOT / "tests/data/jobs"), "/usr", "/lib", "/lib64"]
    for number, path in enumerate(filter(os.path.exists, folders)):
        name = {"name": f"host-{number}"}
        trainer(resource)["volumeMounts"].append(name | {"mountPath": path, "readOnly": True})
        pod_spec(resource)["volumes"].append(name | {"hostPath": {"path": path}})
    return resource


def leader():
    return REAL.get("leases", "rankwarden", NAMESPACE)["spec"].get("holderIdentity")


def causes(status):
    return [(it["cause"], it.get("culpritRanks")) for it in status.get("incidents", [])]


def condition(status, name):
    return next((it for it in status.get("conditions", []) if it["type"] == name), {})


class Job:
    # Those that this process has made on the real nodes.
    real_namespaces = []

    def __init__(self, name, level="restricted", api=REAL, wait=wait_for):
        self.name, self.namespace = name, f"test-{uuid.uuid4().hex[:8]}"
        self.api, self.wait = api, wait
        labels = {"pod-security.kubernetes.io/enforce": level}
        api.create("namespaces", {"metadata": {"name": self.namespace, "labels": labels}})
        self.real_namespaces += [self.namespace] if api is REAL else []
        wait_for(lambda: api.get("serviceaccounts", "default", self.namespace))

    @classmethod
    def of(cls, resource, *args, **options):
        job = cls(resource["metadata"]["name"], *args, **options)
        job.api.create("nccljobs", resource, job.namespace)
        return job

    @classmethod
    def beside(cls, other, name):
        """Another job in the same namespace."""
        job = cls.__new__(cls)
        job.name, job.namespace, job.api, job.wait = name, other.namespace, other.api, other.wait
        return job

    def kubectl(self, *args, **options):
        return self.api.kubectl("--namespace", self.namespace, *args, **options)

    def apply(self, *objects):
        self.kubectl("apply", "-f", "-", input="".join(map(json.dumps, objects)))
        return self

    def edit(self, **spec):
        self.api.patch("nccljobs", self.name, {"spec": spec}, self.namespace)

    def get(self):
        return self.api.get("nccljobs", self.name, self.namespace)

    def status(self):
        return self.get().get("status", {})

    def until(self, phase, attempt=None, message=""):
        def reached():
            status = self.status()
            here = status.get("phase") == phase and attempt in (None, status["attempt"])
            assert here or status.get("phase") not in ("Succeeded", "Failed"), status
            return here and message in status["message"] and status

        try:
            return self.wait(reached, f"{phase} {attempt} {message}")
        except AssertionError:
            print(self.kubectl("describe", "nccljobs,watchedjobs,pods"))
            if self.api is REAL:
                every = ["--all-containers", "--prefix", "--ignore-errors", "--tail=30"]
                print(self.kubectl("logs", "-l", "!none", *every))
                print(kubectl("logs", "-n", NAMESPACE, "-l", "app.kubernetes.io/name", *every))
            raise

    def events(self):
        return self.api.events(self.name, self.namespace)

    def until_event(self, reason):
        """The message of the latest Event with this reason."""
        return self.wait(lambda: dict(self.events()).get(reason), f"the Event {reason}")

    def until_condition(self, name, reason):
        return self.wait(
            lambda: (it := condition(self.status(), name)).get("reason") == reason and it, reason
        )

    def columns(self):
        """What `kubectl get nccljob` shows, without the name and the age."""
        header, row = self.kubectl("get", "nccljob").splitlines()
        assert header.split() == ["NAME", "PHASE", "ATTEMPT", "LAST", "CAUSE", "CULPRIT", "AGE"]
        return row.split()[1:-1]

    def pods(self, labels=""):
        return self.api.list("pods", self.namespace, labels)

    def holder(self, slot):
        """The name and the node of the slot's pod."""
        pods = self.pods(f"rankwarden.dev/slot={slot}").values()
        (pod,) = (pod for pod in pods if "deletionTimestamp" not in pod["metadata"])
        return pod["metadata"]["name"], pod["spec"].get("nodeName")

    def uids(self):
        return {name: pod["metadata"]["uid"] for name, pod in self.pods().items()}

    def log(self, pod):
        # The ranks can run before the kubelet has told the API server so.
        wait_for(lambda: self.pods()[pod]["status"]["phase"] != "Pending")
        return self.api.call("GET", "pods", f"{pod}/log", self.namespace, query="container=trainer")

    def until_logged(self, pod, text):
        wait_for(lambda: text in self.log(pod), f"{pod} to log {text}")

    def trains_on(self, checkpoints=2):
        """Waits for the demo's trainer to get this much further."""
        pod, _ = self.holder(0)
        logged = self.log(pod).count(" loss ")
        wait_for(lambda: self.log(pod).count(" loss ") >= logged + checkpoints, "more steps")

    def delete(self):
        self.api.delete("nccljobs", self.name, self.namespace)
        self.wait(lambda: not self.pods(), "the pods to go")


class Watched(Job):
    """The WatchedJob that the operator makes for the pods of `owner`."""

    def __init__(self, name, owner, *args, **options):
        super().__init__(name, *args, **options)
        self.owner = owner

    def get(self):
        return self.api.get("watchedjobs", self.name, self.namespace) or {}

    def events(self):
        return self.api.events(self.owner, self.namespace)

    def until_incident(self, number):
        def latest():
            return [it for it in self.status().get("incidents", []) if it["number"] == number]

        return self.wait(latest, f"incident {number}")[0]

    def relabel(self, mode):
        self.kubectl("label", "pods", "--all", "--overwrite", f"rankwarden.dev/watch={mode}")


def processes(pod):
    """The sandbox sees those of all its containers. Jobs that run at once have different names."""
    return {pid: env for pid, env in environments().items() if env.get("HOSTNAME") == pod}


def rank_process(pod, rank):
    """A rank is its reaper's child, and may have children of its own."""
    pids = {pid for pid, env in processes(pod).items() if env.get("RANK") == str(rank)}
    (pid,) = (pid for pid in pids if parent(pid) in pids and parent(parent(pid)) not in pids)
    return pid


def kill_rank(pod, rank):
    os.kill(rank_process(pod, rank), signal.SIGKILL)


def container_process(pod, subcommand):
    """The first process of the container that runs this subcommand of rankwarden."""
    pids = {pid for pid in processes(pod) if read(pid, "cmdline").split("\0")[1:2] == [subcommand]}
    # A child has its parent's command line until it starts its own program.
    (pid,) = (pid for pid in pids if parent(pid) not in {None, *pids})
    return pid


def firewall(pod, *rules):
    """Replaces what is dropped on its way into or out of the pod's own network namespace."""
    chain = "chain {0} {{ type filter hook {0} priority 0; {1} }}\n"
    drops = "".join(f"{rule} drop; " for rule in rules)
    table = f"table inet test {{\n{chain.format('input', drops)}{chain.format('output', drops)}}}\n"
    enter = ["nsenter", "--net", "--target", str(container_process(pod, "launch"))]
    subprocess.run(
        [*enter, "nft", "-f", "-"], input=f"flush ruleset\n{table}", text=True, check=True
    )


def parent(pid):
    fields = stat_fields(pid)
    return int(fields[1]) if fields else None
