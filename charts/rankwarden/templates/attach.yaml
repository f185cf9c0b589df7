{{- $name := printf "%s-attach" (include "rankwarden.name" .) }}
{{- $metadata := set (include "rankwarden.metadata" . | fromYaml) "name" $name }}
{{- $enabled := .Values.attach.enabled }}
# Pods that have an agent stay watched when the webhook is off, so these rights stay too.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- toYaml $metadata | nindent 2 }}
rules:
  - {apiGroups: [rankwarden.dev], resources: [watchedjobs], verbs: [get, list, watch, create, delete]}
  - {apiGroups: [rankwarden.dev], resources: [watchedjobs/status], verbs: [update]}
  # To learn whether an owner would restart its pods, and how it has ended.
  {{- .Files.Get "owner-rules.yaml" | trim | nindent 2 }}
  {{- if $enabled }}
  # To size the containers that are added to a pod.
  - {apiGroups: [""], resources: [limitranges, resourcequotas], verbs: [list]}
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [{{ include "rankwarden.name" . }}]
    verbs: [get, patch]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- toYaml $metadata | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ include "rankwarden.name" . }}, namespace: {{ .Release.Namespace }}}
{{- if $enabled }}
---
# The operator fills in caBundle.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  {{- include "rankwarden.metadata" . | nindent 2 }}
webhooks:
  - name: pods.rankwarden.dev
    admissionReviewVersions: [v1]
    sideEffects: None
    # A pod that we cannot change runs unwatched.
    failurePolicy: Ignore
    timeoutSeconds: 3
    objectSelector:
      matchExpressions: [{key: rankwarden.dev/watch, operator: Exists}]
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE], scope: Namespaced}
    clientConfig:
      service: {name: {{ include "rankwarden.name" . }}, namespace: {{ .Release.Namespace }}, path: /v1/pods}
{{- end }}
