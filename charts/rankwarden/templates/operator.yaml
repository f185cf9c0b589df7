apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "rankwarden.metadata" . | nindent 2 }}
  namespace: {{ .Release.Namespace }}
spec:
  {{- $replicas := int (ternary .Values.replicas 2 (hasKey .Values "replicas")) }}
  replicas: {{ $replicas }}
  # A claim that only one node can mount would hold a rolling update up.
  strategy: {type: {{ ternary "Recreate" "RollingUpdate" (eq $replicas 1) }}}
  selector:
    matchLabels:
      {{- include "rankwarden.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "rankwarden.selector" . | nindent 8 }}
    spec:
      serviceAccountName: {{ include "rankwarden.name" . }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels:
                    {{- include "rankwarden.selector" . | nindent 20 }}
      volumes:
        - name: evidence
          {{- with (.Values.evidence).existingClaim }}
          persistentVolumeClaim: {claimName: {{ quote . }}}
          {{- else }}
          emptyDir: {}
          {{- end }}
      securityContext:
        runAsNonRoot: true
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: operator
          image: {{ include "rankwarden.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - operator
            - --namespace={{ .Release.Namespace }}
            - --name={{ include "rankwarden.name" . }}
            - --port=8443
            - --metrics-port=8080
            - --image={{ include "rankwarden.image" . }}
            - --image-pull-policy={{ .Values.image.pullPolicy }}
          env:
            - {name: RANKWARDEN_POD, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: RANKWARDEN_SETTINGS, value: {{ include "rankwarden.settings" . | replace "$" "$$" | quote }}}
          {{- with (.Values.evidence).credentialsSecret }}
          envFrom: [{secretRef: {name: {{ quote . }}}}]
          {{- end }}
          volumeMounts: [{name: evidence, mountPath: /evidence}]
          ports:
            - {name: sidecars, containerPort: 8443}
            - {name: metrics, containerPort: 8080}
          readinessProbe:
            httpGet: {path: /healthz, port: sidecars, scheme: HTTPS}
            periodSeconds: 2
            timeoutSeconds: 5
          resources: {{ toJson .Values.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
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
