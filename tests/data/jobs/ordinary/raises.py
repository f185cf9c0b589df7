"""A rank fails, and no restart is allowed."""

import time

from common import RANK

if RANK == 1:
    raise KeyError("label")
time.sleep(999)
