import math

import pytest
import torch
from torch import nn

from tests.helpers import assert_same, randn, seeded
from tests.meta.problems import regression
from torchlopt import tasks
from torchlopt._tree import tree_leaves


def test_a_module_task_is_a_function_of_its_key_alone():
    task = regression(lambda: nn.Sequential(nn.Linear(3, 9), nn.Dropout(), nn.Linear(9, 1)))
    before = torch.get_rng_state()

    def sample(seed):
        key = seeded(seed)
        params, data = task.init(key), task.datasets.train(key)
        return params, data, task.loss(params, key, data), task.loss(params, key, data)

    first = sample(0)
    assert_same(sample(0), first)
    assert first[2] != first[3]
    assert not any(torch.equal(a, b) for a, b in zip(tree_leaves(first), tree_leaves(sample(1)), strict=True))
    assert_same(torch.get_rng_state(), before)


def test_a_module_that_is_given_is_copied_and_never_changed():
    module = nn.Sequential(nn.Linear(3, 1), nn.BatchNorm1d(1))
    task = tasks.ModuleTask(module, nn.functional.mse_loss, (randn(9, 3).float(), randn(9, 1).float()))
    params, state = task.init_with_state(seeded())
    _, after = task.loss_with_state(params, state, seeded(), task.datasets.train(seeded()))
    assert_same(params | state, dict(module.state_dict()))
    assert (int(after["1.num_batches_tracked"]), int(state["1.num_batches_tracked"])) == (1, 0)


def test_a_dataset_is_sampled_with_its_augmentation_seeded():
    class Noisy(torch.utils.data.Dataset):
        def __len__(self):
            return 5

        def __getitem__(self, index):
            return index + torch.rand(1), index

    split = tasks.ModuleTask(lambda: nn.Linear(1, 5), nn.functional.cross_entropy, Noisy(), 64).datasets.train
    x, y = split(seeded())
    assert_same(split(seeded()), [x, y])
    assert_same(x[:, 0].long(), y)
    assert y.unique().tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((torch.ones(5, 1), torch.ones(4)), r"same number of rows.*\[5, 4\]"),
        (torch.ones(5, 1), r"pair \(x, y\)"),
        (torch.utils.data.DataLoader([1]), r"pass its \.dataset"),
    ],
)
def test_data_of_the_wrong_form_is_named(data, message):
    with pytest.raises((ValueError, TypeError), match=message):
        tasks.ModuleTask(lambda: nn.Linear(1, 1), nn.functional.mse_loss, data)


def test_the_classifiers_loss_is_cross_entropy_and_its_cap_catches_nan():
    task = tasks.image_mlp(tasks.load_digits(), [5])
    x, y = task.datasets.train(seeded())
    logits = task.make_module(seeded())(x)
    torch.testing.assert_close(task.loss_fn(logits, y), nn.functional.cross_entropy(logits, y))
    capped = task.normalizer(torch.tensor([0.5, 9.0, math.nan, math.inf, -math.inf]))
    assert capped.tolist() == pytest.approx([0.5] + [1.5 * math.log(10)] * 4)


@pytest.mark.parametrize(("level", "distinct"), [("global", 1), ("tensor", 4), ("parameter", 21)])
def test_reparameterisation_keeps_the_function_and_scales_the_gradient(level, distinct):
    task = regression(dtype=torch.float64)
    scaled = tasks.ReparamWeightsFamily(tasks.single_task_to_family(task), level, (0.1, 10)).sample_task(seeded(3))
    data = task.datasets.train(seeded())
    params, small = task.init(seeded()), scaled.init(seeded())
    (grads, loss), (large, same_loss) = (
        torch.func.grad_and_value(t.loss)(p, seeded(), data) for t, p in [(task, params), (scaled, small)]
    )
    scales = {name: params[name] / small[name] for name in params}
    torch.testing.assert_close((same_loss, large), (loss, {name: scales[name] * grads[name] for name in grads}))
    torch.testing.assert_close(scaled.loss_with_state(*scaled.init_with_state(seeded()), seeded(), data)[0], loss)
    values = torch.cat([scale.flatten() for scale in scales.values()]).float().unique()
    assert len(values) == distinct
    assert 0.1 <= values.min() <= values.max() <= 10
