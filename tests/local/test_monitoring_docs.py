"""The manual has every metric and every alert, and no other."""

import re

from support.paths import ROOT

REFERENCE = ROOT / "docs/reference"


def found(pattern, *paths):
    return {it for path in paths for it in re.findall(pattern, path.read_text(), re.M)}


def test_every_metric_is_listed():
    exported = found(
        r'"(rankwarden_[a-z_]+)",',
        ROOT / "operator/src/meters.rs",
        *ROOT.glob("operator/src/monitor/*.rs"),
    )
    assert exported and found(r"^\| `(rankwarden_\w+)`", REFERENCE / "metrics.md") == exported


def test_every_alert_has_a_section_in_the_runbook():
    alerts = found(r"- alert: (\w+)", ROOT / "charts/rankwarden/alerts/rules.yaml")
    assert alerts and found(r"^## (Rankwarden\w+)", REFERENCE / "alerts.md") == alerts
