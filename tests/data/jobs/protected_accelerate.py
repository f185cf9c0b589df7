"""A plain accelerate loop on one rank. Its first attempt raises after the given steps."""

import os
import sys

import rankwarden
import torch
from accelerate import Accelerator

torch.manual_seed(0)
accelerator, net = Accelerator(cpu=True), torch.nn.Linear(2, 1)
model, optimizer, loader = accelerator.prepare(
    net,
    torch.optim.AdamW(net.parameters()),
    torch.utils.data.DataLoader(torch.rand(24, 2), 4, shuffle=True),
)
step = rankwarden.protect(model, optimizer, step=0).step
first_epoch, skipped = divmod(step, len(loader))
for epoch in range(first_epoch, 3):
    loader.set_epoch(epoch)
    for batch in accelerator.skip_first_batches(loader, skipped) if skipped else loader:
        accelerator.backward(model(batch).square().mean())
        if [str(step)] == sys.argv[1:] and os.environ["RANKWARDEN_ATTEMPT"] == "1":
            raise ValueError("a bad batch")
        optimizer.step()
        optimizer.zero_grad()
        step += 1
    skipped = 0
print(net.weight.tolist())
