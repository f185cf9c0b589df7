"""Arguments, input, limits, signal settings and the path are as the launcher got them."""

# flags: --nproc-per-node 1

import os
import resource
import signal
import sys

from common import say

say(sys.argv[1:], sys.stdin.read(), sys.flags, sys.path, __name__, os.umask(0))
say([resource.getrlimit(it) for it in (resource.RLIMIT_NOFILE, resource.RLIMIT_STACK)])
say([signal.getsignal(it) for it in (signal.SIGTERM, signal.SIGUSR1, signal.SIGPIPE)])
say(signal.pthread_sigmask(signal.SIG_BLOCK, []), os.sched_getaffinity(0))
say(os.getsid(0) == os.getpid(), sorted(os.listdir("/proc/self/fd")))
