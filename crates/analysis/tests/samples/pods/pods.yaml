apiVersion: v1
items:
- apiVersion: v1
  kind: Pod
  metadata:
    name: job-worker-0
  spec:
    nodeName: gpu-0
  status:
    phase: Running
- apiVersion: v1
  kind: Pod
  metadata:
    creationTimestamp: null
    name: job-worker-1
  spec:
    containers:
    - name: main
      resources:
        limits:
          nvidia.com/gpu: "1"
    nodeName: gpu-1
  status:
    conditions:
    - status: "False"
      type: Ready
    containerStatuses:
    - lastState: {}
      name: main
      state:
        terminated:
          exitCode: 137
          finishedAt: "2025-01-14T08:01:00Z"
          reason: OOMKilled
          startedAt: "2025-01-14T08:00:00Z"
    phase: Failed
kind: List
