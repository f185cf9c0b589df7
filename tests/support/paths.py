"""Where the checkout and the test data are."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
CORPUS = ROOT / "tests/data/corpus"
JOBS = ROOT / "tests/data/jobs"
RECORDINGS = ROOT / "tests/data/recordings"
