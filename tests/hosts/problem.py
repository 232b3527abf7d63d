"""One small problem, and its result in a plain loop, which every host must reproduce."""

import torch
from torch import nn

import torchlopt
from tests.helpers import ALL_RULES, FUSED_RULES, HELM, HELM2, randn, random_theta
from tests.kfac.forms import built
from torchlopt import Helm, kfac

STEPS, ROWS = 6, 8
X = randn(STEPS * ROWS, 5)
Y = X[:, :3].sin()


def make_model(dtype=torch.float64):
    # The sizes give two ranks uneven shards, empty ones, and matrices that are factored along either axis.
    layers = lambda: nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 4), nn.Linear(4, 1), nn.Linear(1, 3))  # noqa: E731
    return built(layers).to(dtype)


def learned(rule, **options):
    return lambda model: torchlopt.LearnedOptimizer(model.parameters(), (rule, random_theta(rule)), 20, **options)


def exact_kfac(**settings):
    settings = {"estimation_mode": "ggn_exact", "inverse_update_period": 2} | settings
    # With a plan of its own, a trainer's changes nothing.
    settings |= {} if "method" in settings else {"num_steps": 2 * STEPS, "epochs": 1}
    return lambda model, **more: torchlopt.KFAC(model, **{"loss": "mse"} | settings | more)


def helm2(model, num_steps=None):
    return Helm(model, num_steps, weights=(HELM2, random_theta(HELM2)))


def transform(model):
    chain = torchlopt.chain(torchlopt.clip_by_global_norm(0.1), torchlopt.adam(0.01))
    return torchlopt.TransformOptimizer(model.parameters(), chain)


# VeLO reads the loss.
OPTIMIZERS = {"kfac": exact_kfac(), "learned": learned(FUSED_RULES[2]), "transform": transform}
MORE_RULES = {rule.name: learned(rule) for rule in [*FUSED_RULES, HELM, ALL_RULES[-1]]}
MORE_RULES["plain"] = learned(FUSED_RULES[1], fused=False)
MORE_RULES["helm2"] = helm2
MORE_KFAC = {
    "classic": exact_kfac(method="classic"),
    # A stale basis of a singular factor would depend on rounding.
    "ekfac": exact_kfac(method="classic", layer_tag_to_block_cls={"dense": kfac.EKFAC}, inverse_update_period=1),
    "adaptive": exact_kfac(
        method="classic",
        use_adaptive_learning_rate=True,
        use_adaptive_momentum=True,
        use_adaptive_damping=True,
        damping_adaptation_interval=2,
    ),
}
BUILDERS = OPTIMIZERS | MORE_RULES | MORE_KFAC | {"adamw": lambda model: torch.optim.AdamW(model.parameters(), 0.01)}
BUILDERS["helm2_with_length"] = lambda model: helm2(model, STEPS)


def rows_of(step):
    return torch.arange(ROWS * step, ROWS * (step + 1))


def loss_on(model, rows):
    dtype = next(model.parameters()).dtype
    return (model(X[rows].to(dtype)) - Y[rows].to(dtype)).square().mean()


def train(model, optimizer, batches, **keywords):
    for rows in batches:

        def closure(rows=rows):
            optimizer.zero_grad()
            (loss := loss_on(model, rows)).backward()
            return loss

        optimizer.step(closure, **keywords)


def fitted_product(batches):
    model, blocks = make_model(), {"dense": kfac.EKFAC}
    batches, vector = [(X[rows], Y[rows]) for rows in batches], dict(model.named_parameters())
    curvature = kfac.fit_curvature(model, batches, "mse", "ggn_exact", layer_tag_to_block_cls=blocks)
    exact = kfac.exact_curvature(model, batches, "mse").solve(vector, 0.1, curvature, tolerance=1e-13)
    return [*curvature.multiply(vector, 0.1, -1).values(), *exact.values()]


def plain_result(name, dtype=torch.float64, steps=range(STEPS)):
    model = make_model(dtype)
    train(model, BUILDERS[name](model), map(rows_of, steps))
    return [param.detach() for param in model.parameters()]


def assert_matches(params, name, steps=range(STEPS)):
    params = [param.detach() for param in params]
    tolerance = 1e-9 if params[0].dtype == torch.float64 else 1e-4
    torch.testing.assert_close(params, plain_result(name, params[0].dtype, steps), rtol=0, atol=tolerance)
