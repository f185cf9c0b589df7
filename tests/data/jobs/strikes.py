"""Plants the faults in the variable FAULTS: a JSON list, as `support/rescue.py` writes it.

Each fault that fires appends a line to the file `struck`.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

import torch

# Other launchers count restarts in different ways. Their jobs get only one fault.
ATTEMPT = int(os.environ.get("RANKWARDEN_ATTEMPT", 1 + Path("struck").exists()))
FAULTS = [it for it in json.loads(os.environ.get("FAULTS", "[]")) if it["attempt"] == ATTEMPT]
# These phases are within rankwarden's own code, and are known by the files that it opens.
FILES = {"saving": "/partial-", "noting": ".records.", "checking": "/data-", "reporting": "outcome"}
poisoned = []


def reach(phase, step=None, micro=None):
    rank = int(os.environ["RANK"])
    for fault in FAULTS:
        is_due = step in (None, fault["step"]) and micro in (None, fault["micro"])
        if fault["phase"] == phase and fault["rank"] == rank and is_due:
            FAULTS.remove(fault)
            with open("struck", "a") as struck:
                print(json.dumps(fault | {"time": time.time()}), file=struck)
            return strike(fault["how"])


def strike(how):
    if how in ("kill", "stop"):
        os.kill(os.getpid(), {"kill": signal.SIGKILL, "stop": signal.SIGSTOP}[how])
    elif how == "sleep":
        time.sleep(999)
    elif how == "raise":
        raise KeyError(f"planted in attempt {ATTEMPT}")
    elif how == "exit":
        os._exit(3)
    elif how == "assert":
        torch.ones(2, device="cuda")[torch.tensor([9], device="cuda")].sum().item()
    elif how == "stick":
        torch.cuda._sleep(1 << 42)
    elif how == "poison":
        poisoned[0].data[-1, -1] = float("nan")
    elif how == "corrupt":
        for file in Path(os.environ["RANKWARDEN_RESCUE_DIR"]).glob("*/copy-*/data-0"):
            data = bytearray(file.read_bytes())
            data[len(data) // 2] ^= 1
            file.write_bytes(data)
    else:
        raise ValueError(how)


def watch_files():
    def on_event(event, arguments):
        if event == "open" and "/rescue/attempt-" in (path := str(arguments[0])):
            for phase, part in FILES.items():
                if part in path and (phase != "checking" or "/copy-" in path):
                    reach(phase)

    if any(it["phase"] in FILES for it in FAULTS):
        sys.addaudithook(on_event)


def note(event, **details):
    """Appends to the file `events`."""
    line = {"event": event, "attempt": ATTEMPT, "rank": int(os.environ["RANK"]), **details}
    with open("events", "a") as events:
        print(json.dumps(line | {"time": time.time()}), file=events)


def digest(model, optimizer):
    """Of this rank's weights, buffers and optimizer state."""
    import hashlib

    states = [optimizer.state.get(it, {}) for it in model.parameters()]
    tensors = [*model.parameters(), *model.buffers(), *(s[k] for s in states for k in sorted(s))]
    parts = (getattr(it, "_local_tensor", it).detach().cpu().contiguous() for it in tensors)
    return hashlib.sha256(b"".join(it.numpy().tobytes() for it in parts)).hexdigest()[:16]
