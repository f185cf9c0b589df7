# Lets `kubectl rankwarden` fetch evidence through the API server: only GET, and only from this one port.
# The operator hands a job's evidence to nobody who has not read the key in that job's status.
{{- $name := printf "%s-evidence" (include "rankwarden.name" .) }}
{{- $labels := (include "rankwarden.metadata" . | fromYaml).labels }}
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{ toJson $labels }}
rules:
  - {apiGroups: [""], resources: [services/proxy], resourceNames: ["https:{{ include "rankwarden.name" . }}:443"], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{ toJson $labels }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:authenticated"}
