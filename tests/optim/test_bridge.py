from typing import NamedTuple

import pytest
import torch
from torch import nn

import torchlopt
from tests.helpers import assert_same, batch_loss, run, small_model, snapshot, train
from torchlopt._tree import tree_leaves, tree_map


def test_adam_equals_torchs_with_groups_a_schedule_and_a_branch_used_now_and_then():
    results = []
    for ours in (True, False):
        model = small_model(dtype=torch.float64)
        groups = [{"params": model[0].parameters()}, {"params": model[2].parameters(), "lr": 0.3, "weight_decay": 0.1}]
        optimizer = (
            torchlopt.TransformOptimizer(groups, torchlopt.adam(1.0), 0.1)
            if ours
            else torch.optim.AdamW(groups, 0.1, weight_decay=0)
        )
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10)
        for step in range(10):
            model[2].requires_grad_(step % 3 == 2)
            train(model, optimizer, [step])
            scheduler.step()
        results.append(model.state_dict())
    torch.testing.assert_close(*results, rtol=0, atol=1e-12)


class Remembered(NamedTuple):
    steps: int
    last: dict
    nothing: None


def remembering():
    """Keeps the very tensors that it is given, in a named tuple."""

    def update(grads, state, params):
        updates = tree_map(
            lambda g, p, last: -0.1 * (g + last[0] + p - last[1]) / (state.steps + 1), grads, params, state.last
        )
        return updates, Remembered(state.steps + 1, tree_map(lambda g, p: (g, p), grads, params), None)

    return torchlopt.Transform(lambda params: Remembered(0, tree_map(lambda p: (p, p), params), None), update)


def test_any_state_survives_a_resume_and_a_loop_that_overwrites_its_tensors():
    param, grads = nn.Parameter(torch.ones(2)), [torch.tensor([1.0, step]) for step in range(4)]
    param.grad, optimizer = torch.zeros(2), torchlopt.TransformOptimizer([param], remembering())
    for step, grad in enumerate(grads):
        param.grad.copy_(grad)
        optimizer.step()
        if step == 1:
            saved, optimizer = optimizer.state_dict(), torchlopt.TransformOptimizer([param], remembering())
            optimizer.load_state_dict(saved)
    assert_same(param.data, run(remembering(), torch.ones(2), grads))


def test_a_state_in_one_piece_cannot_lose_a_parameter_in_silence():
    in_a_list = torchlopt.Transform(
        lambda params: [p * 0 for p in tree_leaves(params)], lambda g, state, params: (g, state)
    )
    model = small_model()
    optimizer = torchlopt.TransformOptimizer(model.parameters(), in_a_list)
    train(model, optimizer, range(1))
    model[0].bias.grad = None
    with pytest.raises(ValueError, match="in one piece"):
        optimizer.step()


def test_an_update_of_the_wrong_shape_changes_nothing():
    summing = torchlopt.Transform(lambda params: {}, lambda g, state, params: (g | {"#3": g["#3"].sum()}, state))
    model = small_model()
    optimizer = torchlopt.TransformOptimizer(model.parameters(), summing)
    batch_loss(model, 0).backward()
    before = snapshot(model, optimizer)
    with pytest.raises(ValueError, match=r"shape \(\), where a tensor of shape \(3,\)"):
        optimizer.step()
    assert_same(snapshot(model, optimizer), before)


def test_a_loss_for_each_example_is_refused():
    with pytest.raises(ValueError, match=r"one number, got a tensor of shape \(8,\)"):
        torchlopt.TransformOptimizer(small_model().parameters(), torchlopt.sgd(0.1)).step(loss=torch.ones(8))
