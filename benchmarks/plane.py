"""A real control plane and operator on loopback, for jobs whose nodes and kubelets are played."""

import contextlib
import json
import os
import resource
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests/cluster"))
from api import Api
from operators import HOST, NAMESPACE, Operator, authority, install, trust  # noqa: F401
from support.paths import ROOT
from support.system import stat_fields
from support.waiting import wait_for

TOOLS = Path(os.environ.get("RANKWARDEN_TOOLS", f"/var/tmp/rankwarden-tools-{os.getuid()}"))
# The operator renews or reads these on a timer, whatever its jobs do.
UPKEEP = {"leases", "secrets", "mutatingwebhookconfigurations"}
# The API server logs each call of the operator, and no other.
AUDIT = {
    "apiVersion": "audit.k8s.io/v1",
    "kind": "Policy",
    "omitStages": ["RequestReceived", "ResponseStarted"],
    "rules": [{"level": "Metadata", "users": [f"system:serviceaccount:{NAMESPACE}:rankwarden"]}],
}


@contextlib.contextmanager
def plane(binary):
    os.environ["PATH"] = f"{TOOLS}/kubernetes/bin:{os.environ['PATH']}"
    os.environ["RANKWARDEN_BINARY"] = str(Path(binary).resolve())
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    script = ROOT / "tests/cluster/control-plane.sh"
    with tempfile.TemporaryDirectory(prefix="rankwarden-bench.") as name:
        folder = Path(name)
        (folder / "audit.json").write_text(json.dumps(AUDIT))
        flags = f"--audit-policy-file={folder}/audit.json --audit-log-path={folder}/audit.log"
        env = os.environ | {"APISERVER_ARGS": flags, "CONTROLLERS": "serviceaccount"}
        subprocess.run([script, "up", folder], check=True, env=env, stdout=subprocess.DEVNULL)
        try:
            it = Plane(folder)
            try:
                yield it
            finally:
                it.operator.kill()
        finally:
            subprocess.run([script, "down", folder], check=True)


class Plane:
    def __init__(self, folder):
        self.folder, self.local, self.nodes = folder, threading.local(), 0
        install(self.api, {"replicas": 0})
        self.operator = Operator(self.api, folder / "operator", {}).start()
        self.audit, self.unread = (folder / "audit.log").open("rb"), b""
        wait_for(lambda: self.calls()["list nccljobs"], "the operator to lead")

    @property
    def api(self):
        """Each thread has its own."""
        if not hasattr(self.local, "api"):
            self.local.api = Api(self.folder)
        return self.local.api

    def each(self, action, items):
        with ThreadPoolExecutor(8) as pool:
            return list(pool.map(action, items))

    def create(self, name, replicas, **spec):
        """A job that no scheduler will place."""
        trainer = {"name": "trainer", "image": "trainer:1", "command": ["train"]}
        template = {"spec": {"schedulerName": "played", "containers": [trainer]}}
        job = {"apiVersion": "rankwarden.dev/v1alpha1", "kind": "NcclJob"}
        spec |= {"replicas": replicas, "template": template}
        self.api.create("nccljobs", job | {"metadata": {"name": name}, "spec": spec}, "default")

    def run_pod(self, name, slot):
        """Runs a pod on the node `nSLOT`, once the operator has made it. Returns the pod."""
        api = self.api
        pod = wait_for(lambda: api.get("pods", name, "default"), f"pod {name}")
        binding = {"metadata": {"name": name}, "target": {"name": f"n{slot}"}}
        api.call("POST", "pods", f"{name}/binding", "default", binding)
        status = {"phase": "Running", "podIP": f"10.9.{slot // 250}.{slot % 250 + 1}"}
        api.patch("pods", f"{name}/status", {"status": status}, "default")
        return pod

    def add_nodes(self, count):
        status = {"conditions": [{"type": "Ready", "status": "True"}]}
        node = lambda n: self.api.create("nodes", {"metadata": {"name": f"n{n}"}, "status": status})
        self.each(node, range(self.nodes, count))
        self.nodes = max(self.nodes, count)

    def status(self, name):
        return self.api.get("nccljobs", name, "default").get("status", {})

    def when(self, name, condition, what):
        """Waits for a status that meets the condition, and returns it with the time."""
        status = wait_for(lambda: condition(it := self.status(name)) and it, what)
        return status, time.time()

    def calls(self):
        """The operator's calls since this was last asked, without watches and upkeep."""
        calls = Counter()
        # The API server may be in the middle of the last line.
        *lines, self.unread = (self.unread + self.audit.read()).split(b"\n")
        for entry in map(json.loads, lines):
            about = entry.get("objectRef", {})
            kind = "/".join(filter(None, [about.get("resource"), about.get("subresource")]))
            if entry["verb"] != "watch" and kind not in UPKEEP:
                calls[f"{entry['verb']} {kind}"] += 1
        return calls


def listed(calls, share=1):
    return ", ".join(f"{n / share:.4g} {call}" for call, n in sorted(calls.items())) or "none"


def cpu_seconds(process):
    fields = stat_fields(process.pid)
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def peak_megabytes(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e6
