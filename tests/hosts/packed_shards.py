"""Under torchrun: an int8 momentum and narrow factors on FSDP2's shards, beside one process."""

import json
import sys
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from tests import interpreter
from tests.hosts.helm_shards import Bowl, train
from torchlopt import Helm
from torchlopt._distributed import gathered, is_sharded
from torchlopt.learned.helm import budget, factors
from torchlopt.learned.kernels import dispatch

SHAPES = [(200, 136), (300, 9), (4, 32, 33), (70, 2, 2), (5,)]


def build(mesh=None, dtype=torch.int8):
    model = Bowl(SHAPES) if mesh is None else fully_shard(Bowl(SHAPES), mesh=mesh)
    return model, Helm(model.parameters(), 30, momentum_dtype=dtype)


def weights_of(model):
    return torch.cat([(gathered(each) if is_sharded(each) else each).flatten() for each in model.parameters()])


def main(folder):
    dist.init_process_group("gloo")
    interpreter.quicken()
    budget.FREE_BYTES, mesh = 0, init_device_mesh("cpu", (3,))
    train(*(alone := build()), [0, 1])
    assert alone[1].state[alone[0].tensors[0]]["tensors/left"].shape[-1] < 128
    expected = weights_of(alone[0])
    for is_triton in (True, False):
        with dispatch.triton_anywhere(is_triton):
            train(*(run := build(mesh)), [0, 1])
        assert (weights_of(run[0]) - expected).norm() < 0.002 * (expected - weights_of(build()[0])).norm()

    dcp.save(dict(enumerate(get_state_dict(*run))), checkpoint_id=folder)
    dcp.load(saved := dict(enumerate(get_state_dict(*(resumed := build(mesh))))), checkpoint_id=folder)
    set_state_dict(*resumed, model_state_dict=saved[0], optim_state_dict=saved[1])
    (widened := build(mesh, torch.bfloat16))[1].load_state_dict(run[1].state_dict())
    widened[0].load_state_dict(run[0].state_dict())
    for each in (run, resumed, widened):
        train(*each, range(3, 9))
    assert torch.equal(weights_of(resumed[0]), found := weights_of(run[0]))
    assert (weights_of(widened[0]) - found).norm() < 0.05 * (found - expected).norm()

    # At an age of 8 the factors take in the gradient, and at 9 they do not.
    summed, (model, optimizer) = [], build(mesh)
    optimizer.load_state_dict(run[1].state_dict())
    with dispatch.triton_anywhere(), mock.patch.object(factors, "counts_on_the_host", return_value=True):
        for step in (9, 10):
            with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as sums:
                train(model, optimizer, [step])
            summed.append(sum(call.args[0].nbytes for call in sums.call_args_list))
    if dist.get_rank() == 0:
        print(json.dumps(summed))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
