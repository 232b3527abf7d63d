"""The per-element rules' kernels keep their state where it lies, and write nothing that is not theirs."""

# ruff: noqa: F811
import math

import pytest
import torch

import torchlopt
from tests.helpers import ALL_RULES, FUSED_RULES, assert_same, random_theta, rule_id
from tests.learned.builds import kernel, tensors  # noqa: F401
from torchlopt import learned
from torchlopt._tree import tree_leaves, tree_map
from torchlopt.learned.rules.elementwise import celo2_kernel

VELO, CELO2 = FUSED_RULES[2], FUSED_RULES[4]
FILLERS = torch.tensor([math.nan, -math.inf, torch.finfo().min])


def drop_in(rule, values, **options):
    params = [torch.nn.Parameter(value.clone()) for value in values]
    for param, grad in zip(params, tensors([value.shape for value in values]), strict=True):
        param.grad = grad.cos().to(param)
    return params, torchlopt.LearnedOptimizer(params, (rule, random_theta(rule)), num_steps=10, **options)


@pytest.mark.parametrize("rule", [*FUSED_RULES, learned.Celo()], ids=rule_id)
def test_state_keeps_its_addresses_through_steps_and_a_new_binding(rule):
    params, optimizer = drop_in(rule, tensors([(3,), (4, 5), (4, 3, 2)]))
    found = []
    for _ in range(3):
        optimizer.step(loss=1.0)
        entries = optimizer.param_groups[0]["shared_state"], *optimizer.state.values()
        found.append([leaf.data_ptr() for leaf in tree_leaves(entries) if torch.is_tensor(leaf)])
        # A gradient at another alignment calls for a new binding.
        params[0].grad = torch.ones(4)[1:]
    assert found[0] == found[1] == found[2]


def test_state_that_shares_memory_is_not_written_through():
    theta, params = random_theta(VELO), tensors([(3,), (3,), (3,)])
    transform, before = VELO.opt_fn(theta), tree_map(torch.clone, theta)
    state = transform.init(params, num_steps=10)
    state["tensors"][1] = dict(state["tensors"][0])
    state["tensors"][2]["lstm"] = theta["rnn_params/rnn/linear/b"][8:]
    grads = tree_map(torch.cos, params)
    expected = transform.update(grads, state, params, loss=1.0)[1]
    torch.testing.assert_close(transform.step_(grads, state, params, loss=1.0), expected)
    assert_same(theta, before)


def assert_fillers_spoil_nothing(rule, device="cpu", **options):
    results = []
    for fillers in (FILLERS, torch.zeros(3)):
        values = tensors([(4, 5), (7,)], device)
        values[0][0, :3] = values[1][:3] = fillers
        params, optimizer = drop_in(rule, values, **options)
        optimizer.step(loss=1.0)
        results.append([param.detach().flatten().cpu() for param in params])
    for filled, clean in zip(*results, strict=True):
        torch.testing.assert_close(filled, torch.cat([FILLERS, clean[3:]]), equal_nan=True)


@pytest.mark.parametrize("rule", [rule for rule in ALL_RULES if rule.name != "helm"], ids=rule_id)
def test_an_extreme_entry_counts_as_zero_and_stays_in_plain_code(rule):
    assert_fillers_spoil_nothing(rule, fused=False, weight_decay=0.0)


@pytest.mark.parametrize("rule", [FUSED_RULES[0], VELO, CELO2], ids=rule_id)
def test_an_extreme_entry_counts_as_zero_and_stays_in_the_kernel(rule, kernel):
    assert_fillers_spoil_nothing(rule, kernel.device, weight_decay=0.01)


@pytest.mark.parametrize("rule", [VELO, CELO2], ids=rule_id)
def test_steps_below_the_spacing_of_bfloat16_add_up(rule):
    moved = []
    for dtype in (torch.float32, torch.bfloat16):
        params, optimizer = drop_in(rule, [torch.ones(shape, dtype=dtype) for shape in ((32, 32), (1024,))], lr=1e-4)
        optimizer.param_groups[0]["weight_decay"] = 5.0
        for _ in range(10):
            optimizer.step(loss=1.0)
        moved.append([(param.detach().float() - 1).mean() for param in params])
    torch.testing.assert_close(*moved, rtol=0.05, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_celo2_steps_alike_in_pieces_of_any_size(dtype, monkeypatch):
    results = []
    for least in (2**18, 7):
        monkeypatch.setattr(celo2_kernel, "_LEAST_PIECE", least)
        params, optimizer = drop_in(CELO2, tensors([(4, 5), (4, 5), (30,), (30,), (), (2, 1, 3)], dtype=dtype))
        for _ in range(2):
            optimizer.step()
        results.append((params, list(optimizer.state.values())))
    torch.testing.assert_close(*results)
