"""With no timeout set, ordinary scripts give the same result under `run` as under torchrun."""

import json
import os
import re
import resource
import shlex
import subprocess
from dataclasses import dataclass

import pytest

from support.paths import JOBS, ROOT
from support.system import environments
from support.waiting import PATIENCE, wait_for

ORDINARY = JOBS / "ordinary"
SCRIPTS = sorted(it.stem for it in ORDINARY.glob("*.py") if it.stem != "common")
FAILING = {"raises", "exits_with_a_code", "segfaults", "saves_on_sigterm", "ignores_sigterm"}
FAILING |= {"requeue_signal"}
# Each rank's variables, before its script can change them.
SITECUSTOMIZE = """
import json, os
if "RANK" in os.environ:
    name = "{VARIABLES}/{TORCHELASTIC_RESTART_COUNT}-{RANK}".format(**os.environ)
    if not os.path.exists(name):
        with open(name, "w") as file:
            json.dump(dict(os.environ), file)
"""
REFERENCE = (ROOT / "docs/reference/run.md").read_text()
MANUAL = REFERENCE.split("### Variables that differ")[1].split("\n#")[0]


@dataclass
class Result:
    succeeded: bool
    files: dict
    out: list
    # The lines that the script has written there, and not its launcher or a library.
    err: list
    variables: dict


def launch(folder, launcher, script):
    flags = re.search(r"^# flags: (.*)", (ORDINARY / f"{script}.py").read_text(), re.M)
    flags = ["--nproc-per-node", "2", *shlex.split(flags[1] if flags else "")]
    program = script if "-m" in flags else ORDINARY / f"{script}.py"
    for name in ("work", "tmp", "variables"):
        (folder / name).mkdir(parents=True)
    (folder.parent / "sitecustomize.py").write_text(SITECUSTOMIZE)
    (folder / "in").write_text("typed")
    own = {
        "TMPDIR": f"{folder}/tmp",
        "VARIABLES": f"{folder}/variables",
        "XDG_STATE_HOME": str(folder),
        "PWD": f"{folder}/work",
    }
    env = (
        os.environ | own | {"PYTHONPATH": f"{folder.parent}:{ORDINARY}", "GLOO_SOCKET_IFNAME": "lo"}
    )
    env |= {"CUDA_VISIBLE_DEVICES": "5,3,1", "PYTHONDONTWRITEBYTECODE": "1"}
    limit = (512, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    with (
        open(folder / "in") as stdin,
        open(folder / "out", "w") as out,
        open(folder / "err", "w") as err,
        open(folder / "launcher", "w") as pid,
    ):
        process = subprocess.Popen(
            [*launcher, *flags, program, "--role", "a b", "-m"],
            **{"stdin": stdin, "stdout": out, "stderr": err, "env": env, "cwd": folder / "work"},
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, limit),
        )
        pid.write(str(process.pid))
    try:
        code = process.wait(PATIENCE)
    finally:
        process.terminate()
    is_ours = lambda it: it.get("VARIABLES") == own["VARIABLES"]
    wait_for(lambda: not any(map(is_ours, environments().values())), "detached processes to end")
    variables = {it.name: json.loads(it.read_text()) for it in (folder / "variables").iterdir()}
    is_scripts = re.compile(rb"(\[\w+\]:)?(rank \d:|INFO )").match
    return Result(
        code == 0,
        dict(describe(it, folder / "work") for it in (folder / "work").rglob("*") if it.is_file()),
        sorted((folder / "out").read_bytes().split(b"\n")),
        sorted(filter(is_scripts, (folder / "err").read_bytes().split(b"\n"))),
        {
            (it, name): text
            for it, all in variables.items()
            for name, text in all.items()
            if name not in own
        },
    )


def describe(file, root):
    """A run's log folder has a random name, and an error file has a time."""
    name = re.sub(r"^logs/[^/]+", "logs/RUN", str(file.relative_to(root)))
    if file.name == "error.json":
        return name, json.loads(file.read_text())["message"]["message"]
    return name, file.read_bytes()


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_script_comes_to_the_same_end(script, tmp_path_factory):
    # A data loader has a socket in TMPDIR, whose path must be short.
    tmp_path = tmp_path_factory.mktemp("job")
    theirs = launch(tmp_path / "theirs", ["torchrun"], script)
    ours = launch(tmp_path / "ours", [os.environ["RANKWARDEN_BINARY"], "run"], script)
    said = "".join((tmp_path / side / "err").read_text()[-3000:] for side in ("theirs", "ours"))
    assert theirs.succeeded == ours.succeeded == (script not in FAILING), said
    assert (ours.files, ours.out, ours.err) == (theirs.files, theirs.out, theirs.err), said
    # A rank that is stopped at once may not have got to write its variables.
    ranks = {rank for rank, _ in ours.variables} & {rank for rank, _ in theirs.variables}
    differing = {
        name
        for (rank, name), _ in ours.variables.items() ^ theirs.variables.items()
        if rank in ranks
    }
    assert ranks and not {name for name in differing if not re.search(f"`{name}[`=]", MANUAL)}


def test_every_way_to_write_a_flag_of_torchruns_is_understood():
    from torch.distributed.run import get_args_parser

    parser = get_args_parser()
    actions = parser._option_string_actions
    # PyTorch 2.16 has these too.
    for name in {"exit-barrier-timeout", "log-line-prefix-template", "print-completion"}:
        if f"--{name}" not in actions:
            parser.add_argument(f"--{name}", "--" + name.replace("-", "_"))
    for name, action in actions.items():
        # Its shortest abbreviation, which is the one that a flag of ours could make ambiguous.
        fits = lambda start, action=action: all(
            it is action for n, it in actions.items() if n.startswith(start)
        )
        shortest = next((name[:n] for n in range(3, len(name)) if fits(name[:n])), name)
        # `--p` could also be our `--policy`, and stands for a flag that is refused anyway.
        for spelling in {name, shortest} - {"-h", "--h", "--help", "--p"}:
            # The parser complains of the first flag that it does not know.
            value = [] if action.nargs == 0 else ["1"]
            command = [os.environ["RANKWARDEN_BINARY"], "run", spelling, *value, "--zzz"]
            said = subprocess.run(command, capture_output=True, text=True).stderr
            assert "'--zzz'" in said or "invalid value '1' for" in said, f"{spelling}: {said}"
