"""The arguments of `kfac.Optimizer`."""

import copy
import io
import itertools

import pytest
import torch
import torch.nn.functional as F

from tests.helpers import assert_same, randn, seeded
from tests.kfac.forms import ADAPTIVE, PLAIN, close
from torchlopt import kfac

PARAMS = {"hidden": [randn(4, 3, seed=1), randn(4, seed=2)], "head": randn(2, 4, seed=3)}


def batch(seed=0):
    return randn(6, 3, seed=seed), randn(6, 2, seed=seed + 100)


def predict(params, x):
    return F.linear(F.linear(x, *params["hidden"]).tanh(), params["head"])


def squared_error(z, y):
    kfac.register_squared_error_loss(z, y)
    return (z - y).square().sum() / len(z)


def loss_fn(params, batch):
    return squared_error(predict(params, batch[0]), batch[1])


def make(function=loss_fn, **settings):
    return kfac.Optimizer(function, 0.0, **{"num_burnin_steps": 0, **settings})


def run(optimizer, steps=range(4), params=PARAMS, state=None, rates=lambda step: PLAIN):
    state = state or optimizer.init(params, batch())
    for step in steps:
        params, state, _ = optimizer.step(params, state, batch(step), **rates(step))
    return params, state


def test_schedules_equal_arguments_and_the_damping_keeps_to_its_limits():
    rates = {
        "learning_rate": lambda t: 0.1 / (t + 1),
        "momentum": lambda t: 0.2 * t,
        "damping": lambda t: 10.0 ** (t - 2),
    }
    schedules = {f"{name}_schedule": rate for name, rate in rates.items()}
    scheduled = run(make(**schedules, min_damping=0.05, max_damping=2.0, inverse_update_period=1), rates=lambda _: {})

    def by_hand(step):
        return {name: rate(step) for name, rate in rates.items()} | {"damping": [0.05, 0.1, 1.0, 2.0][step]}

    assert_same(scheduled, run(make(inverse_update_period=1), rates=by_hand))


def test_aux_function_state_rng_and_batch_processing_are_passed_through():
    def function(params, count, rng, batch):
        noise = torch.rand((), generator=rng)
        return loss_fn(params, batch), (count.add_(1), {"noise": noise})

    flags = {"value_func_has_aux": True, "value_func_has_state": True, "value_func_has_rng": True}
    optimizer = make(function, **flags, batch_process_func=batch, estimation_mode="ggn_exact")
    count = torch.tensor(5)
    state = optimizer.init(PARAMS, 0, count)
    params, _, new_count, stats = optimizer.step(PARAMS, state, 0, func_state=count, rng=seeded(7), **PLAIN)
    assert (count, new_count, stats["aux"]["noise"]) == (5, 6, torch.rand((), generator=seeded(7)))
    assert_same(params, run(make(estimation_mode="ggn_exact"), range(1))[0])


def test_inputs_are_kept_unless_they_are_donated():
    optimizer = make(inverse_update_period=1)
    params, state = run(optimizer)
    before = copy.deepcopy((params, state))
    expected = optimizer.step(params, state, batch(), **PLAIN)[:2]
    assert_same((params, state), before)
    donating = make(inverse_update_period=1, donate_parameters=True, donate_optimizer_state=True)
    donated = donating.step(params, state, batch(), **PLAIN)[:2]
    assert donated[0]["head"] is params["head"]
    close(donated[0], expected[0])


def test_burn_in_feeds_the_curvature_and_moves_nothing():
    params, state = run(make(num_burnin_steps=3), range(3))
    assert_same(params, PARAMS)
    inputs = F.pad(torch.cat([batch(step)[0] for step in range(3)]), (0, 1), value=1)
    close(state["params"]["hidden/0"]["A"][0], inputs.T @ inputs / 18)


@pytest.mark.parametrize("adaptive", [False, True])
def test_resume_in_a_new_optimizer_is_bit_exact(adaptive):
    settings = {**ADAPTIVE, "initial_damping": 1.0, "damping_adaptation_interval": 2} if adaptive else {}
    rates = (lambda _: {}) if adaptive else (lambda _: PLAIN)
    torch.save(run(make(**settings), range(3), rates=rates), file := io.BytesIO())
    file.seek(0)
    resumed = run(make(**settings), range(3, 7), *torch.load(file, weights_only=True), rates=rates)
    assert_same(resumed, run(make(**settings), range(7), rates=rates))


def test_tags_by_hand_equal_the_automatic_ones():
    params = {"table": randn(5, 4), "kernel": randn(3, 4, 2, seed=1), "scale": randn(3, seed=2), "head": randn(2, 3)}
    tokens, y = torch.randint(5, (6, 7), generator=seeded()), randn(6, 2)

    def automatic(p, _):
        h = F.conv1d(F.embedding(tokens, p["table"]).mT, p["kernel"], stride=2).mean(-1)
        return squared_error(F.linear(F.layer_norm(h, (3,), p["scale"]), p["head"]), y)

    def by_hand(p, _):
        x = kfac.register_embedding(p["table"][tokens], tokens, p["table"]).mT
        h = torch.einsum("bctk,ock->bot", x.unfold(-1, 2, 2), p["kernel"])
        h = F.layer_norm(kfac.register_conv(h, x, p["kernel"], stride=2).mean(-1), (3,))
        h = kfac.register_scale_and_shift(h * p["scale"], h, p["scale"])
        return squared_error(kfac.register_dense(torch.einsum("bi,oi->bo", h, p["head"]), h, p["head"]), y)

    close(run(make(by_hand), params=params)[0], run(make(automatic), params=params)[0])


def test_a_loss_of_ones_own_beside_a_second_gives_the_dense_curvature():
    class Poisson(kfac.Loss):
        def multiply_ggn_factor(self, z, vectors):
            return (z / 2).exp() * vectors

    def function(params, batch):
        z = F.linear(batch[0], params["w"])
        kfac.register_loss(Poisson(z, weight=3.0))
        return 3 * (z.exp() - z * batch[1]).sum() / len(z) + squared_error(z[:, :1], batch[1][:, :1])

    params, blocks = {"w": randn(2, 3)}, {"dense": kfac.Full}
    optimizer = make(function, estimation_mode="ggn_exact", layer_tag_to_block_cls=blocks)
    moved = run(optimizer, range(1), params, rates=lambda _: PLAIN | {"learning_rate": 1.0})[0]
    hessian = torch.autograd.functional.hessian(lambda w: function({"w": w}, batch()), params["w"]).view(6, 6)
    gradient = torch.func.grad(function)(params, batch())["w"].flatten()
    close(
        (params["w"] - moved["w"]).flatten(), torch.linalg.solve(hessian + 0.1 * torch.eye(6).double(), gradient), 1e-7
    )
    with pytest.raises(TypeError, match="Poisson does not define"):
        run(make(function), params=params)


@pytest.mark.parametrize(
    ("settings", "tags"),
    [
        ({}, ["dense", "dense", "dense"]),
        ({"patterns_to_skip": ["hid*"]}, ["generic", "generic", "dense"]),
        ({"patterns_to_skip": ["dense"]}, ["generic"] * 3),
        ({"register_only_generic": True}, ["generic"] * 3),
    ],
)
def test_the_summary_shows_what_was_skipped(settings, tags):
    optimizer = make(**settings)
    optimizer.init(PARAMS, batch())
    found = {line.split()[0]: line.split()[2] for line in optimizer.summary().splitlines()[1:-1]}
    assert found == dict(zip(["hidden/0", "hidden/1", "head"], tags, strict=True))


def test_a_nan_batch_changes_only_the_count_of_skips():
    params, state = run(optimizer := make())
    with pytest.warns(UserWarning, match="skipped a step"):
        *after, stats = optimizer.step(params, state, (batch()[0] * torch.nan, batch()[1]), **PLAIN)
    assert stats["skipped"]
    assert_same(after, [params, state | {"skipped_steps": 1}])


def step_with(optimizer, *arguments, params=PARAMS, **keywords):
    return optimizer.step(params, make().init(PARAMS, batch()), *arguments, **keywords)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: make(estimation_mode="fisher"), "estimation_mode must be one of"),
        (lambda: make(curvature_ema=1.5), "curvature_ema .*1.5"),
        (lambda: make(use_adaptive_damping=True), "initial_damping"),
        (lambda: make(use_adaptive_momentum=True, momentum_schedule=float), "both set the momentum"),
        (lambda: make(norm_constraint=1.0, use_adaptive_learning_rate=True), "Drop one"),
        (lambda: make(layer_tag_to_block_cls={"linear": kfac.Full}), "'linear'. The tags are"),
        (lambda: step_with(make(), batch(), learning_rate=0.1, momentum=0.0), "damping has no source"),
        (lambda: step_with(make(damping_schedule=float), batch(), **PLAIN), "damping has two sources"),
        (lambda: step_with(make(), **PLAIN), "exactly one of batch and data_iterator"),
        (lambda: step_with(make(num_burnin_steps=2), data_iterator=itertools.repeat(batch(), 2), **PLAIN), "ran out"),
        (lambda: step_with(make(), batch(), params=PARAMS | {"more": randn(2)}, **PLAIN), "more"),
        (lambda: make(lambda p, b: predict(p, b[0]).sum()).init(PARAMS, batch()), "must register a loss"),
        (lambda: make(lambda p, b: (loss_fn(p, b), 1)).init(PARAMS, batch()), "value_func_has_aux"),
        (lambda: make().step(PARAMS, {"format_version": 2}, batch(), **PLAIN), "format version 2"),
        (lambda: kfac.register_squared_error_loss(randn(6, 1), randn(6)), r"\(6, 1\)"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
