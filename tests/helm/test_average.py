"""`Helm(average=True)`, against an average of the recorded weights."""

import copy
import math
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

from tests.helpers import assert_same, batch_loss, randn, small_model, snapshot, train
from tests.optim.recorder import Ledger, capture
from torchlopt import Helm


def started(steps=0, dtype=torch.float32, average=True, seed=0, **options):
    model = nn.Sequential(nn.BatchNorm1d(5), small_model(seed)).to(dtype)
    optimizer = Helm(model, average=average, **options)
    train(model, optimizer, range(steps))
    return model, optimizer


def flat(model):
    return torch.cat([each.flatten().double() for each in model.state_dict().values() if each.is_floating_point()])


def average_of(model, optimizer):
    with optimizer.averaged():
        return flat(model)


def expected_average(history):
    """Each stretch of steps counts by the weights at its end."""
    ends = [0]
    while (end := ends[-1] + (4 if ends[-1] < 128 else 8)) <= len(history):
        ends.append(end)
    masses = (torch.tensor(ends, dtype=torch.float64) / ends[-1]).pow(9).diff()
    return masses @ torch.stack([history[end - 1] for end in ends[1:]])


@pytest.mark.parametrize(("dtype", "fused"), [(torch.float32, True), (torch.float64, False), (torch.bfloat16, True)])
def test_the_block_holds_the_weighted_mean_and_leaves_no_trace(dtype, fused):
    (model, optimizer), plain, history = started(0, dtype, fused=fused), started(140, dtype, False, fused=fused), []
    for step in range(140):
        if step % 30 == 0:
            before = snapshot(model, optimizer)
            average_of(model, optimizer)
            assert_same(snapshot(model, optimizer), before)
        train(model, optimizer, [step])
        history.append(flat(model))
    assert_same(model.state_dict(), plain[0].state_dict())
    eps = torch.finfo(dtype).eps
    tolerance = {"rtol": 0.55 * eps, "atol": 3e-4} if dtype.itemsize == 2 else {"rtol": 8 * eps, "atol": eps}
    torch.testing.assert_close(average_of(model, optimizer), expected_average(history), **tolerance)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_follows_a_change_of_the_last_bit(dtype):
    param = nn.Parameter(torch.ones(3, dtype=dtype))
    param.grad, optimizer = torch.zeros_like(param), Helm([param], average=True)
    for step in range(60):
        param.data.fill_(1 + torch.finfo(dtype).eps * (step >= 40))
        optimizer.step()
    with optimizer.averaged():
        assert param.tolist() == [1 + torch.finfo(dtype).eps] * 3


def test_batch_norms_statistics_suit_the_average():
    """A bias drifts, so that the last statistics belong to the last weights alone."""
    model = nn.Sequential(small_model(), nn.BatchNorm1d(3, momentum=0.5))
    optimizer, inputs = Helm(model, average=True), randn(256, 5).float()
    for step in range(120):
        optimizer.zero_grad()
        (model(inputs) - inputs[:, :3]).square().mean().backward()
        optimizer.step()
        model[0][2].bias.data += 0.01 * (step > 40)
    own = copy.deepcopy(model[1].state_dict())
    with optimizer.averaged():
        truth = model[0](inputs).mean(0)
        assert (model[1].running_mean - truth).norm() < (own["running_mean"] - truth).norm() / 2
        torch.optim.swa_utils.update_bn([inputs], model)
    assert_same(model[1].running_var, own["running_var"])


def test_mistakes_are_named_and_change_nothing():
    model, optimizer = started(5)
    before = snapshot(model, optimizer)
    with pytest.raises(RuntimeError, match="Leave the averaged"), optimizer.averaged():  # noqa: PT012
        average_of(model, optimizer)
        optimizer.step()
    assert_same(snapshot(model, optimizer), before)
    with pytest.raises(RuntimeError, match="average=True"):
        average_of(*started(average=False))
    with pytest.raises(ValueError, match=r"average must be True or False, got 0\.99"):
        started(average=0.99)


@pytest.mark.filterwarnings("ignore:.* skipped a")
def test_a_skipped_step_is_left_out():
    model, optimizer = started(3)
    model[1][0].weight.grad[0] = math.nan
    optimizer.step()
    train(model, optimizer, range(3, 9))
    assert_same(snapshot(model, optimizer), snapshot(*started(9)))


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("how", ["state_dict", "in_the_block", "pickle", "distributed", "flattened"])
def test_a_run_resumes_to_the_same_bits(how, dtype, tmp_path):
    saved, (model, optimizer) = started(35, dtype), started(0, dtype, seed=1)
    if how == "pickle":
        model, optimizer = pickle.loads(pickle.dumps(saved))
    elif how == "state_dict":
        optimizer.load_state_dict(saved[1].state_dict())
        model.load_state_dict(saved[0].state_dict())
    elif how == "in_the_block":
        with saved[1].averaged(), optimizer.averaged():
            optimizer.load_state_dict(saved[1].state_dict())
            model.load_state_dict(saved[0].state_dict())
    else:
        options = StateDictOptions(flatten_optimizer_state_dict=how == "flattened")
        dcp.save(dict(zip("mo", get_state_dict(*saved, options=options), strict=True)), checkpoint_id=tmp_path)
        loaded = dict(zip("mo", get_state_dict(model, optimizer, options=options), strict=True))
        dcp.load(loaded, checkpoint_id=tmp_path)
        set_state_dict(model, optimizer, model_state_dict=loaded["m"], optim_state_dict=loaded["o"], options=options)
    for each in (saved, (model, optimizer)):
        train(*each, range(35, 40))
    assert_same([flat(model), average_of(model, optimizer)], [flat(saved[0]), average_of(*saved)])


def test_a_checkpoint_from_the_block_that_is_loaded_outside_warns_and_goes_on_from_its_own_weights():
    saved, (model, optimizer) = started(5), started(seed=1)
    with saved[1].averaged():
        model.load_state_dict(saved[0].state_dict())
        optimizer.load_state_dict(saved[1].state_dict())
    with pytest.warns(UserWarning, match="held the average"):
        optimizer.step()
    assert_same(flat(model), flat(saved[0]))


@pytest.mark.parametrize("average", [True, False])
def test_a_resumed_run_may_gain_or_drop_the_average(average):
    saved, (model, optimizer) = started(5, average=not average), started(average=average, seed=1)
    optimizer.load_state_dict(saved[1].state_dict())
    model.load_state_dict(saved[0].state_dict())
    for step in (5, 6):
        if average:
            assert_same(average_of(model, optimizer), flat(model))
        train(model, optimizer, [step])
    assert_same(flat(model), flat(started(7)[0]))
    assert (
        optimizer.state[model[0].weight].keys()
        == (fresh := started(1, average=average))[1].state[fresh[0][0].weight].keys()
    )


def test_a_parameter_that_is_added_late_or_rests_is_averaged():
    model, optimizer = started(3)
    optimizer.add_param_group({"params": [late := nn.Parameter(torch.ones(2))]})
    late.sum().backward()
    optimizer.step()
    with optimizer.averaged():
        assert late.max() < 1
    for step in range(20):
        optimizer.zero_grad()
        batch_loss(model, step).backward()
        optimizer.step()
    own = late.clone()
    with optimizer.averaged():
        torch.testing.assert_close(late, own)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_graph_gives_the_eager_average(dtype, device):
    def run(is_captured):
        param = nn.Parameter(torch.ones(4, dtype=dtype, device=device))
        param.grad, optimizer = torch.ones_like(param), Helm([param], average=True, fused=False)
        optimizer.step()
        step = capture(optimizer.step, device).replay if is_captured else optimizer.step
        while optimizer._steps_taken() < 40:
            step()
        with optimizer.averaged():
            return param.clone()

    torch.testing.assert_close(run(True), run(False))


def test_it_takes_one_copy_and_most_steps_of_a_long_run_do_nothing_for_it():
    sizes, operations = [], []
    for average in (False, True):
        param = nn.Parameter(torch.ones(1000))
        param.grad, optimizer = torch.ones_like(param), Helm([param], average=average)
        for _ in range(330):
            optimizer.step()
        with Ledger() as ledger:
            for _ in range(12):
                optimizer._after_step()
        sizes.append(sum(entry.nbytes for entry in optimizer.state[param].values()))
        operations.append(ledger.operations)
    assert (sizes[1] - sizes[0], operations) == (param.nbytes, [0, 2])
