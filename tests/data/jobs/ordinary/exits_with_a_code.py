"""The last rank to end fails."""

import sys
import time
from pathlib import Path

from common import RANK

Path(f"result-{RANK}").write_text("partial")
while RANK == 1 and not Path("result-0").exists():
    time.sleep(0.05)
sys.exit(3 * RANK)
