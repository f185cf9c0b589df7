{{- if (.Values.networkPolicy).enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "rankwarden.metadata" . | nindent 2 }}
  namespace: {{ .Release.Namespace }}
spec:
  podSelector:
    matchLabels:
      {{- include "rankwarden.selector" . | nindent 6 }}
  policyTypes: [Ingress, Egress]
  ingress:
    # The API server and agents on the host network are no pods, so no selector could name them.
    - ports: [{protocol: TCP, port: 8443}]
    - ports: [{protocol: TCP, port: 8080}]
      {{- with .Values.networkPolicy.metricsFrom }}
      from: {{ toJson . }}
      {{- end }}
  egress:
    {{- range .Values.networkPolicy.egress | default (list dict) }}
    - {{ toJson . }}
    {{- end }}
    # A replica that exits may move its evidence bundles to another.
    - to: [{podSelector: {matchLabels: {{ include "rankwarden.selector" . | fromYaml | toJson }}}}]
      ports: [{protocol: TCP, port: 8443}]
{{- end }}
