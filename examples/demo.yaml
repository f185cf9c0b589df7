# The demo's trainer on three nodes, for about half a minute. It needs no GPU.
# Delete one of its pods while it runs, or add --fault=absent:3 to its command.
apiVersion: rankwarden.dev/v1alpha1
kind: NcclJob
metadata:
  name: demo
spec:
  replicas: 3
  ranksPerPod: 2
  watch: {stallTimeout: 10s}
  template:
    spec:
      containers:
        - name: trainer
          image: rankwarden:0.1.0 # the image that you gave the chart
          command: [rankwarden, demo-trainer, --checkpoints=/checkpoints, --steps=600, --step-time=50ms]
          volumeMounts: [{name: checkpoints, mountPath: /checkpoints}]
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
      # Every rank keeps a checkpoint, and a new pod gets the latest from its peers.
      volumes: [{name: checkpoints, emptyDir: {}}]
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: DoNotSchedule
          nodeTaintsPolicy: Honor
          labelSelector: {matchLabels: {rankwarden.dev/job: demo}}
