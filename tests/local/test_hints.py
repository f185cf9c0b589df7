"""A trainer's phases, on the demo's backend so that no PyTorch has to start."""

import os

RANK = """
if [ $RANK = 1 ] && [ $TORCHELASTIC_RESTART_COUNT = 0 ]; then
  echo 41 >$RANKWARDEN_RANK_DIR/step
  echo "checkpoint 2s" >$RANKWARDEN_RANK_DIR/phase
fi
exec "$0" demo-trainer --checkpoints=. --fault=absent:1
"""


def test_a_phase_has_its_own_timeout(start):
    flags = ["--nproc-per-node", 2, "--max-restarts", 1, "--stall-timeout", "20m"]
    run = start("run", *flags, "--", "sh", "-c", RANK, os.environ["RANKWARDEN_BINARY"]).finish()
    assert run.incidents == [("absent", [1], "restart")]
    assert "hint of rank 1: in the phase checkpoint, where a stall may last 2s" in run.err
    assert '"step":41' in (run.evidence(1).parent / "incident.json").read_text()
