"""A spec that cannot work is refused on apply, with a message that says why."""

import json
import re

import pytest

from jobs import REAL, Job, example, kubectl
from support.paths import ROOT

POD = "spec.template.spec"


def changed(path, value):
    (resource,) = example("demo.yaml")
    *parents, last = (int(part) if part.isdigit() else part for part in path.split("."))
    holder = resource
    for part in parents:
        holder = holder[part]
    holder[last] = value
    return resource


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("metadata.name", "x" * 49, "at most 48 characters"),
        ("spec.replicas", 0, "greater than or equal to 1"),
        ("spec.replicas", 1_000_000, "at most 1048576 ranks"),
        ("spec.ranksPerPod", 0, "greater than or equal to 1"),
        ("spec.recovery", {"maxRestarts": -1}, "greater than or equal to 0"),
        ("spec.recovery", {"mode": "watch"}, '"enforce", "observe"'),
        ("spec.recovery", {"rules": [{"causes": ["oom"], "action": "fail"}]}, '"out-of-memory"'),
        ("spec.recovery", {"rules": [{"action": "fail", "holdFor": "1h"}]}, "the action hold"),
        ("spec.recovery", {"rules": [{"causes": ["straggler"], "action": "fail"}]}, "restart or"),
        ("spec.recovery", {"rules": [{"action": "restart", "slowFor": "1m"}]}, "cause straggler"),
        ("spec.recovery", {"nodeCheck": {"timeout": "soon"}}, "such as 500ms"),
        ("spec.minReplicas", 99, "cannot be greater than replicas"),
        ("spec.resize", {"step": 2}, "resize needs minReplicas"),
        ("spec.spares", -1, "greater than or equal to 0"),
        ("spec.watch", {"stallTimeout": "soon"}, "such as 500ms"),
        ("spec.watch", {"stallTimeout": "0s"}, "above zero"),
        ("spec.watch", {"stallTimeout": "1h", "busyTimeout": "5m"}, "cannot be longer than"),
        ("spec.watch", {"level": "loud"}, '"off", "light", "full"'),
        ("spec.watch", {"stalTimeout": "1m"}, 'unknown field "spec.watch.stalTimeout"'),
        ("spec.template", {}, "at least one container"),
        (f"{POD}.containers", [], "at least one container"),
        (f"{POD}.containers.0.command", [], "the trainer needs a command"),
        (f"{POD}.containers.0.image", "", "needs an image"),
        (f"{POD}.restartPolicy", "Always", "must be Never"),
        (f"{POD}.volumes.0.name", "rankwarden-files", "are reserved"),
    ],
)
def test_a_spec_that_cannot_work_is_refused(path, value, message):
    with pytest.raises(RuntimeError, match=re.escape(message)):
        kubectl("apply", "--dry-run=server", "-f", "-", input=json.dumps(changed(path, value)))


def test_the_shape_of_a_job_cannot_be_changed():
    job = Job("demo").apply(changed(f"{POD}.nodeSelector", {"no": "node"}))
    for patch in [{"replicas": 4}, {"template": {"spec": {"nodeSelector": None}}}]:
        with pytest.raises(RuntimeError, match="cannot be changed"):
            job.kubectl("patch", "nccljob/demo", "--type=merge", "-p", json.dumps({"spec": patch}))
    with pytest.raises(RuntimeError, match="not added or removed"):
        job.edit(minReplicas=1)
    job.delete()


def test_the_crd_is_small_enough_for_kubectl_apply():
    kubectl("apply", "--dry-run=server", "-f", ROOT / "crds")


def test_the_charts_optional_parts_fit_together():
    evidence = {"existingClaim": "disk", "credentialsSecret": "keys", "url": "s3://b/$(HOME)"}
    values = {"tls": {"issuerRef": {"name": "ca"}}, "evidence": evidence, "replicas": 1}
    template = ["helm", "template", "other", ROOT / "charts/rankwarden", "--values=-"]
    parts = REAL.run(*template, input=json.dumps(values)).split("\n---\n")
    # cert-manager is not installed, so its Certificate cannot be shown to the API server.
    (certificate,) = (part for part in parts if "kind: Certificate" in part)
    rest = "\n---\n".join(part for part in parts if part != certificate)
    made = json.loads(kubectl("apply", "--dry-run=server", "-o=json", "-f", "-", input=rest))
    made = {item["kind"]: item for item in made["items"]}
    pod = made["Deployment"]["spec"]["template"]["spec"]
    settings = json.loads(pod["containers"][0]["env"][1]["value"])
    secret = settings["tls"]["secretName"]
    assert f"secretName: {secret}" in certificate and "other-rankwarden.default.svc" in certificate
    assert made["Role"]["rules"][0]["resourceNames"] == [secret]
    assert pod["volumes"][0]["persistentVolumeClaim"] == {"claimName": "disk"}
    assert pod["containers"][0]["envFrom"] == [{"secretRef": {"name": "keys"}}]
    assert settings["evidence"]["url"] == "s3://b/$$(HOME)"
