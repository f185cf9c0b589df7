apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "rankwarden.metadata" . | nindent 2 }}
  namespace: {{ .Release.Namespace }}
spec:
  # Agents must all reach the same operator. Jobs train on while there is none.
  replicas: 1
  strategy: {type: Recreate}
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
      securityContext:
        runAsNonRoot: true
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
            - --image={{ include "rankwarden.image" . }}
            - --image-pull-policy={{ .Values.image.pullPolicy }}
          ports:
            - {name: sidecars, containerPort: 8443}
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
# The operator puts its certificate here. Making it here spares the operator the right to create Secrets.
apiVersion: v1
kind: Secret
metadata:
  {{- include "rankwarden.metadata" . | nindent 2 }}
  namespace: {{ .Release.Namespace }}
