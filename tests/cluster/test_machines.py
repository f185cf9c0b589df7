"""`run` on two machines, which are network namespaces. It needs the sandbox, but no cluster."""

import os
import subprocess

from support.run import Run

TRAINER = [os.environ["RANKWARDEN_BINARY"], "demo-trainer", "--checkpoints=saved"]


def ip(command, machine=None):
    enter = ["nsenter", f"--net=/run/netns/{machine}"] if machine else []
    subprocess.run([*enter, "ip", *command.split()], check=True)


def test_a_job_on_two_machines_survives_a_killed_rank(tmp_path):
    ip("netns add m0")
    ip("netns add m1")
    ip("link add wire netns m0 type veth peer name wire netns m1")

    def start(number):
        for command in [
            f"address add 192.0.2.{number + 1}/24 dev wire",
            "link set wire up",
            "link set lo up",
        ]:
            ip(command, f"m{number}")
        enter = lambda: os.setns(os.open(f"/run/netns/m{number}", os.O_RDONLY))
        flags = [
            "--nnodes=2",
            f"--node_rank={number}",
            "--master_addr=192.0.2.1",
            "--nproc_per_node=2",
        ]
        program = ["--max_restarts=1", "--", *TRAINER, "--fault=crashed:3"]
        env = {"RANKWARDEN_SECRET": "0123456789abcdef"}
        return Run(tmp_path / str(number), "run", *flags, *program, env=env, preexec_fn=enter)

    second, first = start(1), start(0)
    alone = Run(tmp_path / "alone", "run", "--nproc-per-node=4", "--", *TRAINER).finish()
    for run in (first, second):
        assert (run.finish().incidents, run.report["attempts"]) == (
            [("crashed", [3], "restart")],
            2,
        )
    assert "resuming from the checkpoint of step 100" in first.out
    assert first.out.split()[-1] == alone.out.split()[-1]
    assert "Rank 3 was killed by SIGKILL" in second.analyze(3)["summary"]
