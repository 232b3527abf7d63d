import pytest
import torch
from torch import nn

from tests.helpers import assert_same, seeded
from torchlopt import tasks


def test_shrunk_images_are_the_means_of_their_squares():
    digits = tasks.load_digits()
    small = tasks.shrunk(digits, 4)
    for (images, labels), (found, own_labels) in zip(digits[2:], small[2:], strict=True):
        torch.testing.assert_close(found, images.reshape(-1, 1, 2, 4, 2, 4).mean((3, 5)))
        assert_same(own_labels, labels)
    with pytest.raises(ValueError, match="factor must be an integer from 1 to 8"):
        tasks.shrunk(digits, 9)


def test_a_pretrained_task_starts_every_episode_at_the_fit_and_leaves_the_original_alone():
    x, slope = torch.randn(64, 3, generator=seeded()), torch.tensor([[1.0, -2.0, 0.5]])
    task = tasks.ModuleTask(lambda: nn.Linear(3, 1, bias=False), nn.functional.mse_loss, (x, x @ slope.T), 32)
    before = task.init(seeded()), torch.get_rng_state()
    fitted = tasks.pretrained(task, 200, lr=0.1)
    for seed in (0, 1):
        torch.testing.assert_close(fitted.init(seeded(seed))["weight"], slope, rtol=0, atol=0.01)
    assert_same((task.init(seeded()), torch.get_rng_state()), before)
