"""Helm's three kernels under the drop-in class, against the pure rule in float64."""

import copy
import math
from contextlib import nullcontext

import pytest
import torch
from torch import nn

import torchlopt
from tests.helm.backends import HAS_CUDA, THETA, Backend, backend_fixture
from tests.helpers import HELM2, ParticleOptimizers, assert_same, randn, random_theta
from tests.interpreter import tensor_core_rounding
from torchlopt._tree import tree_map, tree_stack
from torchlopt.learned.helm import in_place
from torchlopt.meta.unroll.particles import ParticleRule

ODD = [(), (0, 3), (67,), (1, 4200), (19, 1), (2, 2), (5, 4, 3, 2), (1, 9, 17), (70, 65)]
ALIGNED = [(4104,), (72, 80), (8, 16)]
backend = backend_fixture("CPUHelm", "TorchHelm", "TritonHelm")
compiled, triton = backend_fixture("CPUHelm", "TritonHelm"), backend_fixture("TritonHelm")


@pytest.mark.parametrize("jax_layout", [False, True])
def test_odd_aligned_and_empty_tensors_follow_the_rule(backend, jax_layout):
    backend.check(backend.tensors(ODD + ALIGNED), 3, jax_layout=jax_layout)


def test_it_follows_the_rule_between_refreshes_and_past_the_horizon(backend):
    with pytest.warns(UserWarning, match="passed the 20 steps") if backend.device == "cpu" else nullcontext():
        backend.check(backend.tensors([(9, 16), (5,)]), 22)


def test_the_plain_code_steps_large_tensors_in_pieces(monkeypatch):
    monkeypatch.setattr(in_place, "_LEAST_ELEMENTS", 4096)
    plain = Backend("TorchHelm")
    plain.check(plain.tensors([(4170, 8), (3, 4170), (140, 140), (9000,)]), 2)


def test_any_strides_give_the_same_steps(backend):
    window, matrix, cube, wide = backend.tensors([(6, 9, 3, 3), (66, 7), (3, 4, 5), (4, 12)])
    first = [window.contiguous(memory_format=torch.channels_last), matrix.T, cube.permute(2, 1, 0), wide[:, ::2]]
    backend.check(first, 2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_rounded_alike_and_its_small_steps_add_up(backend, dtype):
    first = [torch.ones(shape, dtype=dtype, device=backend.device) for shape in [(24, 40), (1001,)]]
    grads, moved = [[tensor.abs() for tensor in backend.tensors([(24, 40), (1001,)], 1, dtype)]] * 3, []
    for kind, start in [
        (backend, first),
        (Backend("TorchHelm"), first),
        (backend, tree_map(torch.Tensor.float, first)),
    ]:
        params, optimizer = kind.optimizer([tensor.to(kind.device) for tensor in start])
        # A step is then about a tenth of the spacing.
        optimizer.param_groups[0].update(lr=5 * torch.finfo(dtype).eps, initial_lr=1.0)
        kind.steps(params, optimizer, grads)
        moved.append(torch.cat([1 - param.detach().cpu().float().flatten() for param in params]))
    assert (moved[0] != moved[1]).float().mean() < 0.01
    assert moved[2].abs().mean() < torch.finfo(dtype).eps / 2
    assert abs(moved[0] @ moved[2] / (moved[2] @ moved[2]) - 1) < 0.2


@pytest.mark.parametrize("fault", [math.nan, math.inf, 1e20])
def test_a_refused_step_changes_no_bit_and_is_counted(backend, fault):
    shapes = [(70, 9), (8, 16), (5,)]
    params, optimizer = backend.optimizer(backend.tensors(shapes), weight_decay=1e-4)
    backend.steps(params, optimizer, [backend.tensors(shapes, 1)])
    before, grads = copy.deepcopy((params, optimizer.state_dict())), backend.tensors(shapes, 2)
    grads[0][69, 8] = fault
    with pytest.warns(RuntimeWarning, match="skipped a step"):  # noqa: PT031
        backend.steps(params, optimizer, [grads])
        assert optimizer.skipped_steps == 1
    assert_same((params, optimizer.state_dict()), before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_extreme_entries_keep_their_kind_and_sway_no_other(backend, dtype):
    shapes, extremes, results = [(6, 8), (5,)], [math.nan, -math.inf, torch.finfo(dtype).min], []
    for values in (extremes, [0.0] * 3):
        first, grads = backend.tensors(shapes, 0, dtype), backend.tensors(shapes, 1, dtype)
        first[0][5, :3], grads[0][5] = torch.tensor(values), 0
        params, optimizer = backend.optimizer(first, weight_decay=1e-4)
        backend.steps(params, optimizer, [grads] * 2)
        results.append(params)
    assert_same((results[0][0][:5], results[0][1]), (results[1][0][:5], results[1][1]))
    assert_same(results[0][0][5, :3].cpu(), torch.tensor(extremes, dtype=dtype))


def test_each_group_has_its_own_lr_and_decay(backend):
    first, grads = backend.tensors([(8, 8), (7,)]), backend.tensors([(8, 8), (7,)], 1)
    plain, optimizer = backend.optimizer(first)
    backend.steps(plain, optimizer, [grads])
    params = [nn.Parameter(tensor.clone()) for tensor in first]
    groups = [
        {"params": params[:1], "lr": torch.tensor(0.5, device=backend.device)},
        {"params": params[1:], "weight_decay": 1e-3},
    ]
    optimizer = torchlopt.LearnedOptimizer(groups, (HELM2, THETA), 20, fused=backend.is_fused)
    backend.steps(params, optimizer, [grads])
    # It is AdamW's, at its step size. It has none of its own for a vector.
    share = 1e-3 * optimizer.state[params[1]]["tensors/signals"][-3]
    torch.testing.assert_close(params, [(first[0] + plain[0]) / 2, plain[1] - share * first[1]], rtol=0, atol=1e-6)


def test_tensor_cores_keep_the_step_of_an_ill_conditioned_gradient(triton):
    spectrum = torch.arange(1.0, 65) ** -1.5
    left, right = (torch.linalg.qr(randn(64, 64, seed=seed)).Q.float() * spectrum for seed in (1, 2))
    triton.tolerance = 1e-2
    with nullcontext() if HAS_CUDA else tensor_core_rounding():
        triton.check(
            triton.tensors([(64, 64)]), 12, gradient=lambda step: [left @ randn(64, 64, seed=step).float() @ right.T]
        )


def test_particles_have_their_own_weights_counts_and_lengths(compiled):
    def particles(make):
        return tree_stack([tree_stack([make(2 * i + j) for j in range(2)]) for i in range(2)])

    shapes, rule, results = (
        [(5,), (8,), (3, 70), (8, 8), (130, 4), (2, 32, 33)],
        ParticleRule(HELM2, replay=False),
        [],
    )
    thetas = particles(lambda i: tree_map(lambda value: value.to(compiled.device), random_theta(HELM2, i)))
    params = particles(lambda i: compiled.tensors(shapes, i))
    state = rule.init(thetas, params, torch.tensor([[9, 30], [50, 70]], device=compiled.device))
    state["count"] = torch.tensor([[0, 5], [8, 3]], device=compiled.device)
    for is_in_place in (False, True):
        own, optimizers = tree_map(torch.clone, (params, state)), ParticleOptimizers(rule, thetas, is_in_place)
        for step in range(2):
            grads = particles(lambda i, step=step: compiled.tensors(shapes, 4 * step + i + 9))
            own = optimizers.step(grads, own[1], own[0], torch.ones(2, 2, device=compiled.device))
        results.append((own[0], own[1]["count"]))
    assert_same(results[0][1], results[1][1])
    for expected, found, start in zip(results[0][0], results[1][0], params, strict=True):
        error, step = ((expected - each).flatten(2).norm(dim=2) for each in (found, start))
        assert (error <= compiled.tolerance * step).all()
