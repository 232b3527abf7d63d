import math
import pickle

import pytest
import torch

import torchlopt
from tests.helpers import assert_same, randn, run
from torchlopt._tree import tree_index, tree_map

PARAMS = {"w": randn(3, 2), "b": [randn(2, seed=1), randn(seed=2)]}
GRADS = [tree_map(lambda p, step=step: (p * (step + 2)).sin(), PARAMS) for step in range(12)]
TRANSFORMS = [
    torchlopt.sgd(0.1, 0.9, nesterov=True),
    torchlopt.adam(0.1),
    torchlopt.chain(
        torchlopt.clip_by_global_norm(1.0),
        torchlopt.add_decayed_weights(0.1),
        torchlopt.scale_by_schedule(torchlopt.warmup_cosine_decay_schedule(0.0, 1.0, 2, 10)),
        torchlopt.scale(-0.1),
    ),
]


def run_peer(build, before_step=lambda params: None):
    params = tree_map(lambda p: p.clone().requires_grad_(), PARAMS)
    leaves = [params["w"], *params["b"]]
    peer = build(leaves)
    for grad in GRADS:
        tree_map(lambda p, g: setattr(p, "grad", g.clone()), params, grad)
        before_step(leaves)
        peer.step()
    return params


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (torchlopt.sgd(0.1), lambda p: torch.optim.SGD(p, 0.1)),
        (torchlopt.sgd(0.1, 0.9), lambda p: torch.optim.SGD(p, 0.1, 0.9)),
        (torchlopt.sgd(0.1, 0.8, nesterov=True), lambda p: torch.optim.SGD(p, 0.1, 0.8, nesterov=True)),
        (torchlopt.adam(0.1, 0.8, 0.99, 1e-3), lambda p: torch.optim.Adam(p, 0.1, (0.8, 0.99), 1e-3)),
        (torchlopt.adam(0.1, b1=0.0), lambda p: torch.optim.Adam(p, 0.1, (0.0, 0.999))),
        (torchlopt.chain(torchlopt.scale(2.0), torchlopt.sgd(0.1)), lambda p: torch.optim.SGD(p, 0.2)),
        (
            torchlopt.chain(torchlopt.adam(0.1), torchlopt.add_decayed_weights(-0.02)),
            lambda p: torch.optim.AdamW(p, 0.1, weight_decay=0.2),
        ),
    ],
    ids=lambda each: repr(each).partition(" at ")[0],
)
def test_rule_follows_torch_optim(ours, theirs):
    torch.testing.assert_close(run(ours, PARAMS, GRADS), run_peer(theirs), rtol=0, atol=1e-12)


def test_clipping_follows_torchs():
    ours = run(torchlopt.chain(torchlopt.clip_by_global_norm(2.0), torchlopt.sgd(0.1)), PARAMS, GRADS)
    theirs = run_peer(lambda p: torch.optim.SGD(p, 0.1), lambda p: torch.nn.utils.clip_grad_norm_(p, 2.0))
    # torch adds 1e-6 to the norm.
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-6)


def test_schedules_match_their_closed_forms():
    linear, cosine = torchlopt.linear_schedule(1.0, 3.0, 4), torchlopt.warmup_cosine_decay_schedule(0.2, 1.0, 2, 6, 0.1)
    assert [float(linear(torch.tensor(t))) for t in (0, 1, 4, 9)] == [1.0, 1.5, 3.0, 3.0]
    expected = [0.2, 0.6, 1.0, 0.1 + 0.45 * (1 + math.sqrt(0.5)), 0.55, 0.1, 0.1]
    assert [float(cosine(torch.tensor(t))) for t in (0, 1, 2, 3, 4, 6, 9)] == pytest.approx(expected, abs=1e-15)
    assert float(run(torchlopt.scale_by_schedule(linear), torch.zeros(()), [torch.ones(())] * 3)) == 1 + 1.5 + 2


def test_extra_keywords_reach_only_the_functions_that_take_them():
    def update(updates, state, params, *, loss):
        return updates * loss / state, state

    reader = torchlopt.Transform(lambda params, num_steps: num_steps, update)
    assert float(run(torchlopt.chain(torchlopt.sgd(1.0), reader), torch.zeros(()), [torch.ones(())], [5.0])) == -5 / 20


@pytest.mark.parametrize("transform", TRANSFORMS, ids=repr)
class TestEveryTransform:
    def test_vmap_equals_a_loop(self, transform):
        batch = tree_map(lambda p: torch.stack([p, 2 * p]), PARAMS)
        mapped = torch.func.vmap(lambda params: run(transform, params, GRADS))(batch)
        torch.testing.assert_close(tree_index(mapped, 1), run(transform, tree_index(batch, 1), GRADS))

    def test_it_reads_nothing_from_the_device(self, transform):
        params = tree_map(lambda p: p.to("meta"), PARAMS)
        assert run(transform, params, [params])["w"].is_meta

    def test_its_derivative_is_finite_at_a_zero_gradient(self, transform):
        derivative = torch.func.grad(lambda g: run(transform, torch.ones(2).double(), [g] * 3).sum())(
            torch.zeros(2).double()
        )
        assert derivative.isfinite().all()

    def test_it_survives_pickling(self, transform):
        assert_same(run(pickle.loads(pickle.dumps(transform)), PARAMS, GRADS), run(transform, PARAMS, GRADS))

    @pytest.mark.slow
    def test_it_compiles_to_one_graph(self, transform):
        arguments = GRADS[0], transform.init(PARAMS), PARAMS
        compiled = torch.compile(transform.update, fullgraph=True, backend="aot_eager")
        torch.testing.assert_close(compiled(*arguments), transform.update(*arguments))


def test_half_precision_gets_float32_state_and_one_rounding():
    adam, param, grad = torchlopt.adam(0.01), torch.ones(2, dtype=torch.float16), torch.full((2,), 1e-4).half()
    updates, state = adam.update(grad, adam.init(param))
    assert state["nu"].dtype == torch.float32
    assert_same(torchlopt.apply_updates(param, updates), torch.full((2,), 0.99).half())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: torchlopt.adam(-1.0), "learning_rate .* got -1.0"),
        (lambda: torchlopt.adam(0.1, b2=1.0), "b2 .* got 1.0"),
        (lambda: torchlopt.sgd(0.1, momentum=math.nan), "momentum .* got nan"),
        (lambda: torchlopt.sgd(0.1, nesterov=True), "needs a momentum"),
        (lambda: torchlopt.clip_by_global_norm(0), "max_norm .* got 0"),
        (lambda: torchlopt.chain(torchlopt.adam), "must be a torchlopt.Transform, got function"),
        (lambda: torchlopt.adam(0.1).init(torch.ones(1, dtype=torch.complex64)), "view_as_complex"),
        (lambda: torchlopt.apply_updates(torch.ones(2), torch.ones(2, 1)), r"shape \(2, 1\)"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
