{{/* What the specs of the operator's and the hooks' pods share. */}}
{{- define "rankwarden.podSpec" -}}
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
nodeSelector: {{ toJson .Values.nodeSelector }}
tolerations: {{ toJson .Values.tolerations }}
{{- with .Values.priorityClassName }}
priorityClassName: {{ quote . }}
{{- end }}
securityContext:
  {{- with .Values.podSecurityContext }}
  {{- toYaml . | nindent 2 }}
  {{- else }}
  runAsNonRoot: true
  fsGroup: 65532
  seccompProfile: {type: RuntimeDefault}
  {{- end }}
{{- end }}

{{/* What their containers share. */}}
{{- define "rankwarden.container" -}}
image: {{ include "rankwarden.image" . | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
resources: {{ toJson .Values.resources }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  {{- with .Values.securityContext }}
  {{- toYaml . | nindent 2 }}
  {{- else }}
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
  {{- end }}
{{- end }}

{{/* A probe of the operator: (list THE-USER'S-FIELDS PERIOD FAILURES). */}}
{{- define "rankwarden.probe" -}}
{{- $get := dict "path" "/healthz" "port" "sidecars" "scheme" "HTTPS" -}}
{{- $ours := dict "httpGet" $get "timeoutSeconds" 5 "periodSeconds" (index . 1) "failureThreshold" (index . 2) -}}
{{ mergeOverwrite $ours (first . | default dict) | toJson }}
{{- end }}

{{/* The usual name with a suffix, and the usual labels with more: (list $ SUFFIX LABELS). */}}
{{- define "rankwarden.metadataOf" -}}
{{- $usual := include "rankwarden.metadata" (first .) | fromYaml -}}
{{- $suffix := index . 1 -}}
name: {{ $usual.name | trunc (sub 62 (len $suffix) | int) | trimSuffix "-" }}-{{ $suffix }}
labels: {{ merge dict (index . 2) $usual.labels | toJson }}
{{- end }}
