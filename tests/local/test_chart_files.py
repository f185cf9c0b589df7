"""The chart's schema and README follow from its values.yaml."""

import shutil
import subprocess

import pytest

from support.paths import ROOT

CHART = ROOT / "charts/rankwarden"


def generate(folder, more=""):
    shutil.copy(CHART / "README.md", folder)
    (folder / "values.yaml").write_text((CHART / "values.yaml").read_text() + more)
    return subprocess.run([ROOT / "hack/chart.py", folder], capture_output=True, text=True)


def test_the_schema_and_the_readme_are_not_stale(tmp_path):
    generate(tmp_path).check_returncode()
    for name in ["values.schema.json", "README.md"]:
        assert (CHART / name).read_text() == (tmp_path / name).read_text(), "run hack/chart.py"


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ("new:\n  value: 1\n", "new.value needs a comment"),
        ("# Words.\nnew: [a, b]\n", "new needs an entry in SHAPES"),
    ],
)
def test_a_value_that_cannot_be_described_is_refused(tmp_path, more, words):
    assert words in generate(tmp_path, more).stderr
