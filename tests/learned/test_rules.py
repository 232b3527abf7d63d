"""What every rule promises, the formulas of those with no reference values, and the traps."""

import dataclasses
import math

import pytest
import torch
from torch import nn

import torchlopt
from tests.helpers import (
    ALL_RULES,
    FUSED_RULES,
    HELM,
    assert_same,
    batch_loss,
    randn,
    random_theta,
    rule_id,
    run,
    seeded,
    small_model,
    snapshot,
    train,
)
from torchlopt import learned
from torchlopt._tree import tree_index, tree_leaves, tree_map, tree_stack
from torchlopt.learned.rules import layers
from torchlopt.linalg import orthogonalise

PARAMS = {"matrix": randn(3, 2), "vector": randn(2, seed=1), "scalar": randn(seed=2)}
GRADS = [tree_map(lambda p, step=step: (p * (step + 2)).sin(), PARAMS) for step in range(3)]
VELO, CELO, CELO2 = FUSED_RULES[2:]


def theta_of(rule, seed=0):
    return random_theta(rule, seed, torch.float64)


def descend(rule, theta, params, weights=1.0):
    """The loss after three steps on a bowl, whose gradients depend on theta too."""
    transform = rule.opt_fn(theta)

    def loss(params):
        return sum((weights * (p - 0.3)).square().sum() for p in tree_leaves(params))

    state = transform.init(params, num_steps=5)
    for _ in range(3):
        grads = tree_map(lambda p: 2 * weights**2 * (p - 0.3), params)
        updates, state = transform.update(grads, state, params, loss=loss(params))
        params = torchlopt.apply_updates(params, updates)
    return loss(params) + sum(p.sum() for p in tree_leaves(params))


@pytest.mark.parametrize("rule", ALL_RULES, ids=rule_id)
class TestEveryRule:
    def test_its_meta_gradient_matches_finite_differences(self, rule):
        theta = {name: value.requires_grad_() for name, value in theta_of(rule).items()}

        def loss(*values):
            return descend(rule, dict(zip(theta, values, strict=True)), PARAMS)

        assert torch.autograd.gradcheck(loss, tuple(theta.values()), eps=1e-7, atol=1e-6, rtol=1e-4, fast_mode=True)

    def test_its_meta_gradient_is_finite_at_a_zero_gradient(self, rule):
        params = PARAMS | {"zeros": torch.zeros(2, 2, dtype=torch.float64)}
        grads = torch.func.grad(lambda theta: descend(rule, theta, params, weights=0.0))(theta_of(rule))
        assert all(grad.isfinite().all() for grad in grads.values())

    def test_vmap_over_weights_and_over_problems_equals_a_loop(self, rule):
        thetas, problems = [theta_of(rule, seed) for seed in range(2)], [PARAMS, GRADS[0]]
        over_problems = torch.func.vmap(lambda theta, params: descend(rule, theta, params), (None, 0))
        mapped = torch.func.vmap(over_problems, (0, None))(tree_stack(thetas), tree_stack(problems))
        torch.testing.assert_close(
            mapped, tree_stack([tree_stack([descend(rule, t, p) for p in problems]) for t in thetas])
        )

    def test_it_reads_nothing_from_the_device(self, rule):
        params = tree_map(lambda p: p.to("meta"), PARAMS)
        assert run(rule.opt_fn(theta_of(rule)), params, [params], [params["scalar"]])["matrix"].is_meta

    def test_an_empty_tensor_sways_nothing_and_rank_5_works(self, rule):
        transform, params = rule.opt_fn(theta_of(rule)), PARAMS | {"deep": randn(2, 3, 1, 2, 2)}
        with_empty = params | {"empty": torch.zeros(0, 3, dtype=torch.float64)}
        assert_same(
            run(transform, with_empty, [with_empty] * 2),
            run(transform, params, [params] * 2) | {"empty": with_empty["empty"]},
        )

    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
    def test_the_drop_in_equals_the_stateless_form(self, rule, dtype, device):
        params, theta = tree_map(lambda p: nn.Parameter(p.to(device, dtype)), PARAMS), random_theta(rule)
        grads = tree_map(lambda g: g.to(device, dtype), GRADS)
        expected = run(rule.opt_fn(theta), tree_map(torch.detach, params), grads)
        optimizer = torchlopt.LearnedOptimizer(params.values(), (rule, theta), num_steps=20)
        for step, grad in enumerate(grads):
            tree_map(lambda p, g: setattr(p, "grad", g), params, grad)
            optimizer.step(loss=2 - 0.1 * step)
        if dtype == torch.float32:
            torch.testing.assert_close(params, expected)
            return
        # The drop-in rounds stochastically, at the spacing of the largest value that an element has had.
        for name, param in params.items():
            largest = torch.maximum(PARAMS[name].to(param).abs(), expected[name].abs())
            assert ((param - expected[name]).abs() <= 1e-3 + 0.016 * largest).all(), name


@pytest.mark.parametrize(
    ("rule", "peer"),
    [
        (learned.LearnableSGD(0.1), lambda p: torch.optim.SGD(p, 0.1)),
        (learned.LearnableSGDM(0.1, 0.7), lambda p: torch.optim.SGD(p, 0.1, 0.7)),
        (learned.Momentum(0.1, 0.7), lambda p: torch.optim.SGD(p, 0.1, 0.7)),
        (learned.LearnableSGDWD(0.1, 0.02), lambda p: torch.optim.SGD(p, 0.1, weight_decay=0.2)),
        (learned.AggMo(1), lambda p: torch.optim.SGD(p, 1e-3)),
        (learned.Linear(1, scale=0.0, base=0.1), lambda p: torch.optim.SGD(p, 0.1)),
    ],
)
def test_an_untrained_rule_is_the_sgd_that_it_says(rule, peer):
    ours, theirs = small_model(), small_model()
    train(ours, torchlopt.LearnedOptimizer(ours.parameters(), (rule, rule.init(seeded()))), range(5))
    train(theirs, peer(theirs.parameters()), range(5))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_per_param_mlp_matches_its_formula():
    rule = learned.PerParamMLP(decay=0.8, hidden_size=3)
    theta, p, m = theta_of(rule), PARAMS["matrix"], 0
    for g in (grad["matrix"] for grad in GRADS):
        m = 0.8 * m + 0.2 * g
        out = (torch.stack([p, m, g], -1) @ theta["mlp/0/w"] + theta["mlp/0/b"]).relu() @ theta["mlp/1/w"] + theta[
            "mlp/1/b"
        ]
        p = p - 0.01 * out[..., 0] * (0.01 * out[..., 1]).exp()
    torch.testing.assert_close(run(rule.opt_fn(theta), PARAMS, GRADS)["matrix"], p, rtol=0, atol=1e-14)


def test_lstm_controller_matches_torchs_lstm_cell():
    rule, cell = learned.LSTMController(3), nn.LSTMCell(1, 3).double()
    theta, params = theta_of(rule), PARAMS
    i, u, f, o = torch.cat([theta["rnn_params/rnn/linear/w"], theta["rnn_params/rnn/linear/b"][None]]).T.chunk(4)
    gates = torch.cat([i, f + torch.eye(5).double()[-1], u, o])
    cell.load_state_dict(
        {"weight_ih": gates[:, :1], "weight_hh": gates[:, 1:4], "bias_ih": gates[:, 4], "bias_hh": 0 * gates[:, 4]}
    )
    state = theta["lstm_init_state/hidden"], theta["lstm_init_state/cell"]
    for loss, grad in zip([2.0, 0.5, 1.0], GRADS, strict=True):
        state = cell(torch.tensor([[loss]]).double(), state)
        lr = 0.01 * (state[0] @ theta["readout/w"] + theta["readout/b"]).exp().item()
        params = {name: params[name] - lr * grad[name] for name in params}
    torch.testing.assert_close(run(rule.opt_fn(theta), PARAMS, GRADS, [2.0, 0.5, 1.0]), params, rtol=0, atol=1e-14)


def test_ugrnn_is_a_gru_whose_reset_gate_is_open():
    gru, ugrnn = learned.CWRNN("gru", 3, gate_bias=0.5), learned.CWRNN("ugrnn", 3, gate_bias=0.5)
    theta = theta_of(gru) | {"reset_gate/b": torch.full((3,), 100.0).double()}
    without = {name: value for name, value in theta.items() if not name.startswith("reset")}
    assert_same(run(ugrnn.opt_fn(without), PARAMS, GRADS), run(gru.opt_fn(theta), PARAMS, GRADS))


def test_adafac_mlps_first_step_matches_its_closed_form():
    """Each input is routed to the output in turn. The gradient has rank 1, where Adafactor's estimate is exact."""
    rule, g, p = (
        learned.AdafacMLP(1, 1, exp_mult=0.0, step_mult=1.0),
        torch.outer(randn(2), randn(3, seed=1)),
        randn(2, 3),
    )
    rates, r = [0.1, 0.01, 0.001], (0.001 * g**2 + 1e-6) ** -0.5
    rows, columns = ([a * g.square().mean(axis, keepdim=True).expand(2, 3) for a in rates] for axis in (1, 0))
    inputs = [
        g,
        p,
        *(a * g for a in rates),
        0.001 * g**2,
        *(a * g * r for a in rates),
        r,
        *(g.sign() / a**0.5 for a in rates),
    ]
    inputs += [*rows, *columns, *((x + 1e-8) ** -0.5 for x in rows + columns), *(a**0.5 * g.sign() for a in rates)]
    inputs = [x / (1e-5 + x.square().mean()).sqrt() for x in inputs] + [torch.full_like(g, math.tanh(-1))] * 11
    theta = tree_map(torch.zeros_like, theta_of(rule))
    theta["nn/~/b0"] += 10
    theta["nn/~/w1"][0, 0], theta["nn/~/b1"][0] = 1, -10
    for row, expected in zip(torch.eye(39).double(), inputs, strict=True):
        torch.testing.assert_close(
            p - run(rule.opt_fn(theta | {"nn/~/w0": row[:, None]}), p, [g]), expected, rtol=0, atol=1e-5
        )


@pytest.mark.parametrize("rule", [*FUSED_RULES, ALL_RULES[-1]], ids=rule_id)
def test_pytorchs_layout_gets_the_update_of_the_same_tensor_in_jaxs(rule):
    def in_jax_order(tree):
        return {"square": tree["square"].T, "conv": tree["conv"].permute(2, 3, 1, 0)}

    params = {"square": randn(4, 4), "conv": randn(3, 3, 3, 3)}
    grads, transform = [tree_map(torch.sin, params), tree_map(torch.cos, params)], rule.opt_fn(theta_of(rule))
    theirs = run(transform, in_jax_order(params), list(map(in_jax_order, grads)), jax_layout=True)
    torch.testing.assert_close(in_jax_order(run(transform, params, grads)), theirs, rtol=0, atol=1e-10)
    if rule.name not in ("mlp", "rnn_mlp"):
        assert (run(transform, params, grads, jax_layout=["square"])["square"] - theirs["square"].T).abs().max() > 1e-7


def test_a_module_is_split_into_groups_by_layout_and_a_tied_weight_counts_once():
    class Conv1D(nn.Linear):
        pass

    model = nn.Sequential(nn.Embedding(4, 4), Conv1D(4, 4), nn.Linear(4, 4, bias=False))
    model[2].weight = model[0].weight
    groups = torchlopt.LearnedOptimizer(model, (CELO2, theta_of(CELO2))).param_groups
    found = [(group["param_names"], group["jax_layout"], group["embedding"]) for group in groups]
    assert found == [(["1.bias"], False, False), (["1.weight"], True, False), (["0.weight"], False, True)]


def test_the_plain_path_gives_the_same_in_pieces(monkeypatch):
    transform, param = FUSED_RULES[1].opt_fn(theta_of(FUSED_RULES[1])), randn(5, 9, 2)
    whole = run(transform, param, [param.sin()])
    monkeypatch.setattr(layers, "_ELEMENTS_IN_CACHE", 25)
    torch.testing.assert_close(run(transform, param, [param.sin()]), whole, rtol=0, atol=1e-15)


@pytest.mark.parametrize("shape", [(3, 8), (8, 3), (2, 5, 5)])
def test_orthogonalise_applies_its_polynomial_to_the_singular_values(shape):
    u, s, vh = torch.linalg.svd(randn(*shape), full_matrices=False)
    s = s / (s.norm(dim=-1, keepdim=True) + 1e-8)
    for _ in range(5):
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    torch.testing.assert_close(orthogonalise(randn(*shape)), u * s.unsqueeze(-2) @ vh, rtol=0, atol=1e-10)


def test_celo2_steps_a_convolution_as_one_matrix_per_position_and_an_embedding_as_adamw():
    transform, conv = CELO2.opt_fn(theta_of(CELO2)), randn(5, 4, 2, 3)
    grads = [conv.sin(), conv.cos()]
    position = (..., 1, 2)
    torch.testing.assert_close(
        run(transform, conv, grads)[position], run(transform, conv[position], tree_index(grads, position))
    )
    theirs = nn.Parameter(conv.clone())
    peer = torch.optim.AdamW([theirs], 0.01, (0.9, 0.95), weight_decay=0.1)
    for theirs.grad in grads:
        peer.step()
    torch.testing.assert_close(run(transform, conv, grads, embedding=True), theirs.data, rtol=0, atol=1e-12)


def test_lr_defaults_to_1_but_for_celo2():
    defaults = [
        torchlopt.LearnedOptimizer(small_model(), (rule, theta_of(rule)), 9).defaults["lr"]
        for rule in (CELO, learned.Celo2())
    ]
    assert defaults == [1.0, 1e-3]


def test_celos_first_phase_has_a_gain_of_1_and_each_phase_freezes_the_other_half():
    first = dataclasses.replace(CELO, train_phase=1)
    theta = theta_of(CELO)
    theta["rnn_params/step_size/w"].zero_()
    theta["rnn_params/step_size/b"].fill_(math.log(10))
    torch.testing.assert_close(run(first.opt_fn(theta), PARAMS, GRADS), run(CELO.opt_fn(theta), PARAMS, GRADS))
    for rule, trained in [(first, "ff_mod_stack/~/b0"), (CELO, "rnn_params/step_size/b")]:
        learner = torchlopt.meta.GradientLearner(rule, torchlopt.sgd(1.0))
        frozen = learner.get_state_for_worker(learner.init(seeded())).frozen
        assert {"ff_mod_stack/~/b0", "rnn_params/step_size/b"} - set(frozen) == {trained}


def test_velos_switches_do_what_early_checkpoints_need():
    def final_state(rule, num_steps):
        transform = rule.opt_fn(theta_of(VELO))
        state = transform.init(PARAMS, num_steps=num_steps)
        for loss in (3.0, 1.0):
            state = transform.update(GRADS[0], state, PARAMS, loss=loss)[1]
        return state

    as_if_10 = final_state(dataclasses.replace(VELO, use_bugged_loss_features=True), 1000)
    torch.testing.assert_close(as_if_10["model"]["loss_mean"], final_state(VELO, 10)["model"]["loss_mean"])
    forgetful, state = (
        dataclasses.replace(VELO, use_bugged_next_lstm_state=True).opt_fn(theta_of(VELO)),
        final_state(VELO, 10),
    )
    updates = forgetful.update(GRADS[0], state, PARAMS, loss=1.0)[0]
    state["tensors"]["matrix"]["lstm"] += 1
    assert_same(forgetful.update(GRADS[0], state, PARAMS, loss=1.0)[0], updates)


@pytest.mark.parametrize("fused", [True, False])
def test_a_missing_loss_or_horizon_is_named_with_nothing_changed(fused):
    model, weights = small_model(), (CELO, random_theta(CELO))
    with pytest.raises(ValueError, match=r"celo .* needs num_steps"):
        torchlopt.LearnedOptimizer(model.parameters(), weights, fused=fused)
    optimizer = torchlopt.LearnedOptimizer(model.parameters(), weights, 10, fused=fused)
    train(model, optimizer, range(1))
    before = snapshot(model, optimizer)
    with pytest.raises(ValueError, match=r"celo reads the loss.*step\(loss=loss\)"):
        optimizer.step(lambda: None)
    assert_same(snapshot(model, optimizer), before)


@pytest.mark.parametrize("losses", [[0.0, 2.0, 2.0], [-3.0, -3.0, -3.0], [2.0, 2.0, 2.0]])
def test_zero_and_negative_losses_and_steps_past_the_horizon_leave_a_sound_state(losses):
    transform = CELO.opt_fn(theta_of(CELO))
    state = transform.init(PARAMS, num_steps=2)
    for loss in losses + losses[-1:] * 200:
        updates, state = transform.update(GRADS[0], state, PARAMS, loss=loss)
    assert all(leaf.isfinite().all() for leaf in tree_leaves((updates, state)))
    assert state["model"]["loss_mean"].tolist() == pytest.approx([losses[-1]] * 10, rel=1e-3)


@pytest.mark.parametrize("rule", [CELO, CELO2, HELM, ALL_RULES[-1]], ids=rule_id)
@pytest.mark.parametrize("fault", ["loss", "gradient"])
def test_a_nan_batch_is_skipped_with_a_warning_and_leaves_no_trace(rule, fault):
    model, clean = small_model(), small_model()
    optimizer, other = (
        torchlopt.LearnedOptimizer(m.parameters(), (rule, random_theta(rule)), 10) for m in (model, clean)
    )
    train(model, optimizer, range(2))
    if fault == "gradient":
        (math.nan * batch_loss(model, 9)).backward()
    with pytest.warns(RuntimeWarning, match="skipped a step"):
        optimizer.step(loss=math.nan if fault == "loss" else 1.0)
    train(model, optimizer, range(2, 4))
    train(clean, other, range(4))
    assert optimizer.skipped_steps == 1
    assert_same(snapshot(model, optimizer), snapshot(clean, other))


def test_celos_step_follows_a_tensors_rms_down_to_a_floor():
    transform, grad = CELO.opt_fn(theta_of(CELO) | {"ff_mod_stack/~/w0__2": torch.zeros(2, 1, 4).double()}), randn(4)
    from_one, from_zero = (run(transform, torch.full_like(grad, start), [grad]) - start for start in (1.0, 0.0))
    torch.testing.assert_close(from_zero, 1e-9**0.5 * from_one, rtol=1e-6, atol=0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: learned.MLP(hidden_size=0), "hidden_size .* got 0"),
        (lambda: learned.AdafacMLP(hidden_size=10**6), "from 1 to 1024"),
        (lambda: learned.AdafacMLP(initial_rms_decays=(0.9, 0.99)), "must be a list of 1"),
        (lambda: learned.CWRNN(input_scale="log"), "'raw', 'log1p' or a number, got 'log'"),
        (lambda: learned.LearnableAdam(initial_lr=0), "initial_lr must be above 0"),
        (lambda: learned.MLP().opt_fn(learned.MLP(hidden_size=3).init(seeded())), r"has shape \(19, 3\)"),
        (lambda: CELO.opt_fn(theta_of(CELO)).init(PARAMS, num_steps=9, jax_layout=["matrx"]), "matrx"),
        (lambda: CELO.opt_fn(theta_of(CELO)).init(PARAMS, num_steps=0), "num_steps .* got 0"),
    ],
)
def test_bad_settings_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
