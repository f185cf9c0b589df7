"""Lines of one rank are shown, and some are collected."""

# flags: --log-dir logs -t3 --local_ranks_filter 0 --duplicate-stderr-filters g,,,x

import os

from common import say

say("loss 0.5")
say("a warning, really", to=2)
os.write(1, b"50%\r100%\r\n")
