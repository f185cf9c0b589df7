"""A rank fails, and its peer needs a while to save."""

import signal
import sys
import time
from pathlib import Path

from common import RANK


def save(number, frame):
    time.sleep(5)
    Path("saved").write_text(signal.Signals(number).name)
    sys.exit(0)


if RANK == 0:
    signal.signal(signal.SIGTERM, save)
    Path("ready").touch()
    time.sleep(999)
while not Path("ready").exists():
    time.sleep(0.05)
sys.exit(3)
