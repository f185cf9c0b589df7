"""The same I/O error twice, and then the storage is back."""

# flags: --max-restarts 10

from common import ATTEMPT, RANK, say

if RANK == 1 and ATTEMPT < 2:
    raise OSError(5, "Input/output error")
if ATTEMPT == 2:
    say("finished")
