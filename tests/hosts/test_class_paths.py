"""Tools that are given an optimizer's class or its path, and pass it settings of their own."""

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DataLoader

import torchlopt
from tests.helpers import assert_same, batch_loss, small_model
from tests.hosts.problem import ROWS, STEPS, X, Y, make_model, rows_of, train


def kohya(model, **optimizer_args):
    """As `get_optimizer` and LoRA's `prepare_optimizer_params` in sd-scripts: views of dicts, each with a rate."""
    groups = [{"params": dict(layer.named_parameters()).values(), "lr": 1e-4} for layer in (model[0], model[2])]
    return torchlopt.Helm(groups, lr=2e-6, **optimizer_args)


def torchtune(model):
    """As the LoRA recipes' `config.instantiate`, with the keys that their configs hold for AdamW."""
    model[2].bias.requires_grad_(False)
    return torchlopt.Helm(params=model.parameters(), fused=True, weight_decay=0.01, lr=1e-4)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("build", [kohya, torchtune, lambda model: kohya(model, betas=(0.9, 0.99), weight_decay=0.01)])
def test_the_tools_rate_and_warm_up_limit_the_steps_and_its_run_resumes(build):
    def started():
        optimizer = build(model := small_model())
        return model, optimizer, LambdaLR(optimizer, lambda step: min(1, step / 4))

    def run(model, optimizer, scheduler, steps):
        for step in steps:
            before, rate = model[0].weight.detach().clone(), optimizer.param_groups[0]["lr"]
            batch_loss(model, step).backward()
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad(set_to_none=True)
            # The decay comes on top.
            assert 0.5 * rate <= (model[0].weight - before).square().mean().sqrt() <= 2 * rate

    run(*(unbroken := started()), range(3))
    for part, saved in zip(resumed := started(), unbroken, strict=True):
        part.load_state_dict(saved.state_dict())
    for each in (unbroken, resumed):
        run(*each, range(3, 6))
    assert_same(resumed[0].state_dict(), unbroken[0].state_dict())


def test_one_helm_for_each_parameter_can_step_in_the_backward_pass():
    """As torchtune's `optimizer_in_bwd`."""
    model = small_model()
    before = batch_loss(model, 0).item()
    for param in model.parameters():
        optimizer = torchlopt.Helm([param], lr=0.01)
        param.register_post_accumulate_grad_hook(lambda _, own=optimizer: (own.step(), own.zero_grad())[0])
    for _ in range(30):
        batch_loss(model, 0).backward()
    assert batch_loss(model, 0) < 0.7 * before


@pytest.mark.slow
@pytest.mark.parametrize(("name", "calls_itself"), [("Helm", False), ("KFAC", False), ("KFAC", True)])
def test_lightnings_cli_gives_the_result_of_a_plain_loop(name, calls_itself, monkeypatch):
    from lightning.pytorch import LightningModule
    from lightning.pytorch.cli import LightningCLI

    class Module(LightningModule):
        def __init__(self):
            super().__init__()
            self.net = make_model()

        def forward(self, x):
            return 2 * self.net(x)

        def training_step(self, rows):
            return nn.functional.mse_loss((self if calls_itself else self.net)(X[rows]), Y[rows])

        def train_dataloader(self):
            return DataLoader(range(len(X)), ROWS)

    monkeypatch.setattr("sys.argv", ["train.py"])
    settings = {"loss": "mse"} if name == "KFAC" else {"num_steps": STEPS}
    arguments = [f"--optimizer=torchlopt.{name}", *(f"--optimizer.{key}={value}" for key, value in settings.items())]
    quiet = {"logger": False, "enable_checkpointing": False, "max_epochs": 1, "accelerator": "cpu"}
    options = {"trainer_defaults": quiet, "save_config_callback": None, "seed_everything_default": False}
    found = LightningCLI(Module, args=["fit", *arguments], **options).model
    model = Module() if calls_itself else Module().net
    optimizer = getattr(torchlopt, name)(model if name == "KFAC" else model.parameters(), **settings)
    train(model, optimizer, map(rows_of, range(STEPS)))
    torch.testing.assert_close(list(found.parameters()), list(model.parameters()), rtol=0, atol=1e-9)
