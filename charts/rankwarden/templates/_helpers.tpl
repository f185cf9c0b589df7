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

{{/* An upgrade with --reuse-values has none of the values that were added since: hence (.Values.x).y. */}}

{{/* The Secret that someone else fills with a certificate, if there is one. */}}
{{- define "rankwarden.foreignSecret" -}}
{{ (.Values.tls).secretName | default (ternary (printf "%s-tls" (include "rankwarden.name" .)) "" (not (empty (.Values.tls).issuerRef))) }}
{{- end }}

{{/* The values that the operator reads. */}}
{{- define "rankwarden.settings" -}}
{{- $settings := pick .Values "imagePullSecrets" "leaseSeconds" "maxReplicas" "sidecars" "quarantine" "evidence" "attach" -}}
{{ set $settings "tls" (dict "secretName" (include "rankwarden.foreignSecret" .)) | toJson }}
{{- end }}
