{{- define "rankwarden.name" -}}
{{ ternary .Release.Name (printf "%s-rankwarden" .Release.Name) (contains "rankwarden" .Release.Name) | trunc 63 | trimSuffix "-" }}
{{- end }}

{{- define "rankwarden.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{- define "rankwarden.selector" -}}
app.kubernetes.io/name: rankwarden
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end }}

{{/* The name and labels that every object has. */}}
{{- define "rankwarden.metadata" -}}
name: {{ include "rankwarden.name" . }}
labels:
  {{- include "rankwarden.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}
