"""Output goes to files and, with a prefix, to the console."""

# flags: --log-dir logs --tee 3 --role trainer

import os

from common import say

say("loss 0.5")
say("a warning, really", to=2)
os.write(1, b"50%\r100%\r\n")
