import math

import pytest
import torch

import torchlopt
from tests.helpers import FUSED_RULES, assert_same, random_theta, seeded
from tests.meta.problems import lopt_step, regression
from torchlopt import learned, meta

RULE = FUSED_RULES[1]


class Fixed(meta.GradientEstimator):
    """Gives one value as the gradient and as the loss."""

    def __init__(self, value, name):
        self.value, self.name = torch.tensor(value), name

    def init_worker_state(self, worker_weights, key):
        return ()

    def compute_gradient_estimate(self, worker_weights, key, state, with_summary=False, datas_list=None):
        drawn = torch.rand((), generator=key)
        return meta.GradientEstimatorOut(self.value, {"a": self.value.expand(4)}, drawn), {"mean||own": self.value}

    def task_name(self):
        return self.name


class Zeros:
    def init(self, key):
        return {"a": torch.zeros(4)}


def gradient(value, weight=1):
    return meta.AggregatedGradient({"a": torch.full((4,), value)}, None, torch.tensor(value), weight)


def test_a_worker_averages_the_usable_estimates_and_names_their_metrics():
    estimators, weights = (
        [Fixed(1.0, "x"), Fixed(3.0, "y"), Fixed(math.nan, "z")],
        meta.WorkerWeights(Zeros().init(None)),
    )
    out = meta.gradient_worker_compute(weights, estimators, [()] * 3, seeded(), with_metrics=True)
    assert_same(out.to_put, ({"a": torch.full((4,), 2.0)}, None, torch.tensor((1 + 3 + 20) / 3), 2))
    expected = {
        "x/mean_loss": 1,
        "z/mean_loss": 20,
        "default_cfg/mean_loss": 8,
        "y/grad_norm": 6,
        "y/grad_mean_abs": 3,
        "y/own": 3,
    }
    assert {name: float(out.metrics[f"mean||{name}"]) for name in expected} == expected
    assert len({float(state) for state in out.unroll_states}) == 3
    bare = meta.gradient_worker_compute(weights, estimators[2:], [()], seeded(), False, 0.0, extra_metrics=False)
    assert (float(bare.to_put.mean_loss), bare.to_put.weight, set(bare.metrics)) == (
        0,
        0,
        {"mean||own", "mean||block_time"},
    )
    with pytest.raises(ValueError, match="3 estimators and 1 states"):
        meta.gradient_worker_compute(weights, estimators, [()], seeded(), False)


def test_an_event_is_one_step_of_the_window():
    estimator, weights = (
        meta.TruncatedPES(lopt_step(regression(), RULE), 4),
        meta.WorkerWeights(random_theta(RULE), None, meta.OuterState(7)),
    )
    (event,) = meta.gradient_worker_compute(
        weights, [estimator], [estimator.init_worker_state(weights, seeded())], seeded(), False
    ).event_info
    assert (event["outer_iteration"], event["loss"].shape, event["task_param"].shape) == (7, (3,), (3,))
    assert event["iteration"].unique().item() in range(1, 5)


def test_the_learner_steps_on_the_weighted_mean_and_hands_on_the_loss_and_horizon():
    def update(grads, horizon, params, loss):
        return {"a": -grads["a"] * loss / horizon}, horizon

    learner = meta.GradientLearner(
        Zeros(), torchlopt.Transform(lambda params, num_steps: num_steps, update), num_steps=8
    )
    state, metrics = learner.update(
        learner.init(seeded()), [gradient(1.0, 3), gradient(5.0), gradient(math.inf)], with_metrics=True
    )
    assert (state.theta["a"].tolist(), state.outer_iteration) == ([-2 * 2 / 8] * 4, 1)
    expected = {"mean_loss": 2, "best_of_mean_loss": 1, "theta_grad_norm": 4, "theta_grad_abs_mean": 2}
    assert {name.removeprefix("none||"): float(value) for name, value in metrics.items()} == expected


def test_with_no_usable_gradient_the_step_is_skipped_and_at_last_refused():
    learner = meta.GradientLearner(Zeros(), torchlopt.adam(0.1))
    state = start = learner.update(learner.init(seeded()), [gradient(1.0)])[0]
    for _ in range(19):
        state, _ = learner.update(state, [gradient(1.0, weight=0)])
    assert_same(state[:3], (*start[:2], 20))
    with pytest.raises(FloatingPointError, match="20 outer steps in a row"):
        learner.update(state, [gradient(math.nan)])


def test_metrics_merge_as_their_names_say():
    dicts = [
        {"mean||a": 1.0, "collect||b": torch.ones(1, 2), "sample||c": 4, "none||d": 2},
        {"mean||a": torch.tensor([2.0, 6.0])},
    ]
    merged = meta.merge_metrics([*dicts, {"collect||b": 3.0, "sample||c": 4, "tensor||e": torch.eye(2)}], seeded())
    assert [torch.as_tensor(value).tolist() for value in merged.values()] == [3, [1, 1, 3], 4, 2, [[1, 0], [0, 1]]]
    for bad in ([{"a": 1}], [{"max||a": 1}], [{"none||a": 1}] * 2):
        with pytest.raises(ValueError, match="The metric"):
            meta.merge_metrics(bad, seeded())


def make_learner(rule=RULE, **options):
    step = lopt_step(regression(), rule, random_initial_iteration_offset=5)
    estimators = [meta.TruncatedPES(step, 3), meta.ESSingle(step, 3)]
    outer = torchlopt.chain(torchlopt.adam(0.01), torchlopt.add_decayed_weights(-0.01))
    return meta.SingleMachineGradientLearner(rule, estimators, outer, **options)


def advanced(learner, state, steps, with_metrics=False):
    for _ in range(steps):
        state, _, _ = learner.update(state, seeded(), with_metrics)
    return state


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    learner, path = make_learner(), tmp_path_factory.mktemp("run") / "checkpoint"
    state = advanced(learner, learner.init(seeded()), 2)
    meta.save_checkpoint(path, meta.OptCheckpoint(state, {"rule": {"size": 4}}))
    return path, state, advanced(learner, state, 3)


def test_a_resumed_run_has_the_same_bits_whether_or_not_it_logs(saved):
    learner = make_learner()
    state = meta.load_checkpoint(saved[0], learner.init(seeded(5))).state
    assert_same(advanced(learner, state, 3, with_metrics=True), saved[2])


def test_a_checkpoint_of_another_run_names_the_difference(saved):
    with pytest.raises(ValueError, match=r"rule\.size was 4 and is now 8"):
        meta.load_checkpoint(saved[0], saved[1], {"rule": {"size": 8}})
    with pytest.raises(ValueError, match=r"nn/~/\w+ was \(.*4.*\) and is now"):
        meta.load_checkpoint(saved[0], make_learner(learned.AdafacMLP(5)).init(seeded()))


def test_warm_starts(saved, tmp_path):
    def start(seed=0, **options):
        return make_learner(**options).gradient_learner.init(seeded(seed))

    outer_state = saved[1].gradient_learner_state
    assert_same(start(init_outer_state_from_path=saved[0]), outer_state)
    assert_same(
        start(init_outer_state_from_path=saved[0], reset_outer_iteration=True), outer_state._replace(outer_iteration=0)
    )
    learned.save(tmp_path / "w", RULE, outer_state.theta)
    assert_same(start(init_theta_from_path=tmp_path / "w"), start()._replace(theta=outer_state.theta))
    assert_same(start(1, init_seed=3), start(3))
    for options, message in [
        ({"init_theta_from_path": "a", "init_outer_state_from_path": "b"}, "Give only one"),
        ({"reset_outer_iteration": True}, "needs init_outer_state_from_path"),
        (
            {"rule": learned.MLP(), "init_theta_from_path": tmp_path / "w"},
            "weights of adafac_mlp, and this run trains mlp",
        ),
        ({"frozen": ["typo*"]}, "matches none"),
    ]:
        with pytest.raises(ValueError, match=message):
            start(**options)


def test_frozen_weights_escape_even_weight_decay():
    learner = make_learner(frozen=["nn/~/w*"])
    state = learner.init(seeded())
    before, after = (learner.get_meta_params(each) for each in (state, advanced(learner, state, 1)))
    assert {name for name in before if torch.equal(before[name], after[name])} == {"nn/~/w0", "nn/~/w1", "nn/~/w2"}
