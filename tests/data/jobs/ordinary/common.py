"""What the scripts beside this one share. local/test_torchrun.py runs each under both launchers."""

import os

RANK = int(os.environ["RANK"])
ATTEMPT = int(os.environ["TORCHELASTIC_RESTART_COUNT"])


def say(*words, to=1):
    """One write, so that two ranks' lines cannot mix."""
    os.write(to, " ".join(map(str, [f"rank {RANK}:", *words])).encode() + b"\n")
