"""DeepSpeed's ZeRO hands an optimizer flat vectors. Its calls are repeated here; `ranks.py` runs the real FSDP1."""

import copy
import warnings

import pytest
import torch
from torch import nn

import torchlopt
from tests.helpers import ALL_RULES, randn, random_theta

SHAPES = [(4, 3), (4,), (2, 4)]


def tensors(shapes=SHAPES):
    return [nn.Parameter(randn(*shape, seed=seed)) for seed, shape in enumerate(shapes)]


def flat(params):
    return torch.cat([param.detach().flatten() for param in params]).requires_grad_()


def step(optimizer):
    for group in optimizer.param_groups:
        for param in group["params"]:
            param.grad = param.detach().sin()
    optimizer.step(loss=1.0)


def train(optimizer, stage=0):
    """The parameters as one vector, and the warnings. ZeRO's calls are those of its `_optimizer_step`."""
    groups = optimizer.param_groups
    held = [[flat(group["params"])] if stage else group["params"] for group in groups]
    for group, params in zip(groups, held, strict=True):
        group["params"] = [] if stage == 3 else params
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            for group, params in zip(groups, held, strict=True) if stage else [(groups[0], held[0])]:
                optimizer.param_groups, group["params"] = [group] if stage == 2 else groups, params
                # ZeRO looks up the state of groups that have yet to step.
                optimizer.state.setdefault(params[0], {})
                step(optimizer)
                optimizer.param_groups, group["params"] = groups, [] if stage == 3 else params
    return flat(param for params in held for param in params), [str(each.message) for each in caught]


def helm(params):
    return torchlopt.LearnedOptimizer(params, num_steps=20)


@pytest.mark.parametrize("rule", ALL_RULES, ids=lambda rule: rule.name)
def test_a_rule_warns_if_flattening_changes_its_steps(rule):
    (plain, quiet), (flattened, said) = (
        train(torchlopt.LearnedOptimizer(tensors(), (rule, random_theta(rule)), 20), stage) for stage in (0, 2)
    )
    assert quiet == []
    assert len(said) == (not torch.allclose(plain, flattened, rtol=0, atol=1e-13))


@pytest.mark.parametrize("stage", [2, 3])
def test_groups_that_step_in_turn_give_one_warning_with_cause_and_cure(stage):
    first, *others = tensors()
    optimizer = copy.deepcopy(helm([{"params": [first]}, {"params": others}]))
    # As Accelerate does.
    optimizer.load_state_dict(optimizer.state_dict())
    (message,) = train(optimizer, stage)[1]
    assert all(word in message for word in ("helm", "ZeRO", "whiten", "fully_shard"))


def test_a_matrix_that_zero_3_had_emptied_beforehand_is_noticed():
    (param,) = tensors([(0,)])
    param.ds_shape = torch.Size([4, 3])
    optimizer = helm([param])
    optimizer.param_groups[0]["params"] = [flat(tensors([(6,)]))]
    with pytest.warns(UserWarning, match="ZeRO"):
        step(optimizer)


@pytest.mark.parametrize(
    ("given", "later"),
    [([(50,)], [(50,)]), ([(50,)], [(60,)]), ([(5,), (7,)], [(5,), (7,)]), (SHAPES, SHAPES), (SHAPES, [(4,)])],
    ids=["one vector", "one that grew", "vectors", "tensors swapped for their like", "only a bias is left"],
)
def test_a_users_own_vectors_give_no_warning(given, later):
    optimizer = helm(tensors(given))
    optimizer.param_groups[0]["params"] = tensors(later)
    assert train(optimizer)[1] == []
