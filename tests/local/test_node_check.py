"""What a check of the nodes learns from real PyTorch. tests/cluster runs the checks."""

import json
import sys

SCRIPT = """
import contextlib, json, os, pathlib, torch.distributed as dist
folder = pathlib.Path(os.environ["RANKWARDEN_RANK_DIR"]).parent
dist.init_process_group("gloo")
kinds = [file.suffix for file in folder.glob("*-settings")]
os.environ.update(NCCL_IB_HCA="mlx5_7", HF_TOKEN="private")
with contextlib.suppress(Exception):  # there may be no GPU
    dist.new_group(backend="nccl")
(noted,) = folder.glob("*.nccl-settings")
print(json.dumps([kinds, json.loads(noted.read_text())["variables"]]))
"""


def test_a_rank_notes_its_backend_and_the_nccl_variables_that_its_script_sets(start):
    run = start("run", "--check-nodes=preflight", "--", sys.executable, "-c", SCRIPT).finish()
    kinds, variables = json.loads(run.out.splitlines()[-1])
    assert (kinds, variables["NCCL_IB_HCA"]) == ([".host-settings"], "mlx5_7")
    assert "HF_TOKEN" not in variables and "node check: Node " in run.err
