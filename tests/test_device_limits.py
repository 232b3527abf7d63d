"""What only a GPU would refuse or wait for, shown without one."""

import pytest
import torch
from torch import nn

import torchlopt
from tests.helpers import HELM2, assert_same, seeded
from tests.optim.recorder import Recording, pretend_to_capture
from torchlopt._precision import unscale


@pytest.mark.parametrize("enabled", [True, False])
def test_a_grad_scalers_scale_is_undone_without_reading_it(enabled):
    scaler, loss = torch.amp.GradScaler("cpu", init_scale=8.0, enabled=enabled), torch.tensor(3.0)
    scaled = scaler.scale(loss)
    with Recording():
        unscaled = unscale(scaled, scaler)
    assert unscaled == loss


def test_a_rule_draws_the_same_weights_under_any_default_device():
    with torch.device("meta"):
        theta = HELM2.init(seeded())
    assert_same(theta, HELM2.init(seeded()))


def test_a_sparse_gradient_is_refused_in_a_graph_since_it_waits():
    table = nn.Embedding(6, 4, sparse=True)
    optimizer = torchlopt.Helm(table)
    table(torch.tensor([1, 1, 4])).sum().backward()
    optimizer.step()
    before = table.weight.clone()
    with pretend_to_capture(), pytest.raises(RuntimeError, match="sparse=False"):
        optimizer.step()
    assert torch.equal(table.weight, before)
