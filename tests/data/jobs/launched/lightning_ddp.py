"""Lightning's DDP on two ranks. It resumes from its last checkpoint, or from that of a requeue.

lightning_ddp.py NODES [--until-requeued]

With --until-requeued it trains until Slurm requeues it, and then finishes.
"""

import os
import signal
import sys
import time
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from faults import NextFault

STEPS = 8
NODES = int(sys.argv[1])
REQUEUES = "--until-requeued" in sys.argv and "SLURM_RESTART_COUNT" not in os.environ


def say(text):
    os.write(1, f"{text}\n".encode())


def wait_for_usr1(rank):
    """Lightning saves inside its handler, which hangs if another rank is in a collective."""
    handled, save_and_requeue = [], signal.getsignal(signal.SIGUSR1)

    def handler(*args):
        say(f"rank {rank} got SIGUSR1")
        save_and_requeue(*args)
        handled.append(True)

    signal.signal(signal.SIGUSR1, handler)
    say(f"rank {rank} waits for SIGUSR1")
    while not handled:
        time.sleep(0.05)


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)
        self.fault = NextFault()

    def on_train_start(self):
        say(f"rank {self.global_rank} starts at step {self.global_step}")

    def training_step(self, batch):
        self.fault.at_step(self.global_step, self.global_rank)
        if REQUEUES and self.global_step == STEPS // 2:
            wait_for_usr1(self.global_rank)
        return self.layer(batch).pow(2).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


every_epoch = ModelCheckpoint("checkpoints", save_last=True)
trainer = lightning.Trainer(
    accelerator="cpu",
    strategy="ddp",
    num_nodes=NODES,
    devices=2 // NODES,
    max_steps=-1 if REQUEUES else STEPS,
    max_epochs=-1,
    callbacks=[every_epoch] if "FAULTS" in os.environ else [],
    enable_checkpointing="FAULTS" in os.environ,
    logger=False,
    enable_progress_bar=False,
    enable_model_summary=False,
)
# An epoch is two steps on each rank.
data = torch.utils.data.DataLoader(torch.eye(4))
last = Path("checkpoints/last.ckpt")
trainer.fit(Model(), data, ckpt_path=last if last.exists() else None)
say(f"rank {trainer.global_rank} of {trainer.world_size} finished at step {trainer.global_step}")
