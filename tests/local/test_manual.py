"""The manual agrees with the code, and its commands work. cluster/ runs those that need one."""

import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
from functools import cache

import pytest

from support.manual import DOCS, FENCE, PAGES, PIECES, WAYS, Parsed, Reader, pieces
from support.paths import CORPUS, ROOT

# Stands for the reader's own script.
TRAINER = "import os\nopen('ran-' + os.environ.get('RANK', '0'), 'w').close()\n"


def prose(path):
    return FENCE.sub("", path.read_text())


def section(page, heading):
    return prose(DOCS / page).split(f"\n## {heading}\n")[1].split("\n## ")[0]


def test_every_block_is_run_or_listed_with_a_reason():
    assert [str(piece) for piece in PIECES if not piece.way] == []
    assert [page.name for page in PAGES if re.search("```|~~~", prose(page))] == []
    assert WAYS.keys() - {piece.pattern for piece in PIECES} == set()


def test_every_link_leads_to_a_file_and_a_heading():
    def anchors(path):
        headings = re.findall(r"^#+ (.*)", prose(path), re.M)
        return {re.sub(r"[^\w -]", "", it).lower().replace(" ", "-") for it in headings}

    broken, linked = [], set()
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
            name, _, anchor = link.partition("#")
            target = (page.parent / name).resolve() if name else page
            linked |= {target} - {page}
            if not target.exists() or anchor and anchor not in anchors(target):
                broken.append(f"{page.name}: {link}")
    assert broken == []
    assert set(PAGES) - linked <= {ROOT / "README.md"}


def test_the_index_lists_every_page():
    index = DOCS / "README.md"
    listed = {DOCS / name for name in re.findall(r"\]\(([^)#]+)", prose(index))}
    assert set(DOCS.rglob("*.md")) - listed == {index}


def test_the_reference_is_not_stale():
    written = runpy.run_path(ROOT / "hack/reference.py")["render"]()
    assert (DOCS / "reference/resources.md").read_text() == written, "run hack/reference.py"


def variants(path, name):
    (body,) = re.findall(rf"^pub enum {name} {{(.*?)^}}", (ROOT / path).read_text(), re.M | re.S)
    return re.findall(r"^    (\w+),", body, re.M)


def kebab(name):
    return re.sub(r"\B([A-Z])", r"-\1", name).lower()


def test_every_cause_has_its_action_and_the_advice_that_verdicts_give():
    page = (DOCS / "reference/causes.md").read_text()
    table, *parts = re.split(r"^## (.*)\n", page, flags=re.M)
    sections = {
        name: " ".join(text.split()) for name, text in zip(parts[::2], parts[1::2], strict=True)
    }
    verdict = "crates/protocol/src/verdict.rs"
    actions = dict.fromkeys(map(kebab, variants(verdict, "Cause")), "Restart")
    assert sections.keys() == actions.keys()
    for causes, action in re.findall(r"(Self::.*) => Action::(\w+)", (ROOT / verdict).read_text()):
        actions |= {kebab(cause): action for cause in re.findall(r"Self::(\w+)", causes)}
    assert dict(re.findall(r"^\| \[`(.*?)`.*\| (\w+)[^|]*\|$", table, re.M)) == actions

    source = re.sub(r"\\\n *", "", (ROOT / "crates/render/src/advice.rs").read_text())
    advice = re.findall(r'Cause::(\w+)[^\n"]* => \{?\s*"(.*)"', source)
    assert {kebab(cause) for cause, _ in advice} == actions.keys() - {"unknown", "none"}
    for cause, text in advice:
        assert text in sections[kebab(cause)]
    next_time = "".join(re.findall(r'"(.*)"', source.partition("pub fn next_time")[2]))
    assert set(re.findall("`.*?`", next_time)) <= set(re.findall("`.*?`", sections["unknown"]))


def test_every_reason_is_listed():
    phases = section("guides/nccljob.md", "Read the status")
    failures = section("guides/troubleshooting.md", "Why was my job not restarted?")
    rows = re.findall(r"^\|.*", phases + failures, re.M)
    listed = re.findall(r"`(\w+)`", "".join(rows))
    assert set(variants("crates/coordinator/src/record.rs", "Reason")) <= set(listed)


@cache
def flags_of(program, *subcommand):
    program = os.environ["RANKWARDEN_BINARY"] if program == "rankwarden" else ROOT / program
    env = os.environ | {"KUBECONFIG": os.devnull}
    said = subprocess.check_output([program, *subcommand, "--help"], text=True, env=env)
    return set(re.findall(r"(?<![\w-])--?[\w-]+", said))


def test_our_commands_have_the_flags_and_the_files_that_the_manual_gives_them():
    texts = [it.text.replace("\\\n", "") for it in PIECES if it.language == "sh"]
    synopses = [it.text for it in PIECES if it.language == "text" and it.text.startswith("rankw")]
    texts += [re.sub(r"\n +", " ", it) for it in synopses]
    texts += [span for page in PAGES for span in re.findall(r"`([^`]+)`", prose(page))]
    ours = r"(?:^|kubectl |srun |-- |\| |=\w+ )(?:(rankwarden) ([a-z]+)|(hack/\w+\.py))(.*)"
    used = [found for text in texts for found in re.findall(ours, text, re.M)]
    assert len(used) > 30
    for binary, subcommand, script, rest in used:
        given = re.findall(r"(?<![\w-])--?[a-zA-Z][\w-]*", re.split(r" -- |\.py ", rest)[0])
        # A script that is given no flag may have none, and would do its work if asked for help.
        if binary or given:
            known = flags_of(binary, subcommand) if binary else flags_of(script)
            assert {it.replace("_", "-") for it in given} <= known, f"{subcommand}{script}{rest}"
    folders = r"(?<![\w/.-])(?:benchmarks|charts|cli|crds|docs|examples|fuzz|hack|tests)/[\w/.-]*"
    paths = {path for text in texts for path in re.findall(folders, text)}
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_what_is_not_run_is_well_formed(tmp_path):
    for piece in (piece for piece in PIECES if isinstance(piece.way, Parsed)):
        if piece.language == "sh":
            subprocess.run(["bash", "-n", "-c", piece.text], check=True)
        elif piece.language == "json":
            json.loads(piece.text)
        elif piece.language == "python":
            compile(piece.text, piece.page, "exec")
        elif piece.language == "rust":
            source = f"#[cfg(any())] fn example() {{ {piece.text} }}"
            rustc = ["rustc", "--edition=2024", "--crate-type=lib", "--emit=metadata", "-"]
            subprocess.run(rustc, input=source, text=True, cwd=tmp_path, check=True)
        else:
            assert piece.language in ("text", "mermaid"), piece


@pytest.fixture
def reader(tmp_path):
    """In a checkout, with the files that the manual supposes a reader to have."""
    reader = Reader(tmp_path)
    for name in ["examples", "tests"]:
        (tmp_path / name).symlink_to(ROOT / name)
    # A release build would take minutes.
    reader.write("bin/cargo", '#!/bin/sh\nshift 2\nexec rankwarden "$@"\n')
    reader.write("train.py", TRAINER)
    reader.write("upload", "#!/bin/sh\n")
    reader.write("site.yaml", pieces("site rules")[0].text)
    (tmp_path / ".cargo/bin").mkdir(parents=True)
    job = CORPUS / "nccl/absent"
    for folder in [".cache/torch", "logs"]:
        shutil.copytree(job, tmp_path / folder)
    shutil.copy(job / "rank0.log", tmp_path / "slurm-81234.out")
    reader.write(
        "dmesg-gpu-03.log", "[    1.000000] NVRM: loading NVIDIA UNIX x86_64 Kernel Module\n"
    )
    shutil.make_archive(tmp_path / "evidence", "gztar", job)
    return reader


def weighed(piece):
    is_heavy = "examples/train.py" in piece.text
    return pytest.param(piece, marks=[pytest.mark.xdist_group("heavy")] * is_heavy, id=str(piece))


@pytest.mark.parametrize("piece", [weighed(piece) for piece in pieces("local")])
def test_a_command_works_as_it_stands(reader, piece):
    reader.type(piece.text, piece.shown)
    if ranks := re.search(r"nproc.per.node.(\d+) .*(?<!/)train\.py", piece.text):
        assert len(list(reader.folder.glob("ran-*"))) == int(ranks[1])
    for name in re.findall(r"--(?:html|report) (\S+)", piece.text):
        assert (reader.folder / name).stat().st_size
    if "--report" in piece.text:
        (sample,) = pieces("report")
        assert shape(json.loads(sample.text)) == shape(
            json.loads((reader.folder / name).read_text())
        )


def shape(value):
    """All of a report but its times, and its evidence after the first."""
    if isinstance(value, dict):
        return {key: None if key.endswith("_at") else shape(it) for key, it in value.items()}
    return list(map(shape, value[:1])) if isinstance(value, list) else value


def test_the_site_rule_gives_its_cause_and_its_advice(reader):
    error = "OSError: [Errno 116] Stale file handle: '/mnt/data/7'"
    frame = '  File "train.py", line 3, in <module>'
    lines = ["Traceback (most recent call last):", frame, error]
    reader.write("job.log", "".join(f"[rank1]: {line}\n" for line in lines))
    said = reader.type("rankwarden analyze --rules site.yaml job.log --json")
    assert json.loads(said)["cause"] == "config" and "remount /mnt/data" in said


def test_the_faults_are_ones_that_comm_lib_injects(reader):
    (piece,) = pieces("fault")
    job = "rankwarden run --nproc-per-node 4 --max-restarts 1 --stall-timeout 3s -- rankwarden"
    # The delays would take 10 s.
    faults = piece.text.replace("delay=2s", "delay=2ms")
    said = reader.type(f"{faults} {job} demo-trainer --checkpoints=. --steps=60 --step-time=1ms")
    assert "attempt 1 ended, link" in said


def test_the_hints_are_written_with_a_launcher_and_do_no_harm_without(reader):
    (piece,) = pieces("hints")
    peek = "print(*(Path(os.environ['RANKWARDEN_RANK_DIR'], it).read_text() for it in NAMES))"
    watched = piece.text.replace("pass  # save here", peek.replace("NAMES", "['step', 'phase']"))
    reader.write("watched.py", f"import os\nfrom pathlib import Path\n{watched}")
    reader.type("rankwarden run watched.py", "50 checkpoint 20m\n100 checkpoint 20m")
    # Without a launcher, the package comes from the wheel.
    (reader.folder / "rankwarden").symlink_to(ROOT / "sidecar/shim/rankwarden")
    reader.type(f"python -B -c {shlex.quote(piece.text)}")
