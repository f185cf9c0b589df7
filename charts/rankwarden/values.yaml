# After a change here, run hack/chart.py: it writes values.schema.json and the tables in README.md.

# The image of the operator, and of the containers that it adds to jobs' pods.
image:
  # No image is published: build one, and name it here.
  repository: rankwarden
  # By default the chart's appVersion. `TAG@sha256:DIGEST` pins it.
  tag: ""
  # `Always`, `IfNotPresent` or `Never`.
  pullPolicy: IfNotPresent

# For the operator's own pods, its probes and the hooks. See also `sidecars.imagePullSecrets`.
imagePullSecrets: []

# One replica leads, and the others stand by.
replicas: 2
# How long the others wait for a leader that has died. At least 3.
leaseSeconds: 15
# A job with more pods than this fails at once.
maxReplicas: 16384

# Of the operator and the hooks.
resources:
  requests: {cpu: 100m, memory: 128Mi}
# Of the operator and the hooks.
nodeSelector: {}
# Of the operator and the hooks.
tolerations: []
# Of the operator; the hooks take its `nodeAffinity`. By default the replicas prefer different nodes.
affinity: {}
# Of the operator.
topologySpreadConstraints: []
# Of the operator and the hooks.
priorityClassName: ""
# Added to the pods of the operator and the hooks.
podLabels: {}
# Added to the pods of the operator and the hooks.
podAnnotations: {}
# Replaces that of their pods, which passes Pod Security `restricted` and has `fsGroup: 65532`.
podSecurityContext: {}
# Replaces that of their containers, which passes Pod Security `restricted`.
securityContext: {}
# For the operator's service account, as for a cloud identity that may write to `evidence.url`.
serviceAccountAnnotations: {}
# More variables for the operator, such as `RANKWARDEN_LOG`.
extraEnv: []
# More volumes for the operator, as for an object store's key file.
extraVolumes: []
# Where those are mounted.
extraVolumeMounts: []

# Fields such as `periodSeconds` for the kubelet's probes of the operator, which ask for `/healthz`.
probes:
  # By default it has 5 minutes to get its certificate and listen.
  startup: {}
  # By default it is asked every 2 seconds.
  readiness: {}
  # By default it is restarted after a minute without an answer.
  liveness: {}

# Keeps a drain from evicting all replicas at once.
podDisruptionBudget:
  # Installs the budget.
  enabled: true
  # A number or a share. At 1 it lets a single replica be drained too.
  maxUnavailable: 1

# Closes all of the operator's ports but two. Port 8443 is open to every address, since the API
# server and agents on the host network match no selector.
networkPolicy:
  # Installs the policy, and one that lets the hooks out.
  enabled: false
  # The peers that may read the metrics on port 8080. By default all.
  metricsFrom: []
  # Egress rules. By default all is allowed. Yours must allow the API server and, if they are used,
  # DNS, `evidence.url` and the incident webhook.
  egress: []

# The ClusterRoles `NAME-view`, `NAME-edit` and `NAME-quarantine`, for users.
userRoles:
  # Adds the first two to Kubernetes' own `view`, `edit` and `admin`.
  aggregate: true

# Jobs that Helm runs with our image.
hooks:
  # Before an install or upgrade, brings the CRDs up to date if they differ from the chart's.
  upgradeCrds: true
  # After an uninstall, deletes every NodeQuarantine and its probe, and takes our taint, label and
  # annotation off the nodes.
  releaseNodes: true

# The containers that are added to each pod of a job.
sidecars:
  # Added to each pod. Such a Secret must exist in the job's namespace. A pod that names any Secret
  # no longer gets those of its service account.
  imagePullSecrets: []
  # Equal requests and limits keep a Guaranteed pod Guaranteed. Other attached pods get the least that
  # their namespace allows.
  resources:
    requests: {cpu: 200m, memory: 256Mi}
    limits: {cpu: 200m, memory: 256Mi}

# Pods with the label `rankwarden.dev/watch` get an agent from a webhook.
attach:
  # `false`: no webhook is installed, and no pod is changed. Pods that have an agent stay watched.
  enabled: true

# By default the operator makes and renews its own certificates. Running pods trust the authority
# that there was when they were made, so change these only while no job runs.
tls:
  # A Secret with `tls.crt`, `tls.key` and `ca.crt`, for the name `NAME.NAMESPACE.svc` of the Service.
  secretName: ""
  # Has cert-manager fill such a Secret, as in `{kind: ClusterIssuer, name: my-ca}`. It must be an
  # issuer that gives out `ca.crt`, and whose authority outlasts your jobs.
  issuerRef: {}

# Which nodes are taken out of service, and how they come back.
quarantine:
  # Records a NodeQuarantine, but taints nothing. The job still avoids the node.
  reportOnly: false
  # `automatic`: a node is released when it passes its probe. `manual`: only by an administrator.
  release: automatic
  # The cap on quarantined nodes: a share of the nodes with GPUs (at least one), or a number.
  maxNodes: 5%
  # The breaker: how many nodes the operator may quarantine within an hour.
  maxPerHour: 10
  # Without hardware evidence, jobs of this many different programs must fail on a node within a
  # day. 0: never.
  jobsToBlame: 3
  # Node conditions that count as hardware evidence when a job fails on the node.
  fatalConditions:
    # NVSentinel
    - GpuMemWatch
    - GpuNvlinkWatch
    - GpuPcieWatch
    - GpuThermalWatch
    - SysLogsXIDError
    - SysLogsSXIDError
    - SysLogsGPUFallenOff
    # node-problem-detector
    - KernelDeadlock
    - ReadonlyFilesystem
    - CperHardwareErrorFatal
  # The resource that counts a node's GPUs.
  gpuResource: nvidia.com/gpu
  dra:
    # For nodes without that resource: the driver whose ResourceSlices list their GPUs.
    driver: gpu.nvidia.com
    # The DeviceClass by which the probe claims them.
    deviceClass: gpu.nvidia.com
  # The wait before the probe. It doubles with each quarantine that follows the last within a week.
  wait: 5m
  # The longest such wait.
  maxWait: 24h
  probe:
    # By default our own image, which has no NCCL. Name one that has, and the all-reduce is tested too.
    image: ""
    # By default `/rankwarden/rankwarden check`. Exit code 0 is a pass. The variables `NODE_NAME` and
    # `EXPECTED_GPUS` are set.
    command: []
    # Whether `command` also tests the node's network and speed. If not, a node that is quarantined
    # for those is not probed, and stays out until an administrator releases it.
    testsNetwork: false
    # A probe that takes longer has failed.
    timeout: 15m
    # Besides all the node's GPUs.
    resources: {}
    # As `nvidia`, where that is not the default runtime.
    runtimeClassName: ""
    # By default one that passes Pod Security `restricted`.
    securityContext: {}

# Where the bundles of incidents are kept.
evidence:
  # An object store, as `s3://BUCKET/FOLDER`, `gs://...` or `az://...`. By default the operator's volume.
  url: ""
  # A Secret whose keys become variables, such as `AWS_ACCESS_KEY_ID`, `AWS_ENDPOINT` or
  # `AZURE_STORAGE_ACCOUNT_NAME`.
  credentialsSecret: ""
  # A PersistentVolumeClaim for the operator's volume: ReadWriteMany, unless `replicas` is 1.
  existingClaim: ""
  # Without `url` and `existingClaim`, gives each replica a claim of its own if there is a StorageClass
  # for it. Otherwise each has an emptyDir, and moves its bundles to another replica when it exits.
  persistent: true
  # By default the cluster's default class. Name one where Helm cannot look that up, as under Argo CD.
  storageClass: ""
  # The size of each such claim, at the first install. Keep it above `maxMebibytes`.
  claimSize: 4Gi
  # Bundles are deleted past this age.
  maxAge: 14d
  # Bundles are deleted to stay within this size.
  maxMebibytes: 2048

# The `Incident` resources, which outlive their jobs.
incidents:
  # They are deleted past this age.
  maxAge: 90d
  # Past this number in the cluster, the namespace that has the most loses its oldest.
  maxCount: 10000

# An `NcclJob` whose template has one of these as its `schedulerName` gets a PodGroup of that kind:
# `volcano`, `kai` or `coscheduling`.
gangSchedulers: {volcano: volcano, kai-scheduler: kai, scheduler-plugins-scheduler: coscheduling}

# For the Prometheus Operator and Grafana. The metrics themselves are always served, on port 8080.
monitoring:
  podMonitor:
    # Installs a PodMonitor. Its CRD must exist.
    enabled: false
    # The time between scrapes.
    interval: 15s
    # The labels by which your Prometheus selects PodMonitors.
    labels: {}
  prometheusRule:
    # Installs the alerts as a PrometheusRule. Its CRD must exist.
    enabled: false
    # The labels by which your Prometheus selects rules.
    labels: {}
  dashboards:
    # Installs the dashboards for Grafana's sidecar.
    enabled: false
    # Where they go. By default the release's namespace.
    namespace: ""
    # The labels by which the sidecar finds them.
    labels: {grafana_dashboard: "1"}
    # Their annotations, as for a folder in Grafana.
    annotations: {}
  # The address of your copy of `docs/reference/alerts.md`, for the alerts to link to.
  runbookUrl: ""

# Each incident is posted there as JSON, in a form that Slack takes.
incidentWebhook:
  # The address. Whoever may read the operator's pod can read it.
  url: ""
  # A Secret in the operator's namespace that holds the address, in place of `url`.
  secretName: ""
  # The key in that Secret.
  secretKey: url
