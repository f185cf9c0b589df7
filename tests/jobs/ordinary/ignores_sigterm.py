"""A rank ignores SIGTERM, and is killed after the shutdown timeout."""

# flags: --shutdown-timeout 1

import signal
import sys
import time
from pathlib import Path

from common import RANK

if RANK == 0:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    Path("ready").touch()
    time.sleep(25)
    Path("survived").touch()
while not Path("ready").exists():
    time.sleep(0.05)
sys.exit(3)
