# An ordinary Job with a bug: rank 1 hangs after 20 steps. It needs no GPU.
apiVersion: batch/v1
kind: Job
metadata:
  name: hang
spec:
  template:
    metadata:
      labels:
        rankwarden.dev/watch: observe
    spec:
      restartPolicy: Never
      containers:
        - name: trainer
          image: pytorch/pytorch:2.11.0-cuda13.0-cudnn9-runtime
          command: [torchrun, --nproc-per-node=2, /scripts/hang.py]
          volumeMounts: [{name: scripts, mountPath: /scripts}]
      volumes: [{name: scripts, configMap: {name: hang}}]
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: hang
data:
  hang.py: |
    import time

    import torch
    import torch.distributed as dist


    def next_batch(step):
        if step == 20 and dist.get_rank() == 1:
            time.sleep(3600)
        return torch.ones(8)


    dist.init_process_group("gloo")
    for step in range(100):
        dist.all_reduce(next_batch(step))
