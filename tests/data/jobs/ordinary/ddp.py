"""DDP with a sampler, loader workers and a final save."""

from pathlib import Path

import torch
import torch.distributed as dist
from common import RANK

dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
data = torch.utils.data.TensorDataset(torch.randn(64, 4))
sampler = torch.utils.data.DistributedSampler(data)
for (batch,) in torch.utils.data.DataLoader(data, 4, sampler=sampler, num_workers=1):
    model(batch).square().mean().backward()
    for weight in model.parameters():
        weight.data -= 0.1 * weight.grad
        weight.grad = None
dist.destroy_process_group()
if RANK == 0:
    Path("weights").write_text(str(model.module.weight.tolist()))
