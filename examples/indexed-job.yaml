# An ordinary indexed Job that runs PyTorch through torchrun. The one label is all that rankwarden needs.
# As it stands it trains on CPUs, over Gloo.
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  # A restart counts as a failure of each pod.
  backoffLimit: 20
  template:
    metadata:
      labels:
        rankwarden.dev/watch: observe
    spec:
      restartPolicy: Never
      subdomain: train
      containers:
        - name: trainer
          image: pytorch/pytorch:2.11.0-cuda13.0-cudnn9-runtime
          command: [torchrun, --nnodes=2, --node-rank=$(INDEX), --master-addr=train-0.train, /scripts/train.py]
          args: [--checkpoints=/checkpoints]
          env:
            - name: INDEX
              valueFrom: {fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/job-completion-index']"}}
          volumeMounts:
            - {name: scripts, mountPath: /scripts}
            - {name: checkpoints, mountPath: /checkpoints}
      volumes:
        - {name: scripts, configMap: {name: train}}
        - {name: checkpoints, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: train
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: train
data:
  # A copy of examples/train.py.
  train.py: |
    """An ordinary DDP script that resumes from its checkpoint. It knows nothing of rankwarden."""

    import argparse
    import hashlib
    import os
    import time
    from pathlib import Path

    import torch
    import torch.distributed as dist

    parser = argparse.ArgumentParser()
    parser.add_argument("--checkpoints", type=Path, default=Path("checkpoints"))
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--step-seconds", type=float, default=0.1)
    args = parser.parse_args()

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))
    optimizer = torch.optim.SGD(net.to(device).parameters(), lr=0.05)

    # Without a shared disk, each rank keeps a checkpoint and all resume from the latest.
    path = args.checkpoints / f"rank-{rank}.pt"
    path.parent.mkdir(parents=True, exist_ok=True)
    saved = [(0, net.state_dict())] * ranks
    dist.all_gather_object(saved, torch.load(path, "cpu") if path.exists() else saved[0])
    done, weights = max(saved, key=lambda checkpoint: checkpoint[0])
    net.load_state_dict(weights)

    model = torch.nn.parallel.DistributedDataParallel(net)
    # DDP reorders its buckets after the first pass. Making that pass now keeps the order of
    # additions, and so every bit of the weights, the same wherever the run resumes.
    model(torch.zeros(1, 8, device=device)).sum().backward()

    for step in range(done + 1, args.steps + 1):
        batch = torch.randn(64, 8, generator=torch.Generator().manual_seed(step * ranks + rank))
        batch = batch.to(device)
        loss = torch.nn.functional.mse_loss(model(batch), batch.sin().sum(1, keepdim=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 20 == 0:
            torch.save((step, net.state_dict()), path.with_suffix(".new"))
            path.with_suffix(".new").replace(path)
            if rank == 0:
                print(f"step {step} loss {loss.item():.4f}")
        time.sleep(args.step_seconds)

    if rank == 0:
        values = torch.nn.utils.parameters_to_vector(net.parameters()).tolist()
        print("weights", hashlib.sha256(repr(values).encode()).hexdigest()[:16])
    dist.destroy_process_group()
