"""A command that fetches the data fails twice."""

# flags: --nproc-per-node 1 --max-restarts 3

import subprocess

from common import ATTEMPT, say

subprocess.run(["test", "-d", "/" if ATTEMPT > 1 else "missing"], check=True)
say("finished in attempt", ATTEMPT)
