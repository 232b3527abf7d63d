"""The problem under each trainer's FSDP2, on two ranks. It stops, and resumes from a sharded or a whole checkpoint."""

import contextlib
import os
from unittest import mock

import accelerate
from accelerate.state import AcceleratorState
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard

from tests.helpers import HELM2, random_theta
from tests.hosts import trainers
from torchlopt import Helm


class ShardedLit(trainers.Lit):
    def configure_model(self):
        fully_shard(self.net[0], mesh=self.device_mesh["data_parallel"])
        fully_shard(self.net, mesh=self.device_mesh["data_parallel"])


@contextlib.contextmanager
def accelerates_fsdp_on_cpus():
    """Accelerate heeds its FSDP plugin only on GPUs. Past that one test, its own code runs on CPUs too."""
    initialise = AcceleratorState.__init__

    def with_fsdp(state, *arguments, fsdp_plugin=None, **keywords):
        initialise(state, *arguments, **keywords)
        if fsdp_plugin is not None:
            state.distributed_type = accelerate.PartialState().distributed_type = accelerate.DistributedType.FSDP
            state.fsdp_plugin = fsdp_plugin

    AcceleratorState._reset_state(reset_partial_state=True)
    with mock.patch.object(AcceleratorState, "__init__", with_fsdp), mock.patch.dict(os.environ):
        yield
    AcceleratorState._reset_state(reset_partial_state=True)


def with_lightning(name, folder, saved, **how):
    def strategy():
        return ModelParallelStrategy(2, 1, save_distributed_checkpoint=saved == "SHARDED")

    options = {"module": ShardedLit, "strategy": strategy, "use_distributed_sampler": False}
    return trainers.with_lightning(name, folder, ranks=2, **how, **options)


@accelerates_fsdp_on_cpus()
def with_hugging_face(name, folder, saved, wrapped=0, **how):
    def recipe(model):
        if name == "helm2_with_length":
            return Helm, {"weights": (HELM2, random_theta(HELM2))}
        # The Trainer refuses `optimizers=` here. It takes anything but an optimizer's class for a factory's.
        return lambda: lambda model: trainers.optimizer_for(name, model, wrapped), {}

    sharding = {"fsdp": True, "fsdp_config": {"version": 2, "state_dict_type": f"{saved}_STATE_DICT"}}
    sharding |= {"eval_strategy": "steps", "eval_steps": 1} if name == "use_helm" else {}
    options = {"wrapped": wrapped, "arguments": sharding, "optimizer_cls_and_kwargs": recipe}
    return trainers.with_hugging_face(name, folder, ranks=2, **how, **options)


@accelerates_fsdp_on_cpus()
def with_accelerate(name, folder, saved, **how):
    plugin = accelerate.FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type=f"{saved}_STATE_DICT")
    return trainers.with_accelerate(name, folder, ranks=2, **how, fsdp_plugin=plugin)


HOSTS = {"lightning": with_lightning, "hugging_face": with_hugging_face, "accelerate": with_accelerate}
