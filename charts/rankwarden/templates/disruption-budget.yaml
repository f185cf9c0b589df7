{{- if .Values.podDisruptionBudget.enabled }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "rankwarden.metadata" . | nindent 2 }}
  namespace: {{ .Release.Namespace }}
spec:
  {{- $most := (.Values.podDisruptionBudget).maxUnavailable }}
  maxUnavailable: {{ ternary 1 $most (kindIs "invalid" $most) }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "rankwarden.selector" . | nindent 6 }}
{{- end }}
