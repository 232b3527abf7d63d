import copy
from pathlib import Path

import pytest
import torch

import torchlopt
from torchlopt import learned

ROOT = Path(__file__).parents[1]
REFERENCE = ROOT.parent / "shared" / "reference"

# Small, with multipliers large enough that a fault shows above rounding.
FUSED_RULES = [
    learned.MLP(hidden_size=6, exp_mult=0.1, step_mult=0.01),
    learned.AdafacMLP(hidden_size=4, exp_mult=0.1, step_mult=0.01),
    learned.VeLO(lstm_hidden_size=4, param_inits=2, exp_mult=0.1, step_mult=0.01, ff_mult=2),
    learned.Celo(lstm_hidden_size=4, param_inits=2, exp_mult=0.1, step_mult=1.0),
    learned.Celo2(hidden_size=5, lr=0.01, weight_decay=0.1),
]
HELM, HELM2 = learned.HelmV1(hidden_size=5), learned.Helm2(hidden_size=5)
ALL_RULES = [
    *FUSED_RULES,
    HELM,
    HELM2,
    *(learned.LearnableSGD(), learned.LearnableSGDM(), learned.LearnableSGDWD(), learned.LearnableAdam()),
    *(
        learned.Momentum(),
        learned.AggMo(2),
        learned.LDS(2),
        learned.Linear(3),
        learned.LinearDx(3),
        learned.GradGram(3),
    ),
    *(
        learned.CWRNN(cell, 2, scale, 0.1)
        for cell, scale in [("gru", "log1p"), ("lstm", "raw"), ("vanilla", 0.5), ("ugrnn", "raw")]
    ),
    *(learned.PerParamMLP(hidden_size=3), learned.LSTMController(2), learned.NNAdam(2, 0.2, 0.1, 0.01)),
    learned.RNNMLP(3, 2, 2, 2, 2, 2, 0.01, 0.1),
]


class ParticleOptimizers:
    """Steps particles of a `ParticleRule`. With `in_place` it takes the kernel, as a window of meta-training does."""

    def __init__(self, rule, thetas, in_place):
        self._rule, self._thetas, self._fused = rule, thetas, rule.fused_step(thetas) if in_place else None

    def step(self, grads, state, params, loss):
        if self._fused and (stepped := self._fused(grads, state, params, loss=loss)) is not NotImplemented:
            return params, stepped
        return self._rule.step(self._thetas, grads, state, params, loss)


def rule_id(rule):
    return f"{rule.name}-{rule.cell}" if isinstance(rule, learned.CWRNN) else rule.name


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


# Helm with its output weights at 0, which leaves the hand-designed rule.
HAND_MADE = HELM2, HELM2.init(seeded())


def randn(*shape, seed=0, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, generator=seeded(seed))


def looking_trained(rows, columns):
    """Its rows share four directions, which Helm takes as the sign of training."""
    return randn(rows, columns) + randn(rows, 4, seed=1) @ randn(4, columns, seed=2)


def random_theta(rule, seed=0, dtype=torch.float32):
    """Weights with no zero among them, so that every term of a rule matters."""
    key = seeded(seed)
    return {
        name: (
            value + (0.02 if "decays" in name or not value.ndim else 0.1) * torch.randn(value.shape, generator=key)
        ).to(dtype)
        for name, value in rule.init(key).items()
    }


def reference_path(name):
    if not (REFERENCE / name).exists():
        pytest.skip(f"the original libraries' reference values are not at {REFERENCE}")
    return REFERENCE / name


def run(transform, params, grads, losses=None, **init_keywords):
    """The parameters after stepping through `grads` in the stateless form."""
    state = transform.init(params, **{"num_steps": 20, **init_keywords})
    for step, grad in enumerate(grads):
        updates, state = transform.update(grad, state, params, loss=2 - 0.1 * step if losses is None else losses[step])
        params = torchlopt.apply_updates(params, updates)
    return params


def small_model(seed=0, dtype=torch.float32):
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        return torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Tanh(), torch.nn.Linear(7, 3)).to(dtype)


def batch_loss(model, step):
    like = next(model.parameters())
    return (model(randn(8, 5, seed=step).to(like)) - randn(8, 3, seed=step + 1000).to(like)).square().mean()


def train(model, optimizer, steps):
    for step in steps:

        def closure(step=step):
            optimizer.zero_grad()
            loss = batch_loss(model, step)
            loss.backward()
            return loss

        optimizer.step(closure)


def snapshot(model, optimizer):
    return copy.deepcopy((model.state_dict(), optimizer.state_dict()))


def assert_same(first, second):
    """Equal in structure, dtype and every bit."""
    if isinstance(first, dict):
        assert first.keys() == second.keys()
        for key in first:
            assert_same(first[key], second[key])
    elif isinstance(first, list | tuple):
        for a, b in zip(first, second, strict=True):
            assert_same(a, b)
    elif isinstance(first, torch.Tensor):
        torch.testing.assert_close(first, second, rtol=0, atol=0, equal_nan=True)
    else:
        assert first == second
