"""`rankwarden run` as a parent: arguments, output, signals and what is left behind."""

import json
import os
import pty
import resource
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from support.system import stat_fields
from support.waiting import PATIENCE, wait_for

# A rank with a child, and a daemon in a session of its own that ignores SIGTERM.
FAMILY = "sleep 999 & (trap '' TERM; setsid sleep 999 &); "


def shell(start, script, *flags, ranks=2, **options):
    return start("run", "--nproc-per-node", ranks, *flags, "--", "sh", "-c", script, **options)


def until_ready(run, ranks=2):
    wait_for(lambda: run.out.count("ready") >= ranks, "the ranks to start")
    return run


def test_a_script_gets_its_arguments_and_torchruns_variables(start, tmp_path):
    script = tmp_path / "my script.py"
    script.write_text(
        "import json, os, sys\n"
        "names = 'RANK LOCAL_RANK WORLD_SIZE MASTER_ADDR TORCHELASTIC_RESTART_COUNT'.split()\n"
        "os.write(1, (json.dumps([os.environ[n] for n in names] + sys.argv[1:]) + '\\n').encode())"
    )
    arguments = ["--report", "a b", "--", "$HOME"]
    run = start("run", "--nproc_per_node=2", script, *arguments).finish()
    seen = sorted(json.loads(line) for line in run.out.splitlines())
    assert seen == [[rank, rank, "2", "127.0.0.1", "0", *arguments] for rank in "01"]


def test_what_torchrun_leaves_of_a_failed_job_runs_on(start):
    idle = "sh -c 'touch $0.started; until [ -e go ]; do sleep 0.1; done; touch $0.done'"
    script = f"""
        setsid {idle} detached-$RANK & {idle} child-$RANK &
        [ $RANK = 1 ] || wait
        until [ $(ls *.started | wc -l) = 4 ]; do sleep 0.05; done 2>/dev/null; exit 3"""
    run = shell(start, script)
    assert run.process.wait(PATIENCE) == 3
    assert "left processes running" in run.err
    (run.folder / "go").touch()
    wait_for(lambda: not run.processes(), "them to end")
    done = {path.stem for path in run.folder.glob("*.done")}
    assert done == {"detached-0", "detached-1", "child-1"}


def test_the_child_of_a_dead_rank_0_runs_on_though_its_store_must_be_stopped(start):
    script = """
import os, subprocess, torch.distributed as dist
dist.init_process_group("gloo")
if os.fork() == 0:  # keeps the store's connections, as a DataLoader's worker does
    subprocess.run("until [ -e go ]; do sleep 0.1; done; touch done", shell=True)
    os._exit(0)
os.kill(os.getpid(), 9)"""
    run = start("run", "--no-python", sys.executable, "-c", script)
    assert run.process.wait(PATIENCE) == 137
    (run.folder / "go").touch()
    wait_for(lambda: not run.processes(), "it to end")
    assert (run.folder / "done").exists()


def test_in_a_container_an_upload_that_a_failed_job_has_detached_may_finish(start):
    upload = "for i in $(seq 40); do head -c 99999 /dev/zero >>sent; sleep 0.2; done; touch whole"
    script = f"setsid sh -c '{upload}' & exit 3"
    container = ["unshare", "--map-root-user", "--pid", "--fork", "--kill-child", "--mount-proc"]
    run = shell(start, script, "--shutdown-timeout", "2s", ranks=1, under=container).finish(3)
    assert (run.folder / "whole").exists() and "an upload" in run.err


def test_a_report_that_another_machine_has_written_meanwhile_is_replaced_whole(start):
    assert shell(start, "seq 9999 >report.json", ranks=1).finish().report["outcome"] == "succeeded"


def test_output_passes_byte_for_byte_and_before_the_line_ends(start):
    script = r"printf 'ready\r\377'; until [ -e go ]; do sleep 0.05; done; seq 200000; echo x >&2"
    run = until_ready(shell(start, script, ranks=1), ranks=1)
    (run.folder / "go").touch()
    numbers = "".join(f"{n}\n" for n in range(1, 200001)).encode()
    assert (run.finish().folder / "out").read_bytes() == b"ready\r\xff" + numbers
    assert run.err.endswith("\nx\n")


def test_a_closed_output_does_not_end_the_job(start):
    run = shell(start, "seq 200000", stdout=subprocess.PIPE)
    run.process.stdout.close()
    run.finish()


def test_nothing_outlives_its_attempt(start):
    script = f"""
        if [ $TORCHELASTIC_RESTART_COUNT = 0 ]; then
            {FAMILY} touch started-$RANK
            [ $RANK = 1 ] || wait
            until [ -e started-0 ]; do sleep 0.05; done; exit 3
        fi
        echo ready $MASTER_PORT; until [ -e go ]; do sleep 0.05; done"""
    run = until_ready(shell(start, script, "--max-restarts", 1, "--shutdown-timeout", "1h"))
    counts = {env.get("TORCHELASTIC_RESTART_COUNT") for env in run.processes().values()}
    assert counts == {"1"}
    (run.folder / "go").touch()
    assert run.finish().incidents == [("crashed", [1], "restart")]


def test_nothing_outlives_a_killed_launcher(start):
    run = until_ready(shell(start, FAMILY + "echo ready; wait"))
    folder = Path(next(iter(run.processes().values()))["RANKWARDEN_RANK_DIR"]).parent.parent
    assert folder.exists()
    run.process.kill()
    wait_for(lambda: not run.processes(), "the ranks to end")
    assert not folder.exists()


def test_the_folder_goes_even_if_the_rank_ends_before_the_launchers_death_is_seen(start):
    script = "echo $PPID $$ $RANKWARDEN_RANK_DIR ready; exec sleep 999"
    # Which of the two the reaper sees first is a matter of chance.
    for _ in range(6):
        run = until_ready(shell(start, script, ranks=1), ranks=1)
        reaper, rank, folder, _ = run.out.split()
        os.kill(int(reaper), signal.SIGSTOP)
        run.process.kill()
        run.process.wait()
        os.kill(int(rank), signal.SIGKILL)
        wait_for(lambda pid=rank: stat_fields(pid)[0] == "Z", "the rank to end")
        os.kill(int(reaper), signal.SIGCONT)
        wait_for(lambda it=run: not it.processes(), "the reaper to end")
        assert not Path(folder).parent.parent.exists()


def test_the_folder_goes_even_if_the_launcher_dies_before_it_reads_that_the_rank_ended(start):
    script = "echo $$ $RANKWARDEN_RANK_DIR ready; exec sleep 999"
    run = until_ready(shell(start, script, ranks=1), ranks=1)
    rank, folder, _ = run.out.split()
    run.process.send_signal(signal.SIGSTOP)
    wait_for(lambda: stat_fields(run.process.pid)[0] == "T", "the launcher to stop")
    os.kill(int(rank), signal.SIGKILL)
    wait_for(lambda: not Path("/proc", rank).exists(), "the rank to be reaped")
    run.close()
    wait_for(lambda: not run.processes(), "the reaper to end")
    assert not Path(folder).parent.parent.exists()


def test_nothing_outlives_a_killed_reaper(start):
    once = "[ $TORCHELASTIC_RESTART_COUNT = 0 ] || exit 0; "
    script = once + FAMILY + "echo ready; [ $RANK = 0 ] || kill -KILL $PPID; wait"
    run = shell(start, script, "--max-restarts", 1).finish()
    assert run.incidents == [("crashed", [1], "restart")]


@pytest.mark.parametrize("name", ["TERM", "INT", "HUP"])
def test_a_signal_is_forwarded_and_ranks_get_time_to_save(start, name):
    save = "until [ -e go ]; do sleep 0.05; done; echo saved; exit 0"
    script = f"trap 'echo saving; {save}' {name}; echo ready; while :; do sleep 0.05; done"
    number = signal.Signals[f"SIG{name}"]
    # The test's own parent may ignore the signal, as nohup does.
    default = {"preexec_fn": lambda: signal.signal(number, signal.SIG_DFL)}
    run = until_ready(shell(start, script, "--max-restarts", 3, **default))
    run.process.send_signal(number)
    wait_for(lambda: run.out.count("saving") == 2 and "preempted" in run.err)
    (run.folder / "go").touch()
    assert run.finish(128 + number).out.count("saved") == 2
    assert (run.report["outcome"], run.incidents) == ("failed", [("preempted", [0, 1], "fail")])


def test_a_second_interrupt_kills_ranks_that_ignore_the_first(start):
    run = until_ready(shell(start, "trap '' INT TERM; echo ready; sleep 999"))
    run.process.send_signal(signal.SIGINT)
    wait_for(lambda: "preempted" in run.err)
    run.process.send_signal(signal.SIGINT)
    run.finish(130)


def test_a_rank_that_ignores_sigterm_is_killed_after_the_grace(start):
    script = """trap '' TERM; touch started-$RANK; [ $RANK = 1 ] || sleep 999
                until [ -e started-0 ]; do sleep 0.05; done; exit 1"""
    run = shell(start, script, "--shutdown-timeout", 1)
    assert run.finish(1).incidents == [("crashed", [1], "fail")]


def test_usr1_reaches_the_ranks_and_ends_nothing(start):
    script = "trap 'exit 0' USR1; echo ready; while :; do sleep 0.05; done"
    run = until_ready(shell(start, script))
    run.process.send_signal(signal.SIGUSR1)
    assert run.finish().incidents == []


def test_restarts_end_with_the_budget_and_each_has_a_new_port(start):
    script = "echo $MASTER_PORT; echo 'KeyError: lr' >&2; exit 1"
    run = shell(start, script, "--max-restarts", 2, ranks=1).finish(1)
    assert [action for _, _, action in run.incidents] == ["restart", "restart", "fail"]
    assert len(set(run.out.split())) == run.report["attempts"] == 3
    assert "KeyError: lr" in run.report["incidents"][0]["summary"]


def test_the_users_sitecustomize_runs_and_their_path_is_as_it_was(start, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("runs = globals().get('runs', 0) + 1")
    script = "import sys; print(sys.modules['sitecustomize'].runs, sys.path)"
    environment = {"PYTHONPATH": str(tmp_path)}
    run = start("run", "--", "python", "-c", script, env=environment).finish()
    plain = subprocess.check_output(["python", "-c", script], env=os.environ | environment)
    assert run.out == plain.decode()
    assert run.out.startswith("1 ")


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["missing.py"], 1, "there is no script missing.py"),
        (["--run-path", "train.py"], 1, "--run-path is not supported"),
        (["--logs-specs=mine", "train.py"], 1, "it names a Python plugin of torchrun's"),
        (["--rdzv-backend=etcd", "train.py"], 2, "node 0 coordinates the job itself"),
        (["--numa-binding=node", "--", "true"], 1, "cannot be used: no GPU can be found"),
        (["--tee=4", "--", "true"], 2, "3 (both)"),
        (["--log-dir=/dev/zero", "--", "true"], 1, "cannot make a log folder in /dev/zero"),
        (["--signals-to-handle=SIGKILL", "--", "true"], 2, "write one of SIGTERM"),
        (["--", "no-such-program"], 1, "cannot run no-such-program"),
        (["--nproc-per-node", 0, "--", "true"], 2, "0 is not in 1..=128"),
        (["--nproc-per-node=gpu", "--", "true"], 1, "is gpu, and none can be found"),
        (["--stall-timeout", 90, "--", "true"], 2, "like 500ms, 90s or 2m"),
        (["--stall-timeout=2m", "--busy-timeout=1m", "--", "true"], 1, "cannot be longer"),
    ],
)
def test_arguments_that_cannot_work_are_refused(start, arguments, code, message):
    assert message in start("run", *arguments, env={"CUDA_VISIBLE_DEVICES": ""}).finish(code).err


def test_a_trainer_in_a_group_of_its_own_gets_the_signal_too(start):
    trainer = "trap 'echo saved; exit' TERM; echo ready; while :; do sleep 0.05; done"
    run = until_ready(shell(start, f'setsid sh -c "{trainer}"; echo end', ranks=1), ranks=1)
    run.process.terminate()
    assert run.finish(143).out == "ready\nsaved\n"


def test_a_filter_of_the_output_gets_to_finish(start):
    script = 'exec > >(while read -r line; do /bin/echo "$line"; done); seq 100'
    assert len(start("run", "--", "bash", "-c", script).finish().out.split()) == 100


def test_lines_stay_whole_and_in_order_through_a_slow_pipe(start):
    line = "f\"{os.environ['RANK']} {n} {'x' * 300}\\n\".encode()"
    script = f"import os\nfor n in range(3000): os.write(1 + n % 2, {line})"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "bufsize": 0}
    quiet = {"RANKWARDEN_LOG": "off"}
    run = start("run", "--nproc-per-node", 3, "--", "python", "-c", script, env=quiet, **pipes)
    lines = b"".join(iter(lambda: run.process.stdout.read(512), b"")).decode().splitlines()
    for rank in "012":
        wanted = [f"{rank} {n} {'x' * 300}" for n in range(3000)]
        assert [line for line in lines if line.startswith(f"{rank} ")] == wanted
    run.finish()


def test_output_that_cannot_be_written_is_reported(start):
    with open("/dev/full", "w") as full:
        run = shell(start, "echo result; touch done-$RANK", stdout=full).finish(1)
    assert run.err.count("cannot write to standard output") == 1 and "No space left" in run.err
    assert run.report["outcome"] == "succeeded" and len(list(run.folder.glob("done-*"))) == 2


def test_on_a_terminal_standard_error_is_one_and_is_still_read(start):
    ours, theirs = pty.openpty()
    subprocess.run(["stty", "cols", "77"], stdin=theirs, check=True)
    script = '[ -t 1 ] && echo "KeyError: $(stty size <&2)" >&2; exit 1'
    quiet = {"RANKWARDEN_LOG": "off"}
    run = shell(start, script, ranks=1, env=quiet, stdout=theirs, stderr=theirs).finish(1)
    assert os.read(ours, 100) == b"KeyError: 0 77\r\n"
    assert "after KeyError: 0 77" in run.report["incidents"][0]["summary"]


def test_a_low_limit_on_open_files_is_raised_for_the_launcher_or_refused(start):
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    limit = lambda *it: {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_NOFILE, it)}
    assert shell(start, "ulimit -n", ranks=16, **limit(64, hard)).finish().out == "64\n" * 16
    assert (
        "raise it with `ulimit -n`" in shell(start, "true", ranks=16, **limit(64, 64)).finish(1).err
    )


def test_no_rank_is_blamed_when_the_launcher_cannot_start_it(start):
    script = "echo ready; until [ -e go ]; do sleep 0.05; done; "
    script += "[ $RANK$TORCHELASTIC_RESTART_COUNT != 00 ]"
    run = until_ready(shell(start, script, "--max-restarts", 1, ranks=8), ranks=8)
    # Enough for what it has open between attempts, and too few for eight ranks.
    few = len(os.listdir(f"/proc/{run.process.pid}/fd")) - 12
    resource.prlimit(run.process.pid, resource.RLIMIT_NOFILE, (few, few))
    (run.folder / "go").write_text("")
    last = run.finish(1).report["incidents"][-1]
    assert (last["attempt"], last["cause"], last["culprit_ranks"]) == (2, "unknown", [])
    assert "rankwarden could not start rank" in last["summary"]


def test_a_reaper_that_is_started_by_hand_takes_no_descriptor():
    typed = subprocess.run(
        [os.environ["RANKWARDEN_BINARY"], "reap", "3", "--", "true"], capture_output=True
    )
    assert typed.returncode == 1 and b"started only by the launcher" in typed.stderr


def test_evidence_and_reports_are_private_and_a_strangers_folder_is_not_used(start, tmp_path):
    (tmp_path / "rankwarden").symlink_to("/")
    if os.geteuid() == 0:
        (tmp_path / "rankwarden").unlink()
        (tmp_path / "rankwarden").mkdir(0o777)
        os.chown(tmp_path / "rankwarden", 61002, 61002)
    (tmp_path / f"rankwarden.{os.geteuid()}").mkdir(0o755)
    run = shell(start, "exit 1", env={"XDG_STATE_HOME": str(tmp_path), "TMPDIR": str(tmp_path)})
    assert "it belongs to another user" in run.finish(1).err
    (saved,) = tmp_path.glob("rankwarden.*/*/attempt-1")
    for path in [saved, saved.parent, saved.parent.parent, run.folder / "report.json"]:
        assert path.stat().st_mode & 0o077 == 0, path
