{{- $claims := include "rankwarden.claims" . }}
{{- $claimName := (.Values.evidence).existingClaim }}
{{- if and $claims (not (include "rankwarden.isStatefulSet" .)) }}
{{- $claimName = printf "%s-evidence" (include "rankwarden.name" .) }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ $claimName }}
  namespace: {{ .Release.Namespace }}
  annotations: {helm.sh/resource-policy: keep}
spec: {{ (first (fromJsonArray $claims)).spec | toJson }}
---
{{- $claims = "" }}
{{- end }}
{{- $isTemporary := not (or $claims $claimName (.Values.evidence).url) }}
{{- $metadata := include "rankwarden.metadata" . | fromYaml }}
apiVersion: apps/v1
{{- if $claims }}
{{- $_ := set $metadata "name" (include "rankwarden.statefulSetName" .) }}
kind: StatefulSet
{{- else }}
kind: Deployment
{{- end }}
metadata:
  {{- toYaml $metadata | nindent 2 }}
  namespace: {{ .Release.Namespace }}
spec:
  {{- $replicas := int (ternary .Values.replicas 2 (hasKey .Values "replicas")) }}
  replicas: {{ $replicas }}
  {{- if $claims }}
  serviceName: {{ include "rankwarden.name" . }}
  podManagementPolicy: Parallel
  volumeClaimTemplates: {{ $claims }}
  {{- else }}
  strategy:
    type: RollingUpdate
    {{- if and (eq $replicas 1) (not $isTemporary) }}
    # A second pod could wait for ever, as for a claim that only one node can mount.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
    {{- else }}
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
    {{- end }}
  {{- end }}
  selector:
    matchLabels:
      {{- include "rankwarden.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "rankwarden.selector" . | nindent 8 }}
        {{- with omit (.Values.podLabels | default dict) "app.kubernetes.io/name" "app.kubernetes.io/instance" }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- with .Values.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      serviceAccountName: {{ include "rankwarden.name" . }}
      {{- if $isTemporary }}
      # Time to move the evidence bundles to another replica.
      terminationGracePeriodSeconds: 120
      {{- end }}
      {{- include "rankwarden.podSpec" . | nindent 6 }}
      {{- with .Values.topologySpreadConstraints }}
      topologySpreadConstraints: {{ toJson . }}
      {{- end }}
      affinity:
        {{- with .Values.affinity }}
        {{- toYaml . | nindent 8 }}
        {{- else }}
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels:
                    {{- include "rankwarden.selector" . | nindent 20 }}
        {{- end }}
      volumes:
        {{- if not $claims }}
        - name: evidence
          {{- with $claimName }}
          persistentVolumeClaim: {claimName: {{ quote . }}}
          {{- else }}
          emptyDir: {}
          {{- end }}
        {{- end }}
        {{- range .Values.extraVolumes }}
        - {{ toJson . }}
        {{- end }}
      containers:
        - name: operator
          {{- include "rankwarden.container" . | nindent 10 }}
          args:
            - operator
            - --namespace={{ .Release.Namespace }}
            - --name={{ include "rankwarden.name" . }}
            - --port=8443
            - --metrics-port=8080
            - --image={{ include "rankwarden.image" . }}
            - --image-pull-policy={{ .Values.image.pullPolicy }}
            {{- if $isTemporary }}
            - --temporary-volume
            {{- end }}
          env:
            - {name: RANKWARDEN_POD, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: RANKWARDEN_SETTINGS, value: {{ include "rankwarden.settings" . | replace "$" "$$" | quote }}}
            {{- with .Values.incidentWebhook }}
            {{- if .secretName }}
            - name: RANKWARDEN_INCIDENT_WEBHOOK
              valueFrom: {secretKeyRef: {name: {{ quote .secretName }}, key: {{ .secretKey | quote }}}}
            {{- else if .url }}
            - {name: RANKWARDEN_INCIDENT_WEBHOOK, value: {{ .url | replace "$" "$$" | quote }}}
            {{- end }}
            {{- end }}
            {{- range .Values.extraEnv }}
            - {{ toJson . }}
            {{- end }}
          {{- with (.Values.evidence).credentialsSecret }}
          envFrom: [{secretRef: {name: {{ quote . }}}}]
          {{- end }}
          volumeMounts:
            - {name: evidence, mountPath: /evidence}
            {{- range .Values.extraVolumeMounts }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - {name: sidecars, containerPort: 8443}
            - {name: metrics, containerPort: 8080}
          startupProbe: {{ include "rankwarden.probe" (list (.Values.probes).startup 1 300) }}
          readinessProbe: {{ include "rankwarden.probe" (list (.Values.probes).readiness 2 3) }}
          livenessProbe: {{ include "rankwarden.probe" (list (.Values.probes).liveness 10 6) }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "rankwarden.metadata" . | nindent 2 }}
  namespace: {{ .Release.Namespace }}
spec:
  selector:
    {{- include "rankwarden.selector" . | nindent 4 }}
  ports:
    - {name: sidecars, port: 443, targetPort: sidecars}
---
# The operator puts its authority here. Making it here spares the operator the right to create Secrets.
apiVersion: v1
kind: Secret
metadata:
  {{- include "rankwarden.metadata" . | nindent 2 }}
  namespace: {{ .Release.Namespace }}
---
apiVersion: coordination.k8s.io/v1
kind: Lease
metadata:
  {{- include "rankwarden.metadata" . | nindent 2 }}
  namespace: {{ .Release.Namespace }}
{{- with (.Values.tls).issuerRef }}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  {{- include "rankwarden.metadata" $ | nindent 2 }}
  namespace: {{ $.Release.Namespace }}
spec:
  secretName: {{ include "rankwarden.foreignSecret" $ }}
  dnsNames: [{{ include "rankwarden.name" $ }}.{{ $.Release.Namespace }}.svc]
  issuerRef: {{ toJson . }}
{{- end }}
