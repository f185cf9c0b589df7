"""`run` on several machines, which are network namespaces. It needs the sandbox, but no cluster."""

import os
import re
import signal
import socket
import subprocess
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.run import Run
from support.waiting import wait_for

BINARY = os.environ["RANKWARDEN_BINARY"]
TRAINER = [BINARY, "demo-trainer", "--checkpoints=saved"]
C10D = ["--rdzv-backend=c10d", "--rdzv-endpoint=192.0.2.1"]
# It trains for as many steps as a file says when it starts.
SCRIPT = f"""echo "rank $RANK of $WORLD_SIZE"
pause=5ms; [ "$RANK" = "$SLOW_RANK" ] && pause=100ms
exec {BINARY} demo-trainer --checkpoints=../saved --steps=$(cat ../steps) --step-time=$pause"""


class Network:
    """Machines on one switch. Machine N has the address 192.0.2.N+1, and the name mN."""

    def __init__(self, folder):
        self.folder, self.name, self.runs = folder, uuid.uuid4().hex[:8], []
        subprocess.run(["ip", "netns", "add", f"{self.name}-switch"], check=True)
        self.ip("switch", "link add switch up type bridge")
        (folder / "steps").write_text("100000000")

    def path(self, machine):
        return f"/run/netns/{self.name}-{machine}"

    def run_in(self, machine, *command, **options):
        subprocess.run(["nsenter", f"--net={self.path(machine)}", *command], check=True, **options)

    def ip(self, machine, command):
        self.run_in(machine, "ip", *command.split())

    def plug(self, number, state="up"):
        self.ip("switch", f"link set port{number} master switch {state}")

    def listen(self, number, port):
        """A socket of that machine which accepts nothing. Only the thread enters the namespace."""

        def inside():
            with open(self.path(number)) as namespace:
                os.setns(namespace)
            return socket.create_server(("", port))

        with ThreadPoolExecutor(1) as pool:
            return pool.submit(inside).result()

    def start(self, number, *args, under=(), **env):
        if not os.path.exists(self.path(number)):
            subprocess.run(["ip", "netns", "add", f"{self.name}-{number}"], check=True)
            self.ip(
                "switch", f"link add port{number} type veth peer wire netns {self.name}-{number}"
            )
            for command in [
                f"address add 192.0.2.{number + 1}/24 dev wire",
                "link set wire up",
                "link set lo up",
            ]:
                self.ip(number, command)
            self.plug(number)

        def enter():
            os.setns(os.open(self.path(number), os.O_RDONLY))
            os.unshare(os.CLONE_NEWUTS)
            socket.sethostname(f"m{number}")

        env |= {"RANKWARDEN_SECRET": "0123456789abcdef"}
        self.runs.append(
            Run(
                self.folder / f"run-{len(self.runs)}",
                "run",
                *args,
                env=env,
                under=under,
                preexec_fn=enter,
            )
        )
        return self.runs[-1]

    def train(self, number, *flags, **env):
        return self.start(number, *C10D, *flags, "--", "sh", "-c", SCRIPT, **env)

    def steps_done(self):
        steps = re.findall(r"step +(\d+)  loss", "".join(run.out for run in self.runs))
        return max(map(int, steps), default=0)

    def trains_on(self):
        before = self.steps_done()
        wait_for(lambda: self.steps_done() > before, "more steps")

    def end_with_next_attempt(self, steps=1000):
        (self.folder / "steps").write_text(str(self.steps_done() + steps))


@pytest.fixture
def network(tmp_path):
    network = Network(tmp_path)
    yield network
    for run in network.runs:
        run.close()
        print(run.folder.name, run.err)


def sizes(run):
    """The world size of each attempt that the machine took part in."""
    return [int(size) for size in re.findall(r"rank \d+ of (\d+)", run.out)]


def test_a_job_on_two_machines_survives_a_killed_rank(network, tmp_path):
    def start(number):
        flags = ["--nnodes=2", f"--node_rank={number}", "--master_addr=192.0.2.1"]
        program = ["--max_restarts=1", "--", *TRAINER, "--fault=crashed:3"]
        return network.start(number, *flags, "--nproc_per_node=2", *program)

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


@pytest.mark.parametrize(
    ("lost", "how"),
    [(0, signal.SIGKILL), (1, signal.SIGKILL), (2, signal.SIGKILL), (0, signal.SIGTERM)],
)
def test_a_job_goes_on_without_any_machine_and_grows_when_it_returns(network, lost, how):
    runs = [network.train(number, "--nnodes=2:3") for number in range(3)]
    network.trains_on()
    runs.pop(lost).process.send_signal(how)
    wait_for(lambda: all(sizes(run) == [3, 2] for run in runs), "the smaller attempt")
    network.trains_on()
    network.end_with_next_attempt(3000)
    back = network.train(lost, "--nnodes=2:3")
    for run in [*runs, back]:
        (incident,) = run.finish().report["incidents"]
        assert (incident["cause"], incident["node"], run.report["attempts"]) == (
            "preempted",
            f"m{lost}",
            3,
        )
    assert [sizes(run) for run in [*runs, back]] == [[3, 2, 3], [3, 2, 3], [3]]


def test_a_new_node_0_joins_though_the_old_one_still_held_the_endpoint(network):
    old, *runs = [network.train(number, "--nnodes=2:3") for number in range(3)]
    network.trains_on()
    old.process.kill()
    wait_for(lambda: all(sizes(run) == [3, 2] for run in runs), "the smaller attempt")
    network.trains_on()
    network.end_with_next_attempt(3000)
    with network.listen(0, 29400):
        back = network.train(0, "--nnodes=2:3")
        wait_for(lambda: "cannot report to the coordinator" in back.err)
    assert [sizes(run.finish()) for run in [*runs, back]] == [[3, 2, 3], [3, 2, 3], [3]]


def test_a_leader_that_is_cut_off_does_not_train_alone_and_joins_again(network):
    runs = [network.train(number, "--nnodes=1:3", "--stall-timeout=3s") for number in range(3)]
    network.trains_on()
    network.plug(0, "down")
    wait_for(lambda: sizes(runs[1]) == sizes(runs[2]) == [3, 2], "the larger side to go on")
    wait_for(lambda: "waiting for the unreachable nodes" in runs[0].err)
    network.end_with_next_attempt(3000)
    network.plug(0)
    assert [sizes(run.finish()) for run in runs] == [[3, 3], [3, 2, 3], [3, 2, 3]]


@pytest.mark.parametrize("answer", ["reject", "reject with tcp reset"])
def test_a_firewall_that_rejects_connections_lets_only_one_side_train(network, answer):
    runs = [network.train(number, "--nnodes=1:3", "--stall-timeout=3s") for number in range(3)]
    network.trains_on()
    chains = "".join(
        f'chain {hook} {{ type filter hook {hook} priority 0; {side} "wire" '
        f"tcp flags & rst == 0 {answer}; }}\n"
        for hook, side in [("input", "iifname"), ("output", "oifname")]
    )
    network.run_in(0, "nft", "-f", "-", input=f"table inet t {{\n{chains}}}\n", text=True)
    wait_for(lambda: sizes(runs[1]) == sizes(runs[2]) == [3, 2], "the larger side to go on")
    wait_for(lambda: "waiting for the unreachable nodes" in runs[0].err or sizes(runs[0]) != [3])
    assert sizes(runs[0]) == [3]


def test_the_last_machine_goes_on_when_the_leader_is_known_to_have_exited(network):
    runs = [network.train(number, "--nnodes=1:2") for number in range(2)]
    network.trains_on()
    network.end_with_next_attempt()
    runs[0].process.kill()
    assert sizes(runs[1].finish()) == [2, 1]


def test_a_machine_that_falls_silent_costs_no_restart_though_its_peers_time_out_first(network):
    flags, env = ["--nnodes=2:3", "--max-restarts=0"], {"RANKWARDEN_TIMEOUT": "6s"}
    runs = [network.train(number, *flags, **env) for number in range(3)]
    network.trains_on()
    network.end_with_next_attempt()
    network.plug(2, "down")
    for run in runs[:2]:
        (incident,) = run.finish().report["incidents"]
        assert (incident["cause"], incident["node"], sizes(run)) == ("preempted", "m2", [3, 2])


def test_a_machine_that_fails_the_preflight_check_is_replaced_by_the_spare(network, tmp_path):
    (policy := tmp_path / "policy.yaml").write_text("nodeCheck: {preflight: true, timeout: 60s}")
    flags = ["--nnodes=2", "--spare-nodes=1", f"--policy={policy}"]
    network.end_with_next_attempt(200)
    runs = [network.train(0, *flags)]
    # Reports are shorter than this, and all-reduces longer.
    rule = "type filter hook input priority 0; meta length > 1400 ct bytes > 1000000 drop;"
    network.run_in(
        0, "nft", "-f", "-", input=f"table inet t {{ chain c {{ {rule} }}; }}\n", text=True
    )
    runs += [network.train(number, *flags) for number in (1, 2)]
    assert "this machine is removed from the job. Node m0 failed with" in runs[0].finish(1).err
    assert [sizes(run.finish()) for run in runs[1:]] == [[2], [2]]
    (incident,) = runs[1].report["incidents"]
    assert (incident["cause"], incident["node"], sizes(runs[0])) == ("link", "m0", [])


def test_slowness_that_follows_a_rank_clears_its_first_node(network, tmp_path):
    (policy := tmp_path / "policy.yaml").write_text(
        "rules: [{causes: [straggler], action: quarantine, slowFor: 3s}]"
    )
    flags = ["--nnodes=2", "--spare-nodes=1", f"--policy={policy}"]
    runs = [network.train(number, *flags, SLOW_RANK="1") for number in range(3)]
    wait_for(lambda: "will not move rank 1 again" in runs[0].err)
    network.trains_on()
    assert sorted(map(sizes, runs)) == [[2], [2], [2, 2]]
    assert [run.process.poll() for run in runs] == [None] * 3


def test_a_node_0_that_resolves_its_own_name_to_loopback_passes_the_check(network, tmp_path):
    def start(number, address):
        (hosts := tmp_path / f"hosts-{number}").write_text(f"{address} head\n")
        under = [
            "unshare",
            "--mount",
            "sh",
            "-c",
            'mount --bind "$0" /etc/hosts && exec "$@"',
            hosts,
        ]
        flags = [
            "--nnodes=3",
            f"--node-rank={number}",
            "--master-addr=head",
            "--check-nodes=preflight",
        ]
        return network.start(number, *flags, "--", "true", under=under)

    runs = [start(0, "127.0.1.1"), start(1, "192.0.2.1"), start(2, "192.0.2.1")]
    assert [run.finish().incidents for run in runs] == [[]] * 3
    assert "All 3 nodes passed" in runs[0].err
