"""Metrics, alerts, dashboards and the incident webhook, as the chart ships them."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from api import node_quarantine, objects
from jobs import REAL, Job, demo, kubectl, pod_spec, trainer, with_python
from observers import Alertmanager, Prometheus, Receiver, get
from operators import CHART, NAMESPACE
from stage import GPU, KILLED, exited
from support.system import free_port
from support.waiting import wait_for

RUNBOOK = "https://runbook.example/alerts"
# Rank 1 is slow, and hangs in step 60. The steps that rank 0 prints are told as hints.
TRAINER = """
until [ -e /gates/begin ]; do sleep 0.1; done
/trainer demo-trainer --checkpoints=/checkpoints --steps=100 --fault=absent:1 \
    --step-time=$((1 + 40 * RANK))ms |
  while read -r word step _; do [ $word != step ] || echo $step >$RANKWARDEN_RANK_DIR/step; done
until [ -e /gates/end ]; do sleep 0.1; done
"""


def promtool(*args, input=None):
    done = subprocess.run(["promtool", *args], input=input, text=True, capture_output=True)
    assert done.returncode == 0, done.stdout + done.stderr


def monitoring(values):
    """The objects that these values add to the chart, by their kind."""
    command = ["helm", "template", "rankwarden", CHART, "--namespace", NAMESPACE, "--values=-"]
    documents = REAL.run(*command, input=json.dumps({"monitoring": values})).split("\n---\n")
    ours = "\n---\n".join(it for it in documents if "templates/monitoring.yaml" in it)
    text = ours and kubectl("annotate", "--local", "-o=json", "-f=-", "none-", input=ours)
    return {it["kind"]: it for it in objects(text)}


@pytest.fixture(scope="module")
def shipped():
    on = {"enabled": True}
    parts = {"podMonitor": on | {"labels": {"release": "ours"}}, "prometheusRule": on}
    return monitoring(parts | {"dashboards": on | {"namespace": "grafana"}, "runbookUrl": RUNBOOK})


def test_the_chart_ships_monitoring_only_when_asked_and_every_alert_is_tested(shipped):
    assert monitoring({}) == {}
    assert shipped["PodMonitor"]["metadata"]["labels"]["release"] == "ours"
    metadata = shipped["ConfigMap"]["metadata"]
    assert (metadata["namespace"], metadata["labels"]["grafana_dashboard"]) == ("grafana", "1")

    tests = Path(__file__).with_name("alerts.yaml")
    promtool("test", "rules", tests)
    rules = [rule for it in shipped["PrometheusRule"]["spec"]["groups"] for rule in it["rules"]]
    names = [rule["alert"] for rule in rules]
    assert set(re.findall(r"alertname: (\w+)\n +exp_alerts", tests.read_text())) == set(names)
    links = [rule["annotations"]["runbook_url"] for rule in rules]
    assert links == [f"{RUNBOOK}#{name.lower()}" for name in names]


def targets(monitor):
    """What prometheus-operator would make of the PodMonitor."""
    labels = ",".join(map("=".join, monitor["spec"]["selector"]["matchLabels"].items()))
    (endpoint,) = monitor["spec"]["podMetricsEndpoints"]
    return {
        name: f"{pod['status']['podIP']}:{port['containerPort']}"
        for name, pod in REAL.list("pods", monitor["metadata"]["namespace"], labels).items()
        for port in pod["spec"]["containers"][0].get("ports", [])
        if port["name"] == endpoint["port"] and "deletionTimestamp" not in pod["metadata"]
    }


def faulty_job(gates):
    watch, recovery = {"stallTimeout": "3s"}, {"mode": "observe"}
    resource = with_python(demo("monitored", watch=watch, recovery=recovery))
    trainer(resource).update(command=["sh", "-c", TRAINER], resources={"limits": {GPU: "1"}})
    trainer(resource)["env"] = [{"name": "PATH", "value": "/bin"}]
    for name, path in {"gates": str(gates), "trainer": os.environ["RANKWARDEN_BINARY"]}.items():
        trainer(resource)["volumeMounts"].append({"name": name, "mountPath": f"/{name}"})
        pod_spec(resource)["volumes"].append({"name": name, "hostPath": {"path": path}})
    return Job.of(resource, "privileged")


def queries(dashboard, job):
    """Those of its variables and panels, as Grafana would fill them in for this job."""
    values = {"job_namespace": job.namespace, "job_name": job.name, "job_kind": "NcclJob"}
    known = {it["name"]: values.get(it["name"]) for it in dashboard["templating"]["list"]}
    known |= {"__range": "10m", "__interval": "10s", "__rate_interval": "10s"}
    found = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    for variable in dashboard["templating"]["list"][1:]:
        series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        found.append(f'count by ({label}) ({series}) and on ({label}) {{{label}="${label}"}}')
    return [re.sub(r"\$(\w+)", lambda it: known[it[1]], query) for query in found]


@pytest.fixture
def quarantine():
    """Of no real node, since other tests run beside this one."""
    REAL.create("nodequarantines", node_quarantine("monitored", reportOnly=True))
    yield "monitored"
    REAL.delete("nodequarantines", "monitored")


def test_a_faulty_run_reaches_alertmanager_and_fills_every_panel(shipped, quarantine, tmp_path):
    replicas, rules = targets(shipped["PodMonitor"]), shipped["PrometheusRule"]["spec"]
    with (
        Alertmanager(tmp_path) as alertmanager,
        Prometheus(tmp_path, replicas, rules, alertmanager) as prometheus,
    ):
        job = faulty_job(tmp_path)
        ours = f'job_namespace="{job.namespace}"'
        of = lambda name, labels="": f"rankwarden_job_{name}{{{ours},{labels}}}"
        until = lambda query: wait_for(lambda: prometheus.now(query), query)
        until(of("blind", 'reason="NoCollectives"'))
        wait_for(lambda: sorted(prometheus.values("rankwarden_leader")) == [0, 1], "two replicas")
        assert prometheus.values(f"sum({of('incidents_total')})") == [0]

        (tmp_path / "begin").touch()
        (alert,) = wait_for(lambda: alertmanager.alerts(job.namespace), "the alert")
        node = job.holder(1)[1]
        assert alert["labels"]["alertname"] == "RankwardenJobStalled"
        said = f"NcclJob {job.namespace}/monitored is stalled: absent, rank 1 on {node}."
        said += f" For details, run `kubectl rankwarden why monitored -n {job.namespace}`."
        assert alert["annotations"]["description"] == said
        ((latest, _),) = until(f"topk(1, {of('rank_lateness_ratio')})")
        assert (latest["rank"], latest["node_name"]) == ("1", node)
        until(f"{of('step')} == 50")
        until(f"{of('oldest_wait_seconds')} > 3")
        for address in replicas.values():
            promtool("check", "metrics", input=get(address, "/metrics"))

        job.edit(recovery={"mode": "enforce"})
        until(f"{of('step')} == 100")
        (tmp_path / "end").touch()
        until(of("end_timestamp_seconds", 'phase="Succeeded"'))
        counted = prometheus.now(f"{of('incidents_total')} > 0")
        assert [(labels["cause"], count) for labels, count in counted] == [("absent", 1)]
        for activity in ["starting", "training", "waiting", "restarting"]:
            spent = f'activity="{activity}"'
            gpus = f"{of('gpu_time_seconds_total', spent)} / ({of('time_seconds_total')} > 0)"
            assert [value for _, value in until(gpus)] == [pytest.approx(2)]

        until(f'rankwarden_quarantine_info{{node_name="{quarantine}", cause="manual"}}')
        dashboards = [json.loads(text) for text in shipped["ConfigMap"]["data"].values()]
        asked = [query for it in dashboards for query in queries(it, job)]
        assert len(dashboards) == 2 and [it for it in asked if not prometheus.ever(it)] == []

        exported = {it for it in prometheus.ask("metadata") if it.startswith("rankwarden_")}
        assert set(re.findall(r"rankwarden_\w+", json.dumps(rules))) <= exported

        job.delete()
        wait_for(lambda: not prometheus.now(of("phase")), "the job's gauges to go")


def lead_with_metrics(stage, port):
    """Kills the stage's operator, and starts one that serves metrics."""
    operator = stage.operator
    operator.kill()
    command = [it for it in operator.process.args if not it.startswith("--metrics-port")]
    with (operator.folder / "operator.log").open("ab") as log:
        command.append(f"--metrics-port={port}")
        operator.process = subprocess.Popen(command, env=operator.env, stderr=log)


@pytest.mark.xdist_group("stage")
def test_incidents_are_counted_and_posted_from_the_first_and_across_leaders(stage, tmp_path):
    with Receiver(503, 200, 404) as receiver:
        url = f"http://127.0.0.1:{receiver.server_port}/very-secret\n"
        stage.start(2, env={"RANKWARDEN_INCIDENT_WEBHOOK": url})
        old, new = free_port(), free_port()
        lead_with_metrics(stage, old)
        job = stage.job(recovery={"backoff": "1ms", "maxRestarts": 2})
        job.until("Running", 1)
        stage.fail(job, 1, exited(1, message="KeyError: <!channel>"))
        job.until("Running", 2)
        stage.fail(job, 0, KILLED)
        job.until("Running", 3)
        posts = 'rankwarden_incident_posts_total{{outcome="{}"}} 1\n'
        told = lambda: get(f"127.0.0.1:{old}", "/metrics")
        stage.until(lambda: all(posts.format(it) in told() for it in ["delivered", "failed"]))
        tried, delivered, refused = receiver.posts
        assert tried == delivered and refused["id"] != delivered["id"]
        assert delivered["incident"] == job.status()["incidents"][1]
        assert delivered["text"].startswith(f"NcclJob {job.namespace}/job, incident 1: crashed")
        assert "KeyError: &lt;!channel&gt;" in delivered["text"]
        assert "answered 404" in stage.operator.log and "very-secret" not in stage.operator.log

        # Both incidents came before Prometheus's first scrape.
        replicas = {"old": f"127.0.0.1:{old}", "new": f"127.0.0.1:{new}"}
        with Prometheus(tmp_path, replicas) as prometheus:
            # This is increase() without its extrapolation.
            rise = "sum(max_over_time({0}[1h]) - min_over_time({0}[1h]))".format
            counters = ["rankwarden_job_incidents_total", "rankwarden_time_to_name_seconds_count"]
            rises = lambda: [prometheus.values(rise(it)) for it in counters]
            stage.until(lambda: rises() == [[2], [2]], "the first incidents")
            lead_with_metrics(stage, new)
            stage.fail(job, 1, exited(1, message="Sizes differ.", cause="config"))
            job.until("Failed")
            stage.until(lambda: rises() == [[3], [3]], "the new leader's incident")
        stage.until(lambda: receiver.posts[-1]["incident"]["action"] == "fail")
