"""A rank dies of a signal in every attempt."""

# flags: --nproc-per-node 1 --max-restarts 2

import os
import resource
import signal

from common import ATTEMPT, say

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
say("attempt", ATTEMPT)
os.kill(os.getpid(), signal.SIGSEGV)
