"""What the chart renders, what its schema lets through, and what its roles allow."""

import json
import shutil

import pytest

from jobs import REAL, Job, kubectl
from operators import CHART, NAMESPACE, RELEASED
from support.waiting import wait_for

ON = {"enabled": True}


def render(values, *flags, chart=CHART):
    command = ["helm", "template", "other", chart, "--namespace", NAMESPACE, "--values=-"]
    return REAL.run(*command, *flags, input=json.dumps(values))


def admitted(values):
    """The objects as the API server would store them. A warning is one from Pod Security."""
    apply = ["apply", "--dry-run=server", "--warnings-as-errors", "-o=json", "-f", "-"]
    items = json.loads(kubectl(*apply, input=render(values)))["items"]
    return {(it["kind"], it["metadata"]["name"].removeprefix("other-")): it for it in items}


def test_an_upgrade_that_reuses_the_released_values_gets_every_new_default(tmp_path):
    # Helm then sees those in place of values.yaml.
    chart = shutil.copytree(CHART, tmp_path / "chart")
    (chart / "values.yaml").write_text(REAL.run("helm", "show", "values", RELEASED))
    monitoring = dict.fromkeys(["podMonitor", "prometheusRule", "dashboards"], ON)
    more = {"networkPolicy": ON, "monitoring": monitoring, "incidentWebhook": {"secretName": "it"}}

    def lines(values, chart):
        # The operator fills in its own settings.
        return [it for it in render(values, chart=chart).splitlines() if "_SETTINGS" not in it]

    for values in [{}, more]:
        assert lines(values, chart) == lines(values, CHART)


def test_the_schema_accepts_what_the_released_chart_took_also_as_a_subchart(tmp_path):
    probe = {"command": ["sleep", 1], "timeout": "1h 30min", "resources": {"limits": {"cpu": 1}}}
    values = {
        "image": {"tag": 123, "pullPolicy": ""},
        "replicas": "3",
        "resources": None,
        "sidecars": {"resources": {"limits": None}, "imagePullSecrets": [{"name": "it"}]},
        "tls": {"issuerRef": {"name": "ca", "group": "example.com"}},
        "quarantine": {"maxNodes": 7, "wait": "2days", "fatalConditions": [], "probe": probe},
        "x-anchors": [1],
    }
    for chart in [RELEASED, CHART]:
        assert "replicas: 3\n" in render(values, chart=chart)

    shutil.copytree(CHART, tmp_path / "charts/rankwarden")
    child = {"name": "rankwarden", "version": "*", "condition": "rankwarden.enabled"}
    parent = {"apiVersion": "v2", "name": "parent", "version": "1.0.0", "dependencies": [child]}
    (tmp_path / "Chart.yaml").write_text(json.dumps(parent))
    values = {
        "global": {"any": 1},
        "rankwarden": values | ON | {"quarantine": {"maxNodes": "2.5%"}},
    }
    assert "replicas: 3\n" in render(values, chart=tmp_path)


def test_the_schema_names_every_value_that_is_wrong():
    values = {
        "replica": 1,
        "leaseSeconds": 2,
        "image": {"pullPolicy": "Seldom"},
        "quarantine": {"reportonly": True, "maxNodes": "150%", "maxWait": "soon"},
        "monitoring": {"podMonitor": {"enabled": "yes"}},
        "incidentWebhook": {"url": "hooks.example.com"},
    }
    with pytest.raises(RuntimeError) as refusal:
        render(values)
    wrong = "replica leaseSeconds pullPolicy reportonly maxNodes maxWait podMonitor url"
    for name in wrong.split():
        assert name in str(refusal.value)


def test_options_reach_the_pods_and_nothing_that_selects_the_operator_selects_a_hook():
    prometheus = [{"namespaceSelector": {"matchLabels": {"name": "monitoring"}}}]
    terms = [{"matchExpressions": [{"key": "gpu", "operator": "DoesNotExist"}]}]
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
    shared = {
        "affinity": {"nodeAffinity": required},
        "imagePullSecrets": [{"name": "registry"}],
        "nodeSelector": {"pool": "system"},
        "priorityClassName": "system-cluster-critical",
        "tolerations": [{"key": "system", "operator": "Exists"}],
    }
    made = admitted(
        shared
        | {
            "podLabels": {"team": "ml", "app.kubernetes.io/name": "rankwarden"},
            "networkPolicy": ON | {"metricsFrom": prometheus},
            "podDisruptionBudget": {"maxUnavailable": 0},
            "probes": {"liveness": {"periodSeconds": 77}},
            "incidentWebhook": {"url": "https://example.com/$(HOME)"},
            "extraEnv": [{"name": "RANKWARDEN_LOG", "value": "debug"}],
            "extraVolumes": [{"name": "key", "secret": {"secretName": "key"}}],
            "extraVolumeMounts": [{"name": "key", "mountPath": "/key"}],
        }
    )
    spec = lambda kind, name="rankwarden": made[kind, name]["spec"]
    operator = spec("Deployment")["template"]
    hooks = {name: it["spec"]["template"] for (kind, name), it in made.items() if kind == "Job"}
    assert hooks.keys() == {"rankwarden-upgrade-crds", "rankwarden-release-nodes"}
    for pod in [operator, *hooks.values()]:
        assert {key: pod["spec"][key] for key in shared} == shared
        assert pod["metadata"]["labels"]["team"] == "ml"

    def selected(labels):
        pods = {"operator": operator} | hooks
        return [it for it in pods if labels.items() <= pods[it]["metadata"]["labels"].items()]

    budget, policy = spec("PodDisruptionBudget"), spec("NetworkPolicy")
    assert selected(spec("Service")["selector"]) == ["operator"]
    assert selected(budget["selector"]["matchLabels"]) == ["operator"]
    assert selected(policy["podSelector"]["matchLabels"]) == ["operator"]
    for name in hooks:
        assert selected(spec("NetworkPolicy", name)["podSelector"]["matchLabels"]) == [name]

    (container,) = operator["spec"]["containers"]
    ports = {it["name"]: it["containerPort"] for it in container["ports"]}
    peers = {rule["ports"][0]["port"]: rule.get("from") for rule in policy["ingress"]}
    assert peers == {ports["sidecars"]: None, ports["metrics"]: prometheus}
    assert (policy["egress"][0], budget["maxUnavailable"]) == ({}, 0)
    assert policy["egress"][1]["to"] == [{"podSelector": policy["podSelector"]}]
    assert container["livenessProbe"]["periodSeconds"] == 77
    assert container["volumeMounts"][-1]["name"] == "key"
    env = {it["name"]: it.get("value") for it in container["env"]}
    assert env["RANKWARDEN_INCIDENT_WEBHOOK"] == "https://example.com/$$(HOME)"
    assert env["RANKWARDEN_LOG"] == "debug"


def test_parts_can_be_turned_off_and_the_webhooks_address_kept_secret():
    made = admitted(
        {
            "hooks": {"upgradeCrds": False, "releaseNodes": False},
            "podDisruptionBudget": {"enabled": False},
            "userRoles": {"aggregate": False},
            "incidentWebhook": {"url": "https://example.com/unused", "secretName": "slack"},
        }
    )
    assert not {"Job", "PodDisruptionBudget", "NetworkPolicy"} & {kind for kind, _ in made}
    for role in ["rankwarden-view", "rankwarden-edit"]:
        assert "aggregate-to" not in str(made["ClusterRole", role]["metadata"]["labels"])
    env = made["Deployment", "rankwarden"]["spec"]["template"]["spec"]["containers"][0]["env"]
    assert [it["valueFrom"] for it in env if it["name"] == "RANKWARDEN_INCIDENT_WEBHOOK"] == [
        {"secretKeyRef": {"name": "slack", "key": "url"}}
    ]


def test_a_storage_class_gives_each_replica_a_claim():
    evidence = {"storageClass": "fast"}
    spec = admitted({"evidence": evidence})["StatefulSet", "rankwarden"]["spec"]
    assert spec["volumeClaimTemplates"][0]["spec"]["storageClassName"] == "fast"
    single = admitted({"evidence": evidence, "replicas": 1})
    (volume,) = single["Deployment", "rankwarden"]["spec"]["template"]["spec"]["volumes"]
    claim = single["PersistentVolumeClaim", "rankwarden-evidence"]
    assert volume["persistentVolumeClaim"]["claimName"] == claim["metadata"]["name"]


def test_no_hook_runs_before_an_upgrade_that_changes_no_crd():
    hooks = render({}, "--dry-run=server")
    assert "release-nodes" in hooks and "upgrade-crds" not in hooks


def test_users_roles_allow_what_they_should_and_no_more():
    kinds = ["nccljobs", "watchedjobs", "incidents", "nodequarantines", "nodes"]
    read, write = {"get", "list", "watch"}, {"create", "update", "patch", "delete"}
    edit = {"nccljobs": read | write, "watchedjobs": read | {"patch"}, "incidents": read}
    expected = {
        "view": {"nccljobs": read, "watchedjobs": read, "incidents": read},
        "edit": edit,
        "admin": edit,
        "rankwarden-quarantine": {"nodequarantines": read | write, "nodes": {"get", "list"}},
    }
    place = Job("roles")
    for role in expected:
        place.kubectl("create", "rolebinding", role, f"--clusterrole={role}", f"--user={role}")

    def allowed(user):
        review = {"apiVersion": "authorization.k8s.io/v1", "kind": "SelfSubjectRulesReview"}
        review = json.dumps(review | {"spec": {"namespace": place.namespace}})
        ask = ["create", "--as", user, "--validate=false", "-o=json", "-f", "-"]
        verbs = {}
        for rule in json.loads(kubectl(*ask, input=review))["status"]["resourceRules"]:
            for kind in rule["resources"]:
                if kind.removesuffix("/status") in kinds:
                    verbs.setdefault(kind, set()).update(set(rule["verbs"]) - {"deletecollection"})
        return verbs

    wait_for(lambda: {role: allowed(role) for role in expected} == expected, "the roles")
