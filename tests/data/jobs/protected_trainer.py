"""Hugging Face Trainer on a small GPT-2, with shuffled data, dropout and the rescue callback."""

import argparse
import os
import time

import torch
from transformers import (
    EarlyStoppingCallback,
    GPT2Config,
    GPT2LMHeadModel,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)
from transformers.trainer_utils import get_last_checkpoint

import one_gpu
import strikes

parser = argparse.ArgumentParser()
parser.add_argument("--backend", default="gloo")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--checkpoint-every", type=int, default=0)
parser.add_argument("--first-checkpoint", type=int, default=0)
parser.add_argument("--width", type=int, default=16)
parser.add_argument("--layers", type=int, default=1)
parser.add_argument("--step-seconds", type=float, default=0)
parser.add_argument("--evaluate-every", type=int, default=0)
parser.add_argument("--group-by-length", action="store_true")
parser.add_argument("--average", choices=["saved", "unsaved"], help="that scales the loss")
parser.add_argument("--amp", action="store_true")
parser.add_argument("--unprotected", action="store_true")
args = parser.parse_args()
if not args.unprotected:
    from rankwarden.huggingface import RescueCallback
if args.backend == "nccl":
    one_gpu.share()
    torch.cuda._sleep(1)
else:
    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"


class Strikes(TrainerCallback):
    def on_train_begin(self, _args, state, _control, **_):
        strikes.note("resumed", step=state.global_step)

    def on_step_begin(self, _args, state, _control, **_):
        self.began = time.monotonic()
        strikes.reach("start", state.global_step + 1)

    def on_substep_end(self, _args, state, _control, **_):
        strikes.reach("backward", state.global_step + 1)

    def on_pre_optimizer_step(self, _args, state, _control, **_):
        strikes.reach("reduced", state.global_step + 1)
        time.sleep(max(0, self.began + args.step_seconds - time.monotonic()))

    def on_optimizer_step(self, _args, state, _control, **_):
        strikes.reach("stepped", state.global_step + 1)

    def on_step_end(self, _args, state, control, **_):
        if args.first_checkpoint:
            control.should_save = state.global_step % args.checkpoint_every == args.first_checkpoint
        if args.step_seconds and state.is_world_process_zero:
            strikes.note("finished", step=state.global_step)
        strikes.reach("end", state.global_step)

    def on_prediction_step(self, _args, state, _control, **_):
        strikes.reach("evaluation", state.global_step)


class Averages(Trainer):
    average = 1.0

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        if not model.training:
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        self.average = 0.9 * self.average + 0.1 * inputs["labels"].max().item()
        return super().compute_loss(model, inputs, False, num_items_in_batch) / self.average


class SavesAverage(Averages):
    def state_dict(self):
        return {"average": self.average}

    def load_state_dict(self, saved):
        self.average = saved["average"]


set_seed(0)
size = {"n_embd": args.width, "n_layer": args.layers, "n_head": 2, "n_positions": 16}
config = GPT2Config(vocab_size=64, bos_token_id=0, eos_token_id=0, **size)
config._attn_implementation = "eager"
model = GPT2LMHeadModel(config)
tokens = torch.randint(64, (7 * 4 * int(os.environ["WORLD_SIZE"]) - 3, 16))
settings = TrainingArguments(
    "saved",
    max_steps=args.steps,
    per_device_train_batch_size=2,
    gradient_accumulation_steps=2,
    learning_rate=0.01,
    warmup_steps=5,
    logging_steps=2,
    save_strategy="steps" if args.checkpoint_every else "no",
    save_steps=args.checkpoint_every or 500,
    eval_strategy="steps" if args.evaluate_every else "no",
    eval_steps=args.evaluate_every or None,
    metric_for_best_model="loss" if args.evaluate_every else None,
    save_total_limit=2,
    use_cpu=args.backend == "gloo",
    ddp_backend=args.backend,
    fp16=args.amp,
    full_determinism=args.backend == "nccl" and not args.step_seconds,
    train_sampling_strategy="group_by_length" if args.group_by_length else "random",
    disable_tqdm=True,
    report_to=[],
)
examples = [{"input_ids": it, "labels": it} for it in tokens]
kind = {None: Trainer, "saved": SavesAverage, "unsaved": Averages}[args.average]
trainer = kind(model, settings, train_dataset=examples, eval_dataset=examples[:20])
if not args.unprotected:
    trainer.add_callback(RescueCallback(trainer))
trainer.add_callback(Strikes())
stopping = EarlyStoppingCallback(early_stopping_patience=999, early_stopping_threshold=999)
if args.evaluate_every:
    trainer.add_callback(stopping)
trainer.train(get_last_checkpoint("saved") if os.path.isdir("saved") else None)
logged = [(entry["step"], entry.get("eval_loss")) for entry in trainer.state.log_history]
digest, used = strikes.digest(model, trainer.optimizer), stopping.early_stopping_patience_counter
strikes.note("ended", digest=digest, logged=logged, patience_used=used)
torch.distributed.barrier()
torch.distributed.destroy_process_group()
