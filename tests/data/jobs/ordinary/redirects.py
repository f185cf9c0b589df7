"""Some streams go only to files."""

# flags: --log-dir logs -r 0:1,1:2 -t 1:1

import os

from common import say

say("loss 0.5")
say("a warning, really", to=2)
os.write(1, b"50%\r100%\r\n")
