# A Prometheus rule file, to be used as it is or through the chart's PrometheusRule.
# docs/reference/alerts.md has a section for each alert.
#
# A job's series move to another replica when the leader changes. Looking back a minute or more keeps
# an alert from resolving in between.
groups:
  - name: rankwarden.jobs
    rules:
      - alert: RankwardenJobStalled
        expr: |
          max by (job_kind, job_namespace, job_name, cause, ranks, node_name) (
              max_over_time(rankwarden_job_verdict{state=~"observed|held"}[1m])
            or
                max_over_time(rankwarden_job_verdict{state="suspected", cause!="straggler"}[1m])
              and on (job_kind, job_namespace, job_name)
                max_over_time(rankwarden_job_oldest_wait_seconds[1m]) > 300
          )
        labels: {severity: warning, namespace: "{{ $labels.job_namespace }}"}
        annotations:
          summary: A training job is stalled.
          description: >-
            {{ $labels.job_kind }} {{ $labels.job_namespace }}/{{ $labels.job_name }} is stalled:
            {{ $labels.cause }}{{ with $labels.ranks }}, rank {{ . }}{{ end }}{{ with $labels.node_name }} on {{ . }}{{ end }}.
            For details, run `kubectl rankwarden why {{ $labels.job_name }} -n {{ $labels.job_namespace }}`.

      - alert: RankwardenJobStraggler
        expr: |
          max by (job_kind, job_namespace, job_name, ranks, node_name) (
            max_over_time(rankwarden_job_verdict{cause="straggler"}[2m])
          )
        for: 15m
        labels: {severity: warning, namespace: "{{ $labels.job_namespace }}"}
        annotations:
          summary: A slow rank holds a training job back.
          description: >-
            {{ $labels.job_kind }} {{ $labels.job_namespace }}/{{ $labels.job_name }} keeps waiting for
            {{ with $labels.ranks }}rank {{ . }}{{ else }}a slow rank{{ end }}{{ with $labels.node_name }} on {{ . }}{{ end }}.
            For details, run `kubectl rankwarden why {{ $labels.job_name }} -n {{ $labels.job_namespace }}`.

      # The attempt is stored in the job's status, so this counts across leaders.
      - alert: RankwardenJobRestartLoop
        expr: |
          max by (job_kind, job_namespace, job_name) (last_over_time(rankwarden_job_attempt[1m]))
          - min by (job_kind, job_namespace, job_name) (min_over_time(rankwarden_job_attempt[1h]))
          >= 3
        labels: {severity: warning, namespace: "{{ $labels.job_namespace }}"}
        annotations:
          summary: A training job keeps restarting.
          description: >-
            {{ $labels.job_kind }} {{ $labels.job_namespace }}/{{ $labels.job_name }} has restarted
            {{ $value }} times within an hour.
            For the causes, run `kubectl rankwarden incidents {{ $labels.job_name }} -n {{ $labels.job_namespace }}`.

      - alert: RankwardenJobFailed
        expr: |
          max by (job_kind, job_namespace, job_name, reason, cause, node_name) (
            last_over_time(rankwarden_job_end_timestamp_seconds{phase="Failed"}[5m])
          ) > time() - 3600
        labels: {severity: warning, namespace: "{{ $labels.job_namespace }}"}
        annotations:
          summary: A training job has failed.
          description: >-
            {{ $labels.job_kind }} {{ $labels.job_namespace }}/{{ $labels.job_name }} has failed:
            {{ $labels.reason }}{{ with $labels.cause }}, after the fault {{ . }}{{ end }}{{ with $labels.node_name }} on {{ . }}{{ end }}.
            For details, run `kubectl rankwarden why {{ $labels.job_name }} -n {{ $labels.job_namespace }}`.

      - alert: RankwardenJobStuckStarting
        expr: |
          max by (job_kind, job_namespace, job_name) (last_over_time(rankwarden_job_held_gpus[1m])) > 0
          and on (job_kind, job_namespace, job_name)
            last_over_time(rankwarden_job_phase{phase="Starting"}[1m])
          unless on (job_kind, job_namespace, job_name)
            last_over_time(rankwarden_job_phase{phase="Running"}[1m])
        for: 15m
        labels: {severity: warning, namespace: "{{ $labels.job_namespace }}"}
        annotations:
          summary: A training job holds GPUs and does not start.
          description: >-
            {{ $labels.job_kind }} {{ $labels.job_namespace }}/{{ $labels.job_name }} holds {{ $value }} GPUs,
            and has not started for 15 minutes.
            For details, run `kubectl rankwarden why {{ $labels.job_name }} -n {{ $labels.job_namespace }}`.

      - alert: RankwardenJobShrunk
        expr: max by (job_kind, job_namespace, job_name) (last_over_time(rankwarden_job_missing_ranks[1m])) > 0
        for: 30m
        labels: {severity: warning, namespace: "{{ $labels.job_namespace }}"}
        annotations:
          summary: A training job runs below its full size.
          description: >-
            {{ $labels.job_kind }} {{ $labels.job_namespace }}/{{ $labels.job_name }} lacks {{ $value }} ranks,
            and has been below its full size for 30 minutes.
            For the missing pods, run `kubectl get pods -l rankwarden.dev/job={{ $labels.job_name }} -n {{ $labels.job_namespace }}`.

      - alert: RankwardenFabricSuspected
        expr: |
          sum by (job_kind, job_namespace, job_name) (
            increase(rankwarden_job_node_checks_total{outcome="Fabric"}[1h])
          ) > 0
        labels: {severity: warning, namespace: "{{ $labels.job_namespace }}"}
        annotations:
          summary: Many nodes of a training job have failed a check.
          description: >-
            Many nodes of {{ $labels.job_kind }} {{ $labels.job_namespace }}/{{ $labels.job_name }} have failed
            their pair tests, which points to the network or to the job's settings.
            For details, run `kubectl rankwarden why {{ $labels.job_name }} -n {{ $labels.job_namespace }}`.

      - alert: RankwardenWatchBlind
        expr: max by (job_kind, job_namespace, job_name, reason) (max_over_time(rankwarden_job_blind[1m]))
        for: 15m
        labels: {severity: warning, namespace: "{{ $labels.job_namespace }}"}
        annotations:
          summary: A hang in a training job may not be detected.
          description: >-
            {{ $labels.job_kind }} {{ $labels.job_namespace }}/{{ $labels.job_name }} cannot be watched:
            {{ $labels.reason }}.
            Training is not affected. Check the job's status message and the logs of its agents.

  - name: rankwarden.cluster
    rules:
      - alert: RankwardenNodeQuarantined
        expr: |
          max by (node_name, cause) (
            max_over_time(rankwarden_quarantine_info{cause!="manual", phase!="NoSuchNode"}[1m])
          )
        labels: {severity: warning}
        annotations:
          summary: A node is blamed for a fault.
          description: >-
            Node {{ $labels.node_name }} is quarantined, or reported for a quarantine: {{ $labels.cause }}.
            For details, run `kubectl describe nodequarantine {{ $labels.node_name }}`.

      - alert: RankwardenQuarantineCapReached
        expr: |
          max by (limit) (last_over_time(rankwarden_quarantine_used[1m]))
          >= (max by (limit) (last_over_time(rankwarden_quarantine_allowed[1m])) > 0)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: No more nodes can be quarantined.
          description: >-
            The limit quarantine.{{ $labels.limit }} is reached at {{ $value }}, so a faulty node now
            stays in service.
            Repair and release quarantined nodes, or raise that Helm value.

      - alert: RankwardenOperatorDown
        expr: absent(rankwarden_leader == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The rankwarden operator has no leader.
          description: >-
            Training continues, but no fault is detected and no job is started or restarted.
            Check the operator's pods, their logs and its Lease.
