{{- $monitoring := .Values.monitoring }}
{{- $metadata := include "rankwarden.metadata" . | fromYaml }}
{{- if ($monitoring.podMonitor).enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $metadata.name }}
  namespace: {{ .Release.Namespace }}
  labels: {{ merge dict ($monitoring.podMonitor.labels | default dict) $metadata.labels | toJson }}
spec:
  selector:
    matchLabels:
      {{- include "rankwarden.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      interval: {{ $monitoring.podMonitor.interval | quote }}
{{- end }}
{{- if ($monitoring.prometheusRule).enabled }}
{{- $file := .Files.Get "alerts/rules.yaml" | fromYaml }}
{{- with $url := $monitoring.runbookUrl }}
{{- range $file.groups }}
{{- range .rules }}
{{- $_ := set .annotations "runbook_url" (printf "%s#%s" $url (lower .alert)) }}
{{- end }}
{{- end }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $metadata.name }}
  namespace: {{ .Release.Namespace }}
  labels: {{ merge dict ($monitoring.prometheusRule.labels | default dict) $metadata.labels | toJson }}
spec:
  {{- toYaml $file | nindent 2 }}
{{- end }}
{{- if ($monitoring.dashboards).enabled }}
{{- $dashboards := $monitoring.dashboards }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $metadata.name }}-dashboards
  namespace: {{ $dashboards.namespace | default .Release.Namespace | quote }}
  labels: {{ merge dict ($dashboards.labels | default dict) $metadata.labels | toJson }}
  annotations: {{ $dashboards.annotations | default dict | toJson }}
data:
  {{- (.Files.Glob "dashboards/*.json").AsConfig | nindent 2 }}
{{- end }}
