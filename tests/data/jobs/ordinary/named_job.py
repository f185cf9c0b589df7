"""The job has a name and an address."""

# flags: --rdzv-backend c10d --rdzv-endpoint localhost:0 --rdzv-id job42 --local-addr 127.0.0.2

import os

from common import say

say(os.environ["TORCHELASTIC_RUN_ID"], os.environ["MASTER_ADDR"])
