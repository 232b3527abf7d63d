"""Every drop-in class under every trainer gives the plain loop's result."""

import pytest
import torch

import torchlopt
from tests.helpers import FUSED_RULES, random_theta
from tests.hosts.problem import OPTIMIZERS, STEPS, assert_matches, loss_on

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def trainers():
    from tests.hosts import trainers

    return trainers


@pytest.mark.parametrize("host", ["lightning", "hugging_face", "accelerate"])
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("how", [{}, {"k": 2}, {"k": 2, "stop": 3}, {"wrapped": 2}, {"wrapped": 2, "stop": 3}], ids=str)
def test_a_trainer_gives_the_plain_result(trainers, host, name, how, tmp_path):
    assert_matches(trainers.HOSTS[host](name, tmp_path, **how), name)


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("how", [{"k": 2}, {"wrapped": 2}], ids=str)
def test_lightning_with_a_grad_scaler(trainers, name, how, tmp_path):
    from lightning.pytorch.plugins import MixedPrecision

    # Autocast leaves float64 alone, so only the scaler acts.
    plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
    assert_matches(trainers.with_lightning(name, tmp_path, **how, plugins=[plugin]), name)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_lightnings_manual_mode_flushes_through_its_proxy(trainers, name, tmp_path):
    class Manual(trainers.Lit):
        def __init__(self, name, dtype, _):
            super().__init__(name, dtype, 99)
            self.automatic_optimization = False

        def training_step(self, rows, index):
            optimizer = self.optimizers()
            optimizer.zero_grad()
            self.manual_backward(loss := loss_on(self.net, rows))
            optimizer.step(loss=loss)
            if index % 2:
                optimizer.flush()

    assert_matches(trainers.with_lightning(name, tmp_path, wrapped=2, module=Manual), name)


def test_lightning_drives_the_adaptive_mode(trainers, tmp_path):
    assert_matches(trainers.with_lightning("adaptive", tmp_path), "adaptive")


def test_lightnings_accumulation_refuses_adaptive_damping(trainers, tmp_path):
    with pytest.raises(ValueError, match="whole batch"):
        trainers.with_lightning("adaptive", tmp_path, k=2)


@pytest.mark.parametrize("name", ["kfac", "learned"])
def test_hugging_face_can_build_the_optimizer_itself(trainers, name, tmp_path):
    def recipe(model):
        if name == "kfac":
            settings = {"loss": "mse", "estimation_mode": "ggn_exact", "inverse_update_period": 2}
            return torchlopt.KFAC, {"model": model, "num_steps": 2 * STEPS, "epochs": 1, **settings}
        return torchlopt.LearnedOptimizer, {"weights": (FUSED_RULES[2], random_theta(FUSED_RULES[2])), "num_steps": 20}

    assert_matches(trainers.with_hugging_face(name, tmp_path, optimizer_cls_and_kwargs=recipe), name)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_lightning_clips_each_micro_batch_under_a_grad_scaler(trainers, name, tmp_path):
    from lightning.pytorch.plugins import MixedPrecision

    plugin, how = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu")), {"wrapped": 2}
    clipped, scaled = (
        trainers.with_lightning(name, tmp_path, **how, gradient_clip_val=0.01, plugins=plugins)
        for plugins in ([], [plugin])
    )
    torch.testing.assert_close(scaled, clipped)
    assert not clipped[0].allclose(trainers.with_lightning(name, tmp_path, **how)[0])
