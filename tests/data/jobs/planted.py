"""Plants a fault in a framework's training loop, through PyTorch's hook after each optimizer step.

The file `fault` gets the time at which it fired, and `first-step-RESTARTS-RANK` that of each
attempt's first step. With GATE, the first attempt waits for that file a step before the fault.
"""

import json
import os
import signal
import time
from itertools import count
from pathlib import Path

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

STEPS, FAULT_STEP, SAVE_EVERY = 6, 5, 3


def strike(fault):
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    Path("fault").write_text(str(time.time()))
    if fault == "sleeps":
        time.sleep(999)  # marks: sleeps
    elif fault == "sticks":
        torch.cuda._sleep(1 << 42)
    else:
        os.kill(os.getpid(), signal.SIGKILL)


def plant(fault, culprit):
    assert fault in ("none", "sleeps", "sticks", "killed"), fault
    rank, steps = os.environ["RANK"], count(1)
    # Not every launcher counts restarts in the same variable.
    restarts = int(Path("fault").exists())

    def after_step(optimizer, *_):
        # A framework's wrapper of an optimizer calls the hook too.
        if not isinstance(optimizer, torch.optim.Adam | torch.optim.AdamW):
            return
        step = next(steps)
        if step == 1:
            Path(f"new-{rank}").write_text(json.dumps({"step": time.time()}))
            os.replace(f"new-{rank}", f"first-step-{restarts}-{rank}")
        if (step, restarts) == (FAULT_STEP - 1, 0) and "GATE" in os.environ:
            Path(f"at-gate-{rank}").touch()
            while not Path(os.environ["GATE"]).exists():
                time.sleep(0.05)
        if (step, restarts, rank) == (FAULT_STEP, 0, culprit) and fault != "none":
            strike(fault)

    register_optimizer_step_post_hook(after_step)
