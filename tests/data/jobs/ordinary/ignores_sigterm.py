"""The job is told to end. A rank ignores that, and is killed after the shutdown timeout."""

# flags: --shutdown-timeout 1 --nproc-per-node 1

import os
import signal
import time
from pathlib import Path

signal.signal(signal.SIGTERM, signal.SIG_IGN)
Path("ready").touch()
while not (launcher := Path("../launcher").read_text()):
    time.sleep(0.05)
os.kill(int(launcher), signal.SIGTERM)
time.sleep(25)
Path("survived").touch()
