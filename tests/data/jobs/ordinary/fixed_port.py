"""A job with its own port has the same name each time, so it can find its checkpoints."""

# flags: --nproc-per-node 1 --master-port 19731

import os

from common import say

say(os.environ["TORCHELASTIC_RUN_ID"])
