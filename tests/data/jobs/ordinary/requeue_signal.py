"""The scheduler's signal reaches the launcher, and the rank saves."""

# flags: --nproc-per-node 1 --signals-to-handle SIGTERM,SIGUSR1

import os
import signal
import sys
import time
from pathlib import Path


def save(number, frame):
    Path("saved").write_text(signal.Signals(number).name)
    sys.exit(0)


signal.signal(signal.SIGUSR1, save)
while not (launcher := Path("../launcher").read_text()):
    time.sleep(0.05)
os.kill(int(launcher), signal.SIGUSR1)
time.sleep(999)
