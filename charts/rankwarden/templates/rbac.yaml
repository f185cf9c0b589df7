apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "rankwarden.metadata" . | nindent 2 }}
  namespace: {{ .Release.Namespace }}
  annotations: {{ toJson .Values.serviceAccountAnnotations }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "rankwarden.metadata" . | nindent 2 }}
rules:
  - {apiGroups: [rankwarden.dev], resources: [nccljobs], verbs: [get, list, watch, delete]}
  - {apiGroups: [rankwarden.dev], resources: [nodequarantines], verbs: [get, list, watch, create, update, delete]}
  - {apiGroups: [rankwarden.dev], resources: [nccljobs/status, nodequarantines/status], verbs: [update]}
  - {apiGroups: [rankwarden.dev], resources: [incidents], verbs: [get, list, create, patch, delete]}
  - {apiGroups: [kueue.x-k8s.io], resources: [workloads], verbs: [get, patch, delete]}
  - {apiGroups: [scheduling.volcano.sh, scheduling.run.ai, scheduling.x-k8s.io], resources: [podgroups], verbs: [create]}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch, create, patch, delete]}
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch, patch]}
  - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list]}
  - {apiGroups: [events.k8s.io], resources: [events], verbs: [create]}
  - {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "rankwarden.metadata" . | nindent 2 }}
  namespace: {{ .Release.Namespace }}
rules:
  {{- with include "rankwarden.foreignSecret" . }}
  - {apiGroups: [""], resources: [secrets], resourceNames: [{{ quote . }}], verbs: [get]}
  {{- else }}
  - {apiGroups: [""], resources: [secrets], resourceNames: [{{ include "rankwarden.name" . }}], verbs: [get, update]}
  {{- end }}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [{{ include "rankwarden.name" . }}], verbs: [get, patch]}
  # Its probes.
  - {apiGroups: [""], resources: [pods], verbs: [get]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [create]}
{{- range $kind := list "ClusterRole" "Role" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  {{- include "rankwarden.metadata" $ | nindent 2 }}
  {{- if eq $kind "Role" }}
  namespace: {{ $.Release.Namespace }}
  {{- end }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ include "rankwarden.name" $ }}}
subjects:
  - {kind: ServiceAccount, name: {{ include "rankwarden.name" $ }}, namespace: {{ $.Release.Namespace }}}
{{- end }}
