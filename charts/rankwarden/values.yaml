# The image of the operator, and of the containers that it adds to jobs' pods.
image:
  repository: rankwarden
  # By default the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent

# For the operator's own pods and its probes. See also sidecars.imagePullSecrets.
imagePullSecrets: []

# One replica leads, and the others stand by.
replicas: 2
# How long the others wait for a leader that has died.
leaseSeconds: 15
# A job with more pods than this fails at once.
maxReplicas: 16384

# The operator's resources and placement.
resources:
  requests: {cpu: 100m, memory: 128Mi}
nodeSelector: {}
tolerations: []
# For its service account, as for a cloud identity that may write to evidence.url.
serviceAccountAnnotations: {}

# The two containers that are added to each pod of a job.
sidecars:
  # Added to each pod. Such a Secret must exist in the job's namespace. A pod that names any Secret
  # no longer gets those of its service account.
  imagePullSecrets: []
  # Equal requests and limits keep a Guaranteed pod Guaranteed.
  resources:
    requests: {cpu: 200m, memory: 256Mi}
    limits: {cpu: 200m, memory: 256Mi}

# Pods with the label rankwarden.dev/watch get an agent from a webhook.
attach:
  # false: no webhook is installed, and no pod is changed. Pods that have an agent stay watched.
  enabled: true

# By default the operator makes and renews its own certificates. Running pods trust the authority
# that there was when they were made, so change these only while no job runs.
tls:
  # A Secret with tls.crt, tls.key and ca.crt, for the name NAME.NAMESPACE.svc of the Service.
  secretName: ""
  # Has cert-manager fill such a Secret, as in {kind: ClusterIssuer, name: my-ca}. It must be an
  # issuer that gives out ca.crt, and whose authority outlasts your jobs.
  issuerRef: {}

quarantine:
  # Records a NodeQuarantine, but taints nothing. The job still avoids the node.
  reportOnly: false
  # automatic: a node is released when it passes its probe. manual: only by an administrator.
  release: automatic
  # The cap on quarantined nodes: a share of the nodes with GPUs (at least one), or a number.
  maxNodes: 5%
  # The breaker: how many nodes the operator may quarantine within an hour.
  maxPerHour: 10
  # Without hardware evidence, jobs of this many different programs must fail on a node within a day. 0: never.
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
  gpuResource: nvidia.com/gpu
  # The wait before the probe. It doubles with each quarantine that follows the last within a week.
  wait: 5m
  maxWait: 24h
  probe:
    # By default our own image, which has no NCCL. Name one that has, and the all-reduce is tested too.
    image: ""
    # By default `/rankwarden/rankwarden check`. Exit code 0 is a pass. The variables NODE_NAME and
    # EXPECTED_GPUS are set.
    command: []
    timeout: 15m
    # Besides all the node's GPUs.
    resources: {}
    runtimeClassName: ""
    # By default one that passes Pod Security restricted.
    securityContext: {}

evidence:
  # An object store, as s3://BUCKET/FOLDER, gs://... or az://... By default the operator's volume.
  url: ""
  # A Secret whose keys become variables, such as AWS_ACCESS_KEY_ID, AWS_ENDPOINT or AZURE_STORAGE_ACCOUNT_NAME.
  credentialsSecret: ""
  # A PersistentVolumeClaim for the operator's volume: ReadWriteMany, unless replicas is 1. Without
  # one, each replica has an emptyDir, which outlives the jobs' pods but not its own.
  existingClaim: ""
  # Bundles are deleted past this age, and to stay within this size.
  maxAge: 14d
  maxMebibytes: 2048
