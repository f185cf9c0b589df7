"""Megatron-Core's GPT, tensor and pipeline parallel, on four ranks that share one GPU.

megatron_gpt.py FAULT RANK
"""

import sys

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.models.gpt.gpt_model import GPTModel
from megatron.core.pipeline_parallel.schedules import get_forward_backward_func
from megatron.core.tensor_parallel.random import model_parallel_cuda_manual_seed
from megatron.core.transformer.transformer_config import TransformerConfig

import one_gpu
import planted

VOCABULARY, LENGTH, BATCH = 128, 16, 2

one_gpu.share()
planted.plant(*sys.argv[1:])
dist.init_process_group("nccl")
parallel_state.initialize_model_parallel(2, 2)
model_parallel_cuda_manual_seed(1)
config = TransformerConfig(
    num_layers=2,
    hidden_size=32,
    num_attention_heads=4,
    use_cpu_initialization=True,
    pipeline_dtype=torch.float32,
    tensor_model_parallel_size=2,
    pipeline_model_parallel_size=2,
)
model = GPTModel(
    config,
    get_gpt_layer_local_spec(),
    VOCABULARY,
    LENGTH,
    pre_process=parallel_state.is_pipeline_first_stage(),
    post_process=parallel_state.is_pipeline_last_stage(),
).cuda()
optimizer = torch.optim.Adam(model.parameters())
tokens = torch.arange(LENGTH, device="cuda").repeat(BATCH, 1)
mask = torch.zeros(BATCH, 1, LENGTH, LENGTH, dtype=torch.bool, device="cuda")


def forward(_data, model):
    loss_of = lambda output: (output.mean(), {"loss": output.mean().detach()})
    return model(tokens, tokens, mask, labels=tokens), loss_of


for _ in range(planted.STEPS):
    optimizer.zero_grad()
    losses = get_forward_backward_func()(
        forward_step_func=forward,
        data_iterator=None,
        model=model,
        num_microbatches=2,
        seq_length=LENGTH,
        micro_batch_size=BATCH,
        forward_only=False,
    )
    optimizer.step()
    for loss in losses:
        loss["loss"].item()
dist.barrier()
dist.destroy_process_group()
print("trained")
