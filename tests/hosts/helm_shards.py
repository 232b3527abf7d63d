"""Under torchrun: Helm on FSDP2's shards beside one process. It resumes from the folder, and saves to it again."""

import copy
import json
import math
import os
import sys
import warnings
from pathlib import Path
from unittest import mock

os.environ["TRITON_INTERPRET"] = "1"

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from tests import interpreter
from tests.helpers import HELM2, randn, random_theta
from torchlopt import Helm
from torchlopt._distributed import gathered, is_sharded
from torchlopt.learned.kernels import dispatch

STEPS_A_RUN = 5
# Blocks whole and split among two or all ranks; fewer rows than ranks; a first axis of 1; vectors in disguise.
SHAPES = [(200, 24), (10, 70), (2, 9), (1, 5, 6), (70, 2, 2), (3,), (9, 1), (1, 7)]
SHAPES += [(300, 140), (30, 4), (5, 6, 7), (260, 9)]
IN_JAX_LAYOUT = (5, 15, 8)


class Bowl(nn.Module):
    def __init__(self, shapes):
        super().__init__()
        self.tensors = nn.ParameterList(randn(*shape, seed=place).float() for place, shape in enumerate(shapes))

    def forward(self, step):
        return sum((param - 2 * randn(*param.shape, seed=100 + step).float()).square().sum() for param in self.tensors)


def helm(params):
    marks = {(30, 4): "embedding", (5, 6, 7): "stack", (260, 9): "output", IN_JAX_LAYOUT: "jax_layout"}
    groups = [{"params": [each], marks.get(each.shape, "output"): each.shape in marks} for each in params]
    return Helm(groups, 30, average=True, weights=(HELM2, random_theta(HELM2)))


def build(mesh=None, shapes=None):
    model = Bowl(shapes or [*SHAPES, IN_JAX_LAYOUT])
    model = model if mesh is None else fully_shard(model, mesh=mesh)
    return model, helm(list(model.parameters()))


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        model(step).backward()
        # Only the first rank sees this fault.
        grad = model.tensors[0].grad
        if step == 2 and (not is_sharded(grad) or grad.device_mesh.get_coordinate()[-1] == 0):
            (grad.to_local() if is_sharded(grad) else grad)[0, 0] = math.nan
        optimizer.step()


def assert_equal_to_one_process(model, optimizer, steps):
    alone = build()
    train(*alone, range(steps))
    found = [[gathered(param) for param in model.parameters()], copy.copy(optimizer.state_dict()["state"])]
    for key, entries in found[1].items():
        found[1][key] = {name: gathered(value) if is_sharded(value) else value for name, value in entries.items()}
    torch.testing.assert_close(found[0], list(alone[0].parameters()), rtol=0, atol=1e-4)
    with optimizer.averaged(), alone[1].averaged():
        averages = [gathered(param) for param in model.parameters()]
        torch.testing.assert_close(averages, list(alone[0].parameters()), rtol=0, atol=1e-4)
    expected = alone[1].state_dict()["state"]
    assert found[1].keys() == expected.keys()
    for key, entries in expected.items():
        for name in entries.keys() | found[1][key].keys():
            # A factor's entries reach hundreds, and its small ones are rounded as its large ones are.
            atol = 2e-3 + (3e-4 * float(entries[name].abs().max()) if name.endswith(("left", "right")) else 0)
            torch.testing.assert_close(found[1][key][name], entries[name], rtol=1e-3, atol=atol)


def bytes_sent(mesh, shapes):
    """What this rank hands to collectives in one step, by their name."""
    model, optimizer = build(mesh, shapes)
    train(model, optimizer, [0])
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as sums:  # noqa: SIM117
        with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as rows:
            with torch.profiler.profile() as profile:
                optimizer.step()
    assert sum(event.name.startswith("gloo:") for event in profile.events()) == sums.call_count + rows.call_count
    return {
        "model": sum(4 * math.prod(shape) for shape in shapes),
        "sums": sum(call.args[0].nbytes for call in sums.call_args_list),
        "rows": sum(call.args[1].nbytes for call in rows.call_args_list),
    }


def check(folder, runs_before):
    size, first = dist.get_world_size(), runs_before * STEPS_A_RUN
    model, optimizer = build(mesh := init_device_mesh("cpu", (size,)))
    if runs_before:
        saved = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        dcp.load(saved, checkpoint_id=folder / str(runs_before))
        set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])
    train(model, optimizer, range(first, first + STEPS_A_RUN))
    saved = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.save(saved, checkpoint_id=folder / str(runs_before + 1))
    assert_equal_to_one_process(model, optimizer, first + STEPS_A_RUN)

    if size == 3:
        interpreter.quicken()
        model, optimizer = build(mesh)
        with dispatch.triton_anywhere():
            train(model, optimizer, range(4))
        assert optimizer.skipped_steps == 1
        assert_equal_to_one_process(model, optimizer, 4)

    model, optimizer = build(mesh)
    train(*(alone := build()), range(2))
    optimizer.load_state_dict(alone[1].state_dict())
    train(model, optimizer, [0])
    assert optimizer.param_groups[0]["shared_state"]["count"] == 3

    return bytes_sent(mesh, [(1024, 256), (1024,)])


def main(folder, runs_before):
    dist.init_process_group("gloo")
    warnings.filterwarnings("error", ".*gathers the whole model")
    sent = check(folder, runs_before)
    if dist.get_rank() == 0:
        print(json.dumps(sent))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
