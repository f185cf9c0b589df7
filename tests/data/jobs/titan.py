"""torchtitan's own trainer on a tiny Llama, with ranks that share one GPU.

titan.py (fsdp | tp | pp) FAULT RANK
"""

import json
import os
import sys
from pathlib import Path

import pyarrow
import torch.distributed as dist
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from torchtitan.config import ConfigManager
from torchtitan.hf_datasets import DatasetConfig, text_datasets
from torchtitan.models.llama3 import llama3_args
from torchtitan.train import Trainer

import one_gpu
import planted

WORDS = "some plain text of which each row is made".split()
# Ranks that the other dimensions leave over go to FSDP2.
LAYOUTS = {
    "fsdp": ["--checkpoint.async_mode=async"],
    "tp": ["--parallelism.tensor_parallel_degree=2"],
    "pp": [
        "--parallelism.pipeline_parallel_degree=2",
        "--parallelism.pipeline_parallel_schedule=1F1B",
    ],
}


def write_tokenizer(folder):
    folder.mkdir(exist_ok=True)
    special = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    vocabulary = {word: number for number, word in enumerate([*special.values(), *WORDS])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, special["unk_token"]))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(special))
    return folder


def rows(_path):
    # datasets 5.2 cannot compute a fingerprint with pyarrow 27.
    return Dataset(pyarrow.table({"text": [" ".join(WORDS * 8)] * 200}), fingerprint="rows")


layout, fault, culprit = sys.argv[1:]
one_gpu.share()
planted.plant(fault, culprit)
text_datasets.DATASETS["rows"] = DatasetConfig("rows", rows, lambda row: row["text"])
llama3_args["debugmodel"].n_layers = 2
assets = write_tokenizer(Path(f"tokenizer-{os.environ['RANK']}"))
flags = [
    "--model.name=llama3",
    "--model.flavor=debugmodel",
    f"--model.hf_assets_path={assets}",
    "--training.dataset=rows",
    f"--training.steps={planted.STEPS}",
    "--training.seq_len=128",
    "--training.local_batch_size=2",
    "--metrics.log_freq=1",
    "--lr_scheduler.warmup_steps=2",
    "--checkpoint.enable",
    f"--checkpoint.interval={planted.SAVE_EVERY}",
    *LAYOUTS[layout],
]
trainer = Trainer(ConfigManager().parse_args(flags))
trainer.train()
trainer.close()
dist.destroy_process_group()
print("trained")
