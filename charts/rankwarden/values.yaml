# The image of the operator, and of the containers that it adds to jobs' pods.
image:
  repository: rankwarden
  # By default the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent

# For the operator's own pod. A job's pods use the imagePullSecrets of its template.
imagePullSecrets: []

# The operator's resources and placement.
resources:
  requests: {cpu: 100m, memory: 128Mi}
nodeSelector: {}
tolerations: []
