"""A Kubernetes API server, as its administrator. Polling with kubectl would take a core."""

import http.client
import json
import os
import re
import ssl
import subprocess
from pathlib import Path
from urllib.parse import quote

GROUPS = {
    "incidents": "apis/rankwarden.dev/v1alpha1",
    "nccljobs": "apis/rankwarden.dev/v1alpha1",
    "nodequarantines": "apis/rankwarden.dev/v1alpha1",
    "watchedjobs": "apis/rankwarden.dev/v1alpha1",
    "storageclasses": "apis/storage.k8s.io/v1",
    "jobs": "apis/batch/v1",
    "statefulsets": "apis/apps/v1",
    "customresourcedefinitions": "apis/apiextensions.k8s.io/v1",
    "mutatingwebhookconfigurations": "apis/admissionregistration.k8s.io/v1",
    "leases": "apis/coordination.k8s.io/v1",
    "endpointslices": "apis/discovery.k8s.io/v1",
}
TAINT = "rankwarden.dev/quarantined"


def objects(text):
    """Those that kubectl has printed as JSON, one after another or in lists."""
    printed = json.loads("[" + text.replace("\n}\n{", "},{") + "]")
    return [item for it in printed for item in it.get("items", [it])]


def node_quarantine(node, **spec):
    kind = {"apiVersion": "rankwarden.dev/v1alpha1", "kind": "NodeQuarantine"}
    return kind | {"metadata": {"name": node}, "spec": {"reason": "A loud fan."} | spec}


class Api:
    def __init__(self, folder):
        """`folder` is control-plane.sh's."""
        self.folder = Path(folder)
        self.kubeconfig = self.folder / "admin.kubeconfig"
        self.port = int(re.findall(r"server: .*:(\d+)", self.kubeconfig.read_text())[0])
        self.tls = ssl.create_default_context(cafile=self.folder / "ca.crt")
        self.token = (self.folder / "admin.header").read_text().split()[-1]
        self.connection = None

    def connect(self):
        return http.client.HTTPSConnection("127.0.0.1", self.port, context=self.tls)

    def call(self, method, kind, name="", namespace=None, body=None, query=""):
        """`kind` is a plural, after any GROUP/VERSION/. Returns None for what is not there."""
        scope = f"/namespaces/{namespace}" if namespace else ""
        group, _, kind = kind.rpartition("/")
        prefix = f"apis/{group}" if group else GROUPS.get(kind, "api/v1")
        path = f"/{prefix}{scope}/{kind}/{name}".rstrip("/")
        form = "merge-patch+json" if method == "PATCH" else "json"
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": f"application/{form}"}
        for last in (False, True):
            self.connection = self.connection or self.connect()
            try:
                self.connection.request(
                    method, f"{path}?{query}", body and json.dumps(body), headers
                )
                response = self.connection.getresponse()
                break
            except OSError:  # the server closes a connection that is idle
                self.connection = None
                assert not last
        text = response.read().decode()
        if response.status == 404:
            return None
        if response.status >= 400:
            raise RuntimeError(text)
        return text if name.endswith("/log") else json.loads(text)

    def get(self, kind, name, namespace=None):
        return self.call("GET", kind, name, namespace)

    def list(self, kind, namespace=None, labels=""):
        items = self.call("GET", kind, "", namespace, query=f"labelSelector={quote(labels)}")[
            "items"
        ]
        return {item["metadata"]["name"]: item for item in items}

    def create(self, kind, body, namespace=None):
        return self.call("POST", kind, "", namespace, body)

    def patch(self, kind, name, body, namespace=None):
        return self.call("PATCH", kind, name, namespace, body)

    def delete(self, kind, name, namespace=None, query=""):
        return self.call("DELETE", kind, name, namespace, query=query)

    def token_for(self, account, namespace, **spec):
        made = self.call("POST", "serviceaccounts", f"{account}/token", namespace, {"spec": spec})
        return made["status"]["token"]

    def agent_token(self, pod):
        """As the kubelet would mount it for the pod's agent."""
        metadata = pod["metadata"]
        bound = {"kind": "Pod", "apiVersion": "v1"} | {it: metadata[it] for it in ("name", "uid")}
        spec = {"audiences": ["rankwarden.dev"], "boundObjectRef": bound}
        return self.token_for("default", metadata["namespace"], **spec)

    def kubeconfig_for(self, token, namespaces, port=None):
        """`namespaces` gives that of each context, by its name. The first is the current one."""
        server = f"https://127.0.0.1:{port or self.port}"
        cluster = {"server": server, "certificate-authority": str(self.folder / "ca.crt")}
        contexts = [
            {"name": name, "context": {"cluster": "it", "user": "it", "namespace": namespace}}
            for name, namespace in namespaces.items()
        ]
        kubeconfig = {
            "current-context": contexts[0]["name"],
            "contexts": contexts,
            "clusters": [{"name": "it", "cluster": cluster}],
            "users": [{"name": "it", "user": {"token": token}}],
        }
        return json.dumps(kubeconfig)

    def events(self, name, namespace="default"):
        """The reasons and messages of the operator's Events about an object, oldest first."""
        ours = [
            event
            for event in self.list("events", namespace).values()
            if (event["involvedObject"]["name"], event["reportingComponent"])
            == (name, "rankwarden")
        ]
        return [
            (it["reason"], it["message"]) for it in sorted(ours, key=lambda it: it["eventTime"])
        ]

    def taints(self, node):
        return [taint["key"] for taint in self.get("nodes", node)["spec"].get("taints", [])]

    def quarantine(self, node):
        """The status of the node's quarantine, if it has both."""
        return (self.get("nodequarantines", node) or {}).get("status", {})

    def run(self, *command, input=None, text=True):
        env = os.environ | {"KUBECONFIG": str(self.kubeconfig)}
        done = subprocess.run(
            list(map(str, command)), input=input, text=text, capture_output=True, env=env
        )
        if done.returncode:
            raise RuntimeError(done.stderr)
        return done.stdout

    def kubectl(self, *args, **options):
        return self.run("kubectl", *args, **options)
