"""The same error every third step, each time after a later checkpoint."""

# flags: --nproc-per-node 1 --max-restarts 5

from pathlib import Path

from common import ATTEMPT, say

checkpoint = Path("step")
first = int(checkpoint.read_text()) if checkpoint.exists() else 0
for step in range(first + 1, 11):
    checkpoint.write_text(str(step))
    if step % 3 == 0:
        raise ValueError("a leak has used the budget up")
say("finished in attempt", ATTEMPT)
