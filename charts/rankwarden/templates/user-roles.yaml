{{- $view := dict }}
{{- $edit := dict }}
{{- if .Values.userRoles.aggregate }}
{{- $to := "rbac.authorization.k8s.io/aggregate-to-" }}
{{- $edit = dict (print $to "edit") "true" (print $to "admin") "true" }}
{{- $view = merge (dict (print $to "view") "true") $edit }}
{{- end }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "rankwarden.metadataOf" (list . "view" $view) | nindent 2 }}
rules:
  - {apiGroups: [rankwarden.dev], resources: [nccljobs, watchedjobs, incidents], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "rankwarden.metadataOf" (list . "edit" $edit) | nindent 2 }}
rules:
  - {apiGroups: [rankwarden.dev], resources: [nccljobs], verbs: [get, list, watch, create, update, patch, delete, deletecollection]}
  - {apiGroups: [rankwarden.dev], resources: [incidents], verbs: [get, list, watch]}
  # An annotation asks for a restart or a dump.
  - {apiGroups: [rankwarden.dev], resources: [watchedjobs], verbs: [get, list, watch, patch]}
---
# It takes nodes away from every tenant, so it is part of no other role.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "rankwarden.metadataOf" (list . "quarantine" dict) | nindent 2 }}
rules:
  - {apiGroups: [rankwarden.dev], resources: [nodequarantines], verbs: [get, list, watch, create, update, patch, delete]}
  # `kubectl rankwarden` completes and checks a node's name, and waits for its taint to go.
  - {apiGroups: [""], resources: [nodes], verbs: [get, list]}
