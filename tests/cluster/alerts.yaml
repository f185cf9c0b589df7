# For `promtool test rules`. Each alert fires, and does not fire on what comes closest to it.
# Where two instances follow each other, the leader has changed.
rule_files: [../../charts/rankwarden/alerts/rules.yaml]
evaluation_interval: 30s
tests:
  - name: a long wait is a stall, unless it is expected; one past its deadline is at once
    interval: 30s
    input_series:
      - series: rankwarden_job_verdict{job_kind="NcclJob", job_namespace="a", job_name="long", cause="absent", state="suspected", ranks="2", node_name="n1"}
        values: 1x30 stale
      - series: rankwarden_job_oldest_wait_seconds{job_kind="NcclJob", job_namespace="a", job_name="long"}
        values: 0+30x30 0x30
      - series: rankwarden_job_verdict{job_kind="NcclJob", job_namespace="a", job_name="long", cause="straggler", state="suspected"}
        values: 1x15
      - series: rankwarden_job_verdict{job_kind="NcclJob", job_namespace="a", job_name="saves", cause="absent", state="expected", ranks="0"}
        values: 1x60
      - series: rankwarden_job_oldest_wait_seconds{job_kind="NcclJob", job_namespace="a", job_name="saves"}
        values: 0+30x60
      - series: rankwarden_job_verdict{job_kind="WatchedJob", job_namespace="b", job_name="seen", cause="unknown", state="observed", instance="old"}
        values: 1 1 stale
      - series: rankwarden_job_verdict{job_kind="WatchedJob", job_namespace="b", job_name="seen", cause="unknown", state="observed", instance="new"}
        values: _ _ _ 1 1 stale
    alert_rule_test:
      - eval_time: 1m
        alertname: RankwardenJobStalled
        exp_alerts:
          - exp_labels: {severity: warning, namespace: b, job_kind: WatchedJob, job_namespace: b, job_name: seen, cause: unknown}
            exp_annotations:
              summary: A training job is stalled.
              description: "WatchedJob b/seen is stalled: unknown. For details, run `kubectl rankwarden why seen -n b`."
      - {eval_time: 5m, alertname: RankwardenJobStalled}
      - eval_time: 6m
        alertname: RankwardenJobStalled
        exp_alerts:
          - exp_labels: {severity: warning, namespace: a, job_kind: NcclJob, job_namespace: a, job_name: long, cause: absent, ranks: "2", node_name: n1}
            exp_annotations:
              summary: A training job is stalled.
              description: "NcclJob a/long is stalled: absent, rank 2 on n1. For details, run `kubectl rankwarden why long -n a`."
      - {eval_time: 17m, alertname: RankwardenJobStalled}

  - name: a straggler must last, and may go unnamed for a moment
    interval: 1m
    input_series:
      - series: rankwarden_job_verdict{job_kind="NcclJob", job_namespace="a", job_name="slow", cause="straggler", state="suspected", ranks="5", node_name="n1"}
        values: 1x7 stale 1x20
      - series: rankwarden_job_verdict{job_kind="NcclJob", job_namespace="a", job_name="brief", cause="straggler", state="suspected", ranks="1"}
        values: 1x10 stale
      - series: rankwarden_job_verdict{job_kind="NcclJob", job_namespace="a", job_name="stalled", cause="absent", state="held", ranks="1"}
        values: 1x30
    alert_rule_test:
      - {eval_time: 14m, alertname: RankwardenJobStraggler}
      - eval_time: 15m
        alertname: RankwardenJobStraggler
        exp_alerts:
          - exp_labels: {severity: warning, namespace: a, job_kind: NcclJob, job_namespace: a, job_name: slow, ranks: "5", node_name: n1}
            exp_annotations:
              summary: A slow rank holds a training job back.
              description: "NcclJob a/slow keeps waiting for rank 5 on n1. For details, run `kubectl rankwarden why slow -n a`."

  - name: three restarts within an hour are a loop, whoever led
    interval: 1m
    input_series:
      - series: rankwarden_job_attempt{job_kind="NcclJob", job_namespace="a", job_name="loop", instance="old"}
        values: 1x9 2x9 stale
      - series: rankwarden_job_attempt{job_kind="NcclJob", job_namespace="a", job_name="loop", instance="new"}
        values: _x20 3x9 4x60
      - series: rankwarden_job_attempt{job_kind="NcclJob", job_namespace="a", job_name="old", instance="new"}
        values: _x20 40x9 41x60
      - series: rankwarden_job_attempt{job_kind="NcclJob", job_namespace="a", job_name="again", instance="new"}
        values: 9x20 1x60
    alert_rule_test:
      - {eval_time: 29m, alertname: RankwardenJobRestartLoop}
      - eval_time: 30m
        alertname: RankwardenJobRestartLoop
        exp_alerts:
          - exp_labels: {severity: warning, namespace: a, job_kind: NcclJob, job_namespace: a, job_name: loop}
            exp_annotations:
              summary: A training job keeps restarting.
              description: "NcclJob a/loop has restarted 3 times within an hour. For the causes, run `kubectl rankwarden incidents loop -n a`."
      - {eval_time: 71m, alertname: RankwardenJobRestartLoop}

  - name: a failure is told for an hour, also of a job that is deleted at once
    interval: 1m
    input_series:
      - series: rankwarden_job_end_timestamp_seconds{job_kind="NcclJob", job_namespace="a", job_name="kept", phase="Failed", reason="ReachedMaxRestarts", cause="gpu-fault", node_name="n1"}
        values: _x10 600x90
      - series: rankwarden_job_end_timestamp_seconds{job_kind="NcclJob", job_namespace="a", job_name="gone", phase="Failed", reason="NotRecoverable"}
        values: 0 stale
      - series: rankwarden_job_end_timestamp_seconds{job_kind="NcclJob", job_namespace="a", job_name="done", phase="Succeeded", reason="Finished"}
        values: 0x100
    alert_rule_test:
      - eval_time: 4m
        alertname: RankwardenJobFailed
        exp_alerts:
          - exp_labels: {severity: warning, namespace: a, job_kind: NcclJob, job_namespace: a, job_name: gone, reason: NotRecoverable}
            exp_annotations:
              summary: A training job has failed.
              description: "NcclJob a/gone has failed: NotRecoverable. For details, run `kubectl rankwarden why gone -n a`."
      - eval_time: 69m
        alertname: RankwardenJobFailed
        exp_alerts:
          - exp_labels: {severity: warning, namespace: a, job_kind: NcclJob, job_namespace: a, job_name: kept, reason: ReachedMaxRestarts, cause: gpu-fault, node_name: n1}
            exp_annotations:
              summary: A training job has failed.
              description: "NcclJob a/kept has failed: ReachedMaxRestarts, after the fault gpu-fault on n1. For details, run `kubectl rankwarden why kept -n a`."
      - {eval_time: 71m, alertname: RankwardenJobFailed}

  - name: a job that does not start is told of only if it holds GPUs
    interval: 30s
    input_series:
      - series: rankwarden_job_phase{job_kind="NcclJob", job_namespace="a", job_name="stuck", phase="Starting"}
        values: 1x40 stale
      - series: rankwarden_job_phase{job_kind="NcclJob", job_namespace="a", job_name="stuck", phase="Running"}
        values: _x41 1x9
      - series: rankwarden_job_held_gpus{job_kind="NcclJob", job_namespace="a", job_name="stuck"}
        values: 56x50
      - series: rankwarden_job_phase{job_kind="NcclJob", job_namespace="a", job_name="queued", phase="Starting"}
        values: 1x50
      - series: rankwarden_job_held_gpus{job_kind="NcclJob", job_namespace="a", job_name="queued"}
        values: 0x50
    alert_rule_test:
      - {eval_time: 14m, alertname: RankwardenJobStuckStarting}
      - eval_time: 15m
        alertname: RankwardenJobStuckStarting
        exp_alerts:
          - exp_labels: {severity: warning, namespace: a, job_kind: NcclJob, job_namespace: a, job_name: stuck}
            exp_annotations:
              summary: A training job holds GPUs and does not start.
              description: "NcclJob a/stuck holds 56 GPUs, and has not started for 15 minutes. For details, run `kubectl rankwarden why stuck -n a`."
      - {eval_time: 22m, alertname: RankwardenJobStuckStarting}

  - name: a slow start is not blindness
    interval: 1m
    input_series:
      - series: rankwarden_job_blind{job_kind="NcclJob", job_namespace="a", job_name="starts", reason="NoCollectives"}
        values: 1x12 stale
      - series: rankwarden_job_blind{job_kind="WatchedJob", job_namespace="a", job_name="dark", reason="NoAgent"}
        values: 1x30
    alert_rule_test:
      - {eval_time: 14m, alertname: RankwardenWatchBlind}
      - eval_time: 15m
        alertname: RankwardenWatchBlind
        exp_alerts:
          - exp_labels: {severity: warning, namespace: a, job_kind: WatchedJob, job_namespace: a, job_name: dark, reason: NoAgent}
            exp_annotations:
              summary: A hang in a training job may not be detected.
              description: "WatchedJob a/dark cannot be watched: NoAgent. Training is not affected. Check the job's status message and the logs of its agents."

  - name: a quarantine is one alert through its phases, and one by hand is none
    interval: 1m
    input_series:
      - series: rankwarden_quarantine_info{node_name="n1", phase="Quarantined", cause="gpu-fault"}
        values: 1x4 stale
      - series: rankwarden_quarantine_info{node_name="n1", phase="Probing", cause="gpu-fault"}
        values: _x5 1x4 stale
      - series: rankwarden_quarantine_info{node_name="n2", phase="Quarantined", cause="manual"}
        values: 1x20
      - series: rankwarden_quarantine_info{node_name="n3", phase="NoSuchNode", cause="link"}
        values: 1x20
    alert_rule_test:
      - eval_time: 5m
        alertname: RankwardenNodeQuarantined
        exp_alerts:
          - exp_labels: {severity: warning, node_name: n1, cause: gpu-fault}
            exp_annotations:
              summary: A node is blamed for a fault.
              description: "Node n1 is quarantined, or reported for a quarantine: gpu-fault. For details, run `kubectl describe nodequarantine n1`."
      - {eval_time: 11m, alertname: RankwardenNodeQuarantined}

  - name: a limit is reached, unless it was set to zero
    interval: 1m
    input_series:
      - {series: 'rankwarden_quarantine_used{limit="maxNodes"}', values: 4x9 5x20}
      - {series: 'rankwarden_quarantine_allowed{limit="maxNodes"}', values: 5x30}
      - {series: 'rankwarden_quarantine_used{limit="maxPerHour"}', values: 0x30}
      - {series: 'rankwarden_quarantine_allowed{limit="maxPerHour"}', values: 0x30}
    alert_rule_test:
      - {eval_time: 14m, alertname: RankwardenQuarantineCapReached}
      - eval_time: 15m
        alertname: RankwardenQuarantineCapReached
        exp_alerts:
          - exp_labels: {severity: warning, limit: maxNodes}
            exp_annotations:
              summary: No more nodes can be quarantined.
              description: "The limit quarantine.maxNodes is reached at 5, so a faulty node now stays in service. Repair and release quarantined nodes, or raise that Helm value."

  - name: the operator is down if no replica leads or none is scraped, and not between leaders
    interval: 1m
    input_series:
      - {series: 'rankwarden_leader{instance="old"}', values: 1x4 stale}
      - {series: 'rankwarden_leader{instance="new"}', values: 0x6 1x9 0x9 1x2 stale}
    alert_rule_test:
      - {eval_time: 6m, alertname: RankwardenOperatorDown}
      - {eval_time: 16m, alertname: RankwardenOperatorDown}
      - eval_time: 23m
        alertname: RankwardenOperatorDown
        exp_alerts: &down
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: The rankwarden operator has no leader.
              description: "Training continues, but no fault is detected and no job is started or restarted. Check the operator's pods, their logs and its Lease."
      - {eval_time: 36m, alertname: RankwardenOperatorDown, exp_alerts: *down}

  - name: a job that stays small is reported, and one that soon grows back is not
    interval: 30s
    input_series:
      - series: rankwarden_job_missing_ranks{job_kind="NcclJob", job_namespace="a", job_name="small"}
        values: 8x80
      - series: rankwarden_job_missing_ranks{job_kind="NcclJob", job_namespace="a", job_name="back"}
        values: 8x40 0x40
    alert_rule_test:
      - {eval_time: 29m, alertname: RankwardenJobShrunk}
      - eval_time: 31m
        alertname: RankwardenJobShrunk
        exp_alerts:
          - exp_labels: {severity: warning, namespace: a, job_kind: NcclJob, job_namespace: a, job_name: small}
            exp_annotations:
              summary: A training job runs below its full size.
              description: "NcclJob a/small lacks 8 ranks, and has been below its full size for 30 minutes. For the missing pods, run `kubectl get pods -l rankwarden.dev/job=small -n a`."

  - name: a check in which many nodes fail is reported for an hour, and one bad node is not
    interval: 30s
    input_series:
      - series: rankwarden_job_node_checks_total{job_kind="NcclJob", job_namespace="a", job_name="all", outcome="Fabric"}
        values: 0x4 1x140
      - series: rankwarden_job_node_checks_total{job_kind="NcclJob", job_namespace="a", job_name="one", outcome="BadNode"}
        values: 0x4 1x140
    alert_rule_test:
      - eval_time: 5m
        alertname: RankwardenFabricSuspected
        exp_alerts:
          - exp_labels: {severity: warning, namespace: a, job_kind: NcclJob, job_namespace: a, job_name: all}
            exp_annotations:
              summary: Many nodes of a training job have failed a check.
              description: "Many nodes of NcclJob a/all have failed their pair tests, which points to the network or to the job's settings. For details, run `kubectl rankwarden why all -n a`."
      - {eval_time: 65m, alertname: RankwardenFabricSuspected}
