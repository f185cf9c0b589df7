"""Each rank sees one GPU."""

# flags: --virtual-local-rank

import os

from common import say

say(os.environ["LOCAL_RANK"], os.environ["CUDA_VISIBLE_DEVICES"])
