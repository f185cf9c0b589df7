"""Only one rank is shown."""

# flags: --local-ranks-filter 1

import os

from common import say

say("loss 0.5")
say("a warning, really", to=2)
os.write(1, b"50%\r100%\r\n")
