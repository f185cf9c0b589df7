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

{{/*
The volumeClaimTemplates of the operator, or nothing if it needs none or can have none. Those of an
installed StatefulSet cannot be changed, so they stay.
*/}}
{{- define "rankwarden.claims" -}}
{{- $evidence := .Values.evidence | default dict -}}
{{- if and (ne (toString $evidence.persistent) "false") (not $evidence.url) (not $evidence.existingClaim) -}}
{{- $installed := lookup "apps/v1" "StatefulSet" .Release.Namespace (include "rankwarden.statefulSetName" .) -}}
{{- $hasClass := $evidence.storageClass -}}
{{- range (lookup "storage.k8s.io/v1" "StorageClass" "" "").items -}}
{{- $hasClass = or $hasClass (eq (dig "annotations" "storageclass.kubernetes.io/is-default-class" "" .metadata) "true") -}}
{{- end -}}
{{- if $installed -}}
{{ toJson $installed.spec.volumeClaimTemplates }}
{{- else if $hasClass -}}
{{- $spec := dict "accessModes" (list "ReadWriteOnce") "resources" (dict "requests" (dict "storage" ($evidence.claimSize | default "4Gi"))) -}}
{{- with $evidence.storageClass }}{{ $_ := set $spec "storageClassName" . }}{{ end -}}
{{ list (dict "metadata" (dict "name" "evidence") "spec" $spec) | toJson }}
{{- end -}}
{{- end -}}
{{- end }}

{{/* A StatefulSet does not replace a pod on a dead node, so a single replica is a Deployment with a claim. */}}
{{- define "rankwarden.isStatefulSet" -}}
{{- $installed := lookup "apps/v1" "StatefulSet" .Release.Namespace (include "rankwarden.statefulSetName" .) -}}
{{- if and (include "rankwarden.claims" .) (or $installed (ne (toString .Values.replicas) "1")) }}true{{ end -}}
{{- end }}

{{/* Its pods get a label with this name and a hash. */}}
{{- define "rankwarden.statefulSetName" -}}
{{ include "rankwarden.name" . | trunc 52 | trimSuffix "-" }}
{{- end }}

{{/* The values that the operator reads. */}}
{{- define "rankwarden.settings" -}}
{{- $settings := pick .Values "imagePullSecrets" "leaseSeconds" "maxReplicas" "sidecars" "quarantine" "evidence" "incidents" "attach" "gangSchedulers" -}}
{{ set $settings "tls" (dict "secretName" (include "rankwarden.foreignSecret" .)) | toJson }}
{{- end }}
