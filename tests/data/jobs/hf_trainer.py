"""Hugging Face's Trainer on a tiny GPT-2, with checkpoints, evaluation and a data loader's worker.

    hf_trainer.py BACKEND FAULT RANK

On NCCL all ranks share the first GPU.
"""

import os
import sys
from pathlib import Path

import transformers as hf

import one_gpu
import planted

backend, fault, culprit = sys.argv[1:]
if backend == "nccl":
    one_gpu.share()
else:
    # Otherwise the device is `cpu:0`, to which PyTorch cannot load a checkpoint.
    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
planted.plant(fault, culprit)
config = hf.GPT2Config(
    n_layer=1, n_embd=32, n_head=2, vocab_size=99, bos_token_id=1, eos_token_id=1
)
data = [{"input_ids": [n % 99] * 8, "labels": [n % 99] * 8} for n in range(200)]
arguments = hf.TrainingArguments(
    "saved",
    max_steps=planted.STEPS,
    save_steps=planted.SAVE_EVERY,
    eval_steps=planted.SAVE_EVERY,
    eval_strategy="steps",
    report_to=[],
    disable_tqdm=True,
    dataloader_num_workers=1,
    **({} if backend == "nccl" else {"use_cpu": True, "ddp_backend": backend}),
)
trainer = hf.Trainer(
    hf.GPT2LMHeadModel(config), arguments, train_dataset=data, eval_dataset=data[:17]
)
trainer.train(resume_from_checkpoint=any(Path("saved").glob("checkpoint-*")))
print("trained")
