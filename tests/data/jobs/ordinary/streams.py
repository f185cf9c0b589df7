"""Both streams, through logging, with bytes that are no text and a last line left open."""

# flags: --nproc-per-node 1

import logging
import os

from common import say

logging.basicConfig(level=logging.INFO, format="%(levelname)s %(message)s")
logging.info("loading")
say("a warning", to=2)
for line in range(20_000):
    print(line, "é" * 20)
os.write(1, b"\xff\x00\r50%\r100%")
