"""Ray Train with two workers, on a Ray that this script starts."""

import os

import ray
from ray.train import RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer

from loop import train

ray.init(num_cpus=2, num_gpus=0, include_dashboard=False, object_store_memory=100 << 20)
storage = RunConfig(storage_path=os.getcwd())
TorchTrainer(train, scaling_config=ScalingConfig(num_workers=2), run_config=storage).fit()
print("the driver finished")
