"""Each attempt has its own logs, and a recorded error is among them."""

# flags: --nproc-per-node 1 --max-restarts 1 --log-dir logs --redirects 1

from common import ATTEMPT, say
from torch.distributed.elastic.multiprocessing.errors import record


@record
def main():
    say("attempt", ATTEMPT)
    assert ATTEMPT == 1


main()
