"""What `analyze` shows: the terminal's text, the page in a real browser, and the trace."""

import json
import os
import subprocess

import pytest

from support.browser import Browser
from support.waiting import PATIENCE

MARKUP = '</title><img src=x onerror="window.ran=1"><script>window.ran=1</script>'
CONTROLS = "\x1b]0;title\x07\x9b2J\u202e"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    browser = Browser(tmp_path_factory.mktemp("profile"))
    yield browser
    browser.close()


def write_dumps(folder, side, culprit, suffix=""):
    """A square of tensor by data parallel ranks. The culprit leaves out its second tensor-parallel
    collective: its group waits there, and all others in the data-parallel one after it."""
    folder.mkdir()
    rows = [str(list(range(n * side, (n + 1) * side))) for n in range(side)]
    columns = [str(list(range(n, side * side, side))) for n in range(side)]
    for rank in range(side * side):
        row, column = divmod(rank, side)
        groups = [
            {"name": str(1 + row), "desc": f"tp{suffix}", "ranks": rows[row]},
            {"name": str(1 + side + column), "desc": f"dp{suffix}", "ranks": columns[column]},
        ]
        issued = 2 if rank == culprit else 3 if row == culprit // side else 4
        entries = []
        for n in range(issued):
            finished = rank == culprit or n < issued - 1
            entries.append(
                {
                    "record_id": n,
                    "pg_id": n % 2,
                    "process_group": [groups[n % 2]["name"], groups[n % 2]["desc"]],
                    "collective_seq_id": 1 + n // 2,
                    "profiling_name": "nccl:all_reduce",
                    "time_created_ns": 1_760_000_000_000_000_000 + n * 1_000_000,
                    "input_sizes": [[8]],
                    "input_dtypes": ["Float"],
                    "state": "completed" if finished else "scheduled",
                    "retired": finished,
                }
            )
        config = {group["name"]: group for group in groups}
        dump = {"version": "2.10", "pg_config": config, "entries": entries}
        (folder / f"nccl_trace_rank_{rank}.json").write_text(json.dumps(dump))


def analyze(folder):
    """Returns what it printed, the page's path and the trace's path."""
    page, trace = folder.with_suffix(".html"), folder.with_suffix(".trace")
    command = [os.environ["RANKWARDEN_BINARY"], "analyze", folder, "--html", page, "--trace", trace]
    done = subprocess.run(command, capture_output=True, timeout=PATIENCE)
    assert done.returncode == 0, done.stderr
    return (done.stdout + done.stderr).decode(), page, trace


def test_a_small_job_in_the_terminal_the_page_and_the_trace(browser, tmp_path):
    write_dumps(tmp_path / "job", side=2, culprit=1)
    printed, page, trace = analyze(tmp_path / "job")
    assert printed.startswith("absent: ")
    assert "rank 0 waits for rank 1 in all-reduce #2" in printed

    backgrounds = set()
    for width, scheme in [(1280, "light"), (400, "dark")]:
        browser.open(page, width, scheme)
        backgrounds.add(browser.value("getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2
    assert browser.texts("#cause") == ["absent"]
    assert browser.texts("#grid tbody th") == ["rank 1 culprit", "rank 0", "ranks 2-3"]
    assert browser.texts(".node.culprit .who") == ["rank 1"]

    events = json.loads(trace.read_text())["traceEvents"]
    names = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    stuck = [names[e["pid"]] for e in events if e.get("cat") == "unfinished"]
    assert stuck == ["rank 0:", "rank 2:", "rank 3:"]


def test_sixteen_thousand_ranks_fit_two_screens(browser, tmp_path):
    write_dumps(tmp_path / "job", side=128, culprit=9003)
    printed, page, _ = analyze(tmp_path / "job")
    assert len(printed.splitlines()) < 60
    assert page.stat().st_size < 50_000

    browser.open(page)
    rows = ["rank 9003 culprit", "ranks 8960-9002,9004-9087", "ranks 0-8959,9088-16383"]
    assert browser.texts("#grid tbody th") == rows
    assert browser.value("document.body.offsetHeight") < 1800
    fits = "t => t.getBBox().x + t.getBBox().width < t.parentNode.children[1].getBBox().width"
    assert browser.value(f"[...document.querySelectorAll('.node text')].map({fits})") == [True] * 12


def test_text_from_a_job_stays_text(browser, tmp_path):
    job = tmp_path / "job"
    write_dumps(job, side=2, culprit=1, suffix=CONTROLS + MARKUP)
    (job / "<b>\u202e\x1b[2J.json").write_text('{"version": "2.10", "entries": [')
    lines = [
        "Traceback (most recent call last):",
        '  File "/job/<i>train.py", line 7, in main',
        f"ValueError: {MARKUP}{CONTROLS}{'x' * 20_000}",
    ]
    (job / "train.log").write_text("".join(f"[rank1]: {line}\n" for line in lines))
    printed, page, trace = analyze(job)

    browser.open(page)
    shown = browser.value("document.body.innerText")
    for text in [printed, shown]:
        assert f"ValueError: {MARKUP}" in text
        assert not set(text) & set("\x1b\x07\x9b\u202e")
        assert max(map(len, text.splitlines())) < 1000
    assert "<b>" in browser.texts("#warnings")[0]
    assert browser.texts("img, script, #warnings b") == []
    assert json.loads(trace.read_text())["traceEvents"]

    # Should markup ever get through, the page's policy still keeps it from running.
    script = "Object.assign(document.createElement('script'), {textContent: 'window.ran = 1'})"
    assert browser.value(f"document.body.append({script}), window.ran") is None
