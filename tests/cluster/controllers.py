"""The real Kueue, JobSet and LeaderWorkerSet controllers, as processes beside the cluster.

`tests/run controllers` stages each one's binary and manifests in the folder CONTROLLERS_DIR.
"""

import base64
import json
import os
import subprocess
from pathlib import Path

from api import objects
from jobs import REAL, kubectl
from support.system import free_port
from support.waiting import wait_for

KUEUE = "kueue.x-k8s.io/"
KUEUE_API = f"{KUEUE}v1beta2/"
FRAMEWORKS = ["batch/job", "jobset.x-k8s.io/jobset", "pod"]
# Kueue looks for a certificate at a fixed path, even if it serves no metrics.
OWN_ETC = "mount -t tmpfs none /etc; mkdir -p /etc/kueue/metrics; ln -s $0 /etc/kueue/metrics/certs"
WITH_OWN_ETC = ["unshare", "--mount", "sh", "-ec", f'{OWN_ETC}; exec "$@"']
# Of each controller: its configuration's version and settings, and the webhooks to install.
CONTROLLERS = {
    "jobset": ("config.jobset.x-k8s.io/v1alpha1", {}, ["jobsets"]),
    "lws": ("config.lws.x-k8s.io/v1alpha1", {}, ["leaderworkersets", "pods"]),
    "kueue": (
        "config.kueue.x-k8s.io/v1beta2",
        {
            "integrations": {"frameworks": FRAMEWORKS},
            "featureGates": {"VisibilityOnDemand": False},
        },
        ["jobs", "jobsets", "pods", "workloads", "clusterqueues"],
    ),
}


def start_all():
    folder = REAL.folder / "controllers"
    if (folder / "started").exists():
        return
    folder.mkdir()
    keys = ["-newkey", "rsa:2048", "-nodes", "-keyout", folder / "tls.key"]
    name = ["-subj", "/CN=webhooks", "-addext", "subjectAltName=IP:127.0.0.1"]
    REAL.run("openssl", "req", "-x509", *keys, *name, "-out", folder / "tls.crt")
    for controller in CONTROLLERS:
        start(controller, folder)
    (folder / "started").touch()


def start(name, folder):
    source, port, health = Path(os.environ["CONTROLLERS_DIR"]) / name, free_port(), free_port()
    version, settings, resources = CONTROLLERS[name]
    crds = kubectl("apply", "--server-side", "-o=name", "-f", source / "crds").split()
    served = lambda: set(kubectl("api-resources", "-o=name").split())
    wait_for(lambda: {it.partition("/")[2] for it in crds} <= served(), "the CRDs")
    config = {
        "apiVersion": version,
        "kind": "Configuration",
        "health": {"healthProbeBindAddress": f"127.0.0.1:{health}"},
        "metrics": {"bindAddress": "0"},
        "webhook": {"host": "127.0.0.1", "port": port, "certDir": str(folder)},
        "leaderElection": {"leaderElect": False},
        "internalCertManagement": {"enable": False},
    }
    (folder / f"{name}.yaml").write_text(json.dumps(config | settings))
    with (folder / f"{name}.log").open("w") as log:
        command = [*WITH_OWN_ETC, folder, source / "manager", f"--config={folder / name}.yaml"]
        process = subprocess.Popen(command, stdout=log, stderr=log, stdin=subprocess.DEVNULL)

    def is_ready():
        assert process.poll() is None, (folder / f"{name}.log").read_text()
        ask = ["curl", "--silent", "--fail", f"http://127.0.0.1:{health}/readyz"]
        return subprocess.run(ask, capture_output=True).returncode == 0

    wait_for(is_ready, name)
    authority = base64.b64encode((folder / "tls.crt").read_bytes()).decode()
    manifests = kubectl("create", "--dry-run=client", "-o=json", "-f", source / "webhooks.yaml")
    for it in objects(manifests):
        it["metadata"] = {"name": name}
        hooks = [hook for hook in it["webhooks"] if hook["rules"][0]["resources"][0] in resources]
        for hook in hooks:
            url = f"https://127.0.0.1:{port}{hook['clientConfig']['service']['path']}"
            hook["clientConfig"] = {"url": url, "caBundle": authority}
        kubectl("create", "-f", "-", input=json.dumps(it | {"webhooks": hooks}))


def make(kind, name, namespace=None, **body):
    head = {"apiVersion": KUEUE_API.rstrip("/"), "kind": kind, "metadata": {"name": name}}
    scope = ["--namespace", namespace] if namespace else []
    kubectl("apply", "--server-side", *scope, "-f", "-", input=json.dumps(head | body))


def queue(namespace, pods, by_topology=False):
    """Makes the LocalQueue `q`, with a quota of its own. Returns the labels that name it."""
    flavor = "by-host" if by_topology else "plain"
    make("Topology", "hosts", spec={"levels": [{"nodeLabel": "kubernetes.io/hostname"}]})
    hosts = {"nodeLabels": {"kubernetes.io/os": "linux"}, "topologyName": "hosts"}
    make("ResourceFlavor", flavor, spec=hosts if by_topology else {})
    quotas = {"pods": pods, "nvidia.com/gpu": 8}
    resources = [{"name": name, "nominalQuota": quota} for name, quota in quotas.items()]
    group = {
        "coveredResources": list(quotas),
        "flavors": [{"name": flavor, "resources": resources}],
    }
    spec = {"namespaceSelector": {}, "preemption": {"withinClusterQueue": "LowerPriority"}}
    make("ClusterQueue", namespace, spec=spec | {"resourceGroups": [group]})
    make("LocalQueue", "q", namespace, spec={"clusterQueue": namespace})
    make("WorkloadPriorityClass", "high", value=1000)
    return {f"{KUEUE}queue-name": "q"}


def workloads(job):
    """The Workloads in the job's namespace whose names have the job's."""
    name = getattr(job, "owner", job.name)
    every = REAL.list(f"{KUEUE_API}workloads", job.namespace)
    return [it for key, it in every.items() if name in key]


def edit_workload(job, **spec):
    (workload,) = workloads(job)
    name = workload["metadata"]["name"]
    REAL.patch(f"{KUEUE_API}workloads", name, {"spec": spec}, job.namespace)


def admitted(namespace):
    """How many Workloads hold the quota of the namespace's queue."""
    return REAL.get(f"{KUEUE_API}clusterqueues", namespace)["status"]["reservingWorkloads"]
