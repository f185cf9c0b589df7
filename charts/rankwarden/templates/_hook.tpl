{{/*
A Job that runs `rankwarden upkeep TASK`, with rights that exist only while it does:
(dict "root" $ "task" TASK "events" HELM'S-EVENTS "rules" RULES).
*/}}
{{- define "rankwarden.hook" -}}
{{- $values := .root.Values }}
{{- $namespace := .root.Release.Namespace }}
{{- /* Another name than the operator's, so that nothing which selects its pods selects these. */}}
{{- $selector := dict "app.kubernetes.io/name" (print "rankwarden-" .task) "app.kubernetes.io/instance" .root.Release.Name }}
{{- $metadata := include "rankwarden.metadataOf" (list .root .task $selector) | fromYaml }}
{{- $hook := dict "helm.sh/hook" .events "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" }}
{{- $before := merge (dict "annotations" (merge (dict "helm.sh/hook-weight" "-1") $hook)) $metadata }}
---
apiVersion: v1
kind: ServiceAccount
metadata: {{ merge (dict "namespace" $namespace) $before | toJson }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {{ toJson $before }}
rules: {{ toJson .rules }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {{ toJson $before }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $metadata.name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $metadata.name }}, namespace: {{ $namespace }}}
{{- if ($values.networkPolicy).enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{ merge (dict "namespace" $namespace) $before | toJson }}
spec:
  podSelector: {matchLabels: {{ toJson $selector }}}
  policyTypes: [Ingress, Egress]
  egress: {{ $values.networkPolicy.egress | default (list dict) | toJson }}
{{- end }}
---
apiVersion: batch/v1
kind: Job
metadata: {{ merge (dict "namespace" $namespace "annotations" $hook) $metadata | toJson }}
spec:
  backoffLimit: 3
  # Within Helm's five minutes, so that a pod which cannot start is not left to start later.
  activeDeadlineSeconds: 240
  # A failed one is kept for its log.
  ttlSecondsAfterFinished: 86400
  template:
    metadata:
      {{- /* A mesh's proxy would keep the Job from ending. */}}
      {{- $labels := dict "sidecar.istio.io/inject" "false" "kuma.io/sidecar-injection" "disabled" }}
      {{- $annotations := dict "linkerd.io/inject" "disabled" "consul.hashicorp.com/connect-inject" "false" }}
      labels: {{ merge $labels $selector ($values.podLabels | default dict) | toJson }}
      annotations: {{ merge $annotations ($values.podAnnotations | default dict) | toJson }}
    spec:
      restartPolicy: Never
      serviceAccountName: {{ $metadata.name }}
      {{- include "rankwarden.podSpec" .root | nindent 6 }}
      {{- with ($values.affinity).nodeAffinity }}
      affinity: {nodeAffinity: {{ toJson . }}}
      {{- end }}
      containers:
        - name: upkeep
          {{- include "rankwarden.container" .root | nindent 10 }}
          args: [upkeep, {{ .task }}]
{{- end }}

{{/* What of a CRD's spec can change, and comes back from the API server as it was sent. */}}
{{- define "rankwarden.crdShape" -}}
{{ list .versions (.names.shortNames | default list) (.names.categories | default list) | toJson }}
{{- end }}
