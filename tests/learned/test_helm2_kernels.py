"""Each way to take the second design's step, against its pure function in float64."""

import pytest
import torch
from torch import nn

from tests.helpers import HELM2, assert_same, randn, random_theta, seeded
from torchlopt.learned.helm_optimizer import Helm
from torchlopt.learned.kernels import loader
from torchlopt.learned.rules.helm2.cpu import CPUHelm2

THETA = random_theta(HELM2)
# Every kind, with whole tiles and ragged ones.
SHAPES = {
    "matrix": (37, 70),
    "tiles": (150, 260),
    "kernel": (5, 4, 3, 2),
    "thin": (4, 300),
    "stack": (3, 33, 40),
    "output": (200, 130),
    "table": (300, 140),
    "one_column": (40, 1),
    "bare_table": (400, 6),
    "tall": (200, 5),
    "vector": (8200,),
    "scalar": (),
}
MARKS = {"table": "embedding", "one_column": "embedding", "output": "output"}
STEPS = 14


def first(dtype):
    return {name: randn(*shape, seed=seed).to(dtype) for seed, (name, shape) in enumerate(SHAPES.items())}


def gradients(step):
    grads = {name: randn(*shape, seed=99 + step) + 0.3 * randn(*shape, seed=7) for name, shape in SHAPES.items()}
    for name in ("table", "one_column", "bare_table"):
        grads[name] *= torch.rand(len(grads[name]), 1, generator=seeded(step)) < 0.2
    grads["stack"][1] *= step % 3 > 0
    grads["output"][7] = 0
    grads["thin"] *= step > 0
    return {name: grad.float() * (1e6 if step == 5 else 1) for name, grad in grads.items()}


@pytest.fixture(scope="module")
def truth():
    transform, params = HELM2.opt_fn(THETA), {name: param.double() for name, param in first(torch.float32).items()}
    state = transform.init(params, num_steps=20, embedding=["table", "one_column"], output=["output"])
    for step in range(STEPS):
        updates, state = transform.update(gradients(step), state, params)
        params = {name: param + updates[name] for name, param in params.items()}
    return params, state["tensors"]


def stepped(dtype=torch.float32, steps=STEPS, **options):
    params = {name: nn.Parameter(param) for name, param in first(dtype).items()}
    groups = [{"params": [param], **({MARKS[name]: True} if name in MARKS else {})} for name, param in params.items()]
    optimizer = Helm(groups, 20, weights=(HELM2, THETA), **options)
    for step in range(steps):
        for name, grad in gradients(step).items():
            params[name].grad = grad.to(dtype)
        optimizer.step()
    assert isinstance(optimizer._cache["plan"].step.bound.kernel, CPUHelm2) == options.get("fused", True)
    states = {name: optimizer.state[param] for name, param in params.items()}
    return params, {
        name: {key.removeprefix("tensors/"): each for key, each in own.items()} for name, own in states.items()
    }


def assert_near(found, expected):
    torch.testing.assert_close(found[0], expected[0], rtol=0, atol=3e-4, check_dtype=False)
    for name, entries in expected[1].items():
        for key, entry in entries.items():
            assert (found[1][name][key] - entry).norm() <= 1e-3 * entry.norm(), (name, key)


@pytest.mark.parametrize("instruction_set", loader.instruction_sets())
def test_the_cpu_kernel_gives_the_pure_functions_result(truth, instruction_set, monkeypatch):
    library = loader.open_library(instruction_set)
    monkeypatch.setattr(loader, "library", lambda: library)
    assert_near(stepped(), truth)


def test_the_plain_step_in_place_gives_it_too(truth):
    assert_near(stepped(fused=False), truth)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_both_round_half_precision_with_the_same_draws(dtype):
    kernel, plain = (stepped(dtype, 2, fused=fused)[0] for fused in (True, False))
    for name, param in kernel.items():
        assert (param != plain[name]).float().mean() < 0.02, name


def test_the_number_of_threads_changes_no_bit(monkeypatch):
    results = []
    for threads in (1, 3):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        results.append(stepped(steps=3))
    assert_same(*results)
