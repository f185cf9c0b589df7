"""Flags are abbreviated, repeated and written with underscores."""

# flags: --stand --nproc_per_node=1 --nproc-p 3 --max-r 1 --max_restarts=4 --monitor-interval 1

import os

from common import say

say(os.environ["WORLD_SIZE"], os.environ["TORCHELASTIC_MAX_RESTARTS"])
