import math

import pytest
import torch
from torch import nn

from tests.helpers import FUSED_RULES, assert_same, randn, random_theta, seeded
from tests.meta.problems import Drift, estimates, lopt_step, regression
from torchlopt import learned, meta, tasks
from torchlopt._tree import tree_leaves, tree_map
from torchlopt.meta.estimators import full_es as whole_episodes
from torchlopt.meta.estimators import online_es
from torchlopt.meta.estimators.base import SlotEstimator

TEN = meta.ConstantTruncationSchedule(10)
ADAFAC = FUSED_RULES[1]


def scalar(value):
    return torch.tensor(value, dtype=torch.float64)


@pytest.fixture
def slot_gradients(monkeypatch):
    """Each window's estimate from each slot. The standard error is taken over slots, which are independent."""
    seen, average = [], SlotEstimator._average
    monkeypatch.setattr(
        SlotEstimator, "_average", lambda self, found, steps: seen.append(found.grads) or average(self, found, steps)
    )
    return seen


@pytest.mark.parametrize("theta", [0.0, 0.1])
@pytest.mark.parametrize("name", ["TruncatedPES", "ESSingle", "FullES", "TruncatedES"])
def test_es_finds_the_known_meta_gradient_or_its_known_bias(name, theta, slot_gradients):
    step = meta.VectorizedTruncatedStep(Drift(stagger=name != "FullES"), 4096)
    estimator = meta.FullES(step, TEN, std=0.1) if name == "FullES" else getattr(meta, name)(step, 3, std=0.1)
    skipped, count = (0, 20) if name == "FullES" else (10, 70)
    mean = torch.stack([out.grad for out, _ in estimates(estimator, scalar(theta), count)[skipped:]]).mean()
    error = torch.stack(slot_gradients[skipped:]).mean(0).std() / math.sqrt(4096)
    truth = -4 / 15 + 65 / 6 * theta if name == "TruncatedES" else 2.5 + 38.5 * theta
    print(f"{name} at {theta}: {mean:.3f} +- {error:.3f}, exact {truth:.4f}")
    assert error < 0.05
    assert abs(mean - truth) < 4 * error


@pytest.mark.parametrize("recompute_every", [None, 2])
def test_backpropagation_gives_the_known_answers_exactly(recompute_every):
    step = meta.VectorizedTruncatedStep(Drift(stagger=False), 2)
    # In 10 windows of 3 steps, each step of the episode falls once at each place in a window.
    truncated = [out.grad for out, _ in estimates(meta.TruncatedGrad(step, 3, recompute_every), scalar(0.1), 10)]
    assert float(sum(truncated) / 10) == pytest.approx(-4 / 15 + 65 / 60, abs=1e-12)
    for loss_type, truth in [("avg", 6.35), ("last", 10 * (1 + 7))]:
        out, _ = estimates(meta.FullGrad(step, TEN, loss_type, recompute_every), scalar(0.1), 1)[0]
        assert float(out.grad) == pytest.approx(truth, abs=1e-12)


@pytest.mark.parametrize("recompute_every", [None, 2])
@pytest.mark.parametrize("full", [True, False])
def test_backpropagation_through_training_matches_finite_differences(full, recompute_every):
    rule = learned.CWRNN("gru", 2, output_scale=0.5)
    task = regression(
        lambda: nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Dropout(0.2), nn.Linear(4, 1)),
        torch.float64,
    )
    theta, direction = random_theta(rule, 0, torch.float64), random_theta(rule, 1, torch.float64)
    if full:
        estimator = meta.FullGrad(
            lopt_step(task, rule, None), meta.ConstantTruncationSchedule(5), "avg", recompute_every
        )
    else:
        estimator = meta.TruncatedGrad(lopt_step(task, rule, 3, meta_loss_split="same_data"), 5, recompute_every)
    state = estimator.init_worker_state(meta.WorkerWeights(theta), seeded())

    def at(offset):
        moved = tree_map(lambda x, d: x + offset * d, theta, direction)
        return estimator.compute_gradient_estimate(meta.WorkerWeights(moved), seeded(1), state)[0]

    slope = sum((grad * direction[name]).sum() for name, grad in at(0).grad.items())
    assert float(slope) == pytest.approx(float(at(1e-6).mean_loss - at(-1e-6).mean_loss) / 2e-6, rel=1e-6)


def test_pes_carries_the_noise_of_the_episode_in_progress_alone(monkeypatch):
    draws = iter([1.0, 10.0, 100.0, 1000.0, 10_000.0, 100_000.0])
    monkeypatch.setattr(online_es, "draw_noise", lambda *_: scalar([next(draws)]))
    estimator = meta.TruncatedPES(meta.VectorizedTruncatedStep(Drift(stagger=False), 1), 4)
    carried = [float(out.unroll_state.accumulator) for out, _ in estimates(estimator, scalar(0.0), 6)]
    # Episodes end inside the third window, and with the fifth.
    assert carried == [1, 11, 100, 1100, 0, 100_000]


@pytest.mark.parametrize(
    ("options", "scores"),
    [
        ({"loss_type": "last"}, (0.5 * 8**2, 0.5 * 6**2)),
        ({"loss_type": "min"}, (0.5 * 0.1**2, 0.5 * 1.1**2)),
        ({"loss_type": "last_recompute"}, (1, -1)),
        ({"loss_type": "last", "relative": True}, (32 / 25, 18 / 25)),
        ({"loss_type": "last", "clip_loss_diff": 3.0}, (3, 0)),
        ({"loss_type": "min", "sign_delta_loss_scalar": 2.0}, (0, 2)),
    ],
)
def test_full_es_scores_an_episode_as_asked(options, scores, monkeypatch):
    monkeypatch.setattr(whole_episodes, "draw_noise", lambda *_: scalar([0.1]))
    estimator = meta.FullES(meta.VectorizedTruncatedStep(Drift(stagger=False), 1), TEN, std=0.1, **options)
    assert float(estimates(estimator, scalar(0.0), 1)[0][0].grad) == pytest.approx((scores[0] - scores[1]) / 0.2)


def test_the_sign_option_replaces_each_delta(monkeypatch):
    monkeypatch.setattr(online_es, "draw_noise", lambda *_: scalar([0.1]))
    estimator = meta.TruncatedES(
        meta.VectorizedTruncatedStep(Drift(stagger=False), 1), 3, 0.1, sign_delta_loss_scalar=2.0
    )
    assert float(estimates(estimator, scalar(0.0), 1)[0][0].grad) == pytest.approx(-2 / 0.2)


def all_estimators(task, rule, **options):
    online = [meta.TruncatedPES, meta.ESSingle, meta.TruncatedES, meta.TruncatedGrad]
    whole = [meta.FullES, meta.FullGrad]
    return [kind(lopt_step(task, rule, **options), 4) for kind in online] + [
        kind(lopt_step(task, rule, None, **options), meta.ConstantTruncationSchedule(4)) for kind in whole
    ]


@pytest.mark.parametrize("index", range(6))
def test_an_estimate_is_pure_and_spares_frozen_weights(index, device):
    estimator = all_estimators(regression(), ADAFAC, random_initial_iteration_offset=5)[index]
    weights = meta.WorkerWeights(tree_map(lambda x: x.to(device), random_theta(ADAFAC)), frozen=("nn/~/w1",))
    global_state = torch.get_rng_state()
    state = estimator.init_worker_state(weights, seeded())
    first, second = (estimator.compute_gradient_estimate(weights, seeded(1), state)[0] for _ in range(2))
    assert_same(first, second)
    assert_same(torch.get_rng_state(), global_state)
    assert (bool(first.grad["nn/~/w1"].any()), bool(first.grad["nn/~/w0"].any())) == (False, True)
    assert not any(leaf.requires_grad for leaf in tree_leaves(first) if torch.is_tensor(leaf))


@pytest.mark.parametrize("replay", [True, False])
@pytest.mark.parametrize("kind", [meta.TruncatedPES, meta.ESSingle])
def test_without_noise_partners_are_identical_through_dropout_and_resets(kind, replay, monkeypatch):
    draw = online_es.draw_noise
    monkeypatch.setattr(online_es, "draw_noise", lambda *arguments: tree_map(torch.zeros_like, draw(*arguments)))
    task = regression(lambda: nn.Sequential(nn.Linear(3, 16), nn.Dropout(0.5), nn.Linear(16, 1)))
    family = tasks.ReparamWeightsFamily(tasks.single_task_to_family(task), "parameter", (0.5, 2))
    step = meta.VectorizedLOptTruncatedStep(
        family, ADAFAC, meta.LogUniformLengthSchedule(1, 6), 4, "inner_valid", 6, replay=replay
    )
    for out, metrics in estimates(kind(step, 5), random_theta(ADAFAC), 3):
        assert float(metrics["mean||delta_loss_mean"]) == 0
        assert len(out.unroll_info.loss.unique()) == 5 * 4


class Poisoned(tasks.TaskFamily):
    """The first task that it gives has a NaN loss."""

    drawn = 0

    def sample(self, key):
        self.drawn += 1
        return torch.tensor(math.nan if self.drawn == 1 else 1.0)

    def task_fn(self, cfg):
        class Bowl(tasks.Task):
            def init(self, key):
                return randn(3).float()

            def loss(self, params, key, data):
                return cfg * params.square().sum()

        return Bowl()


@pytest.mark.parametrize("index", [0, 1, 2, 3, 5])
def test_a_diverged_slot_is_dropped_counted_and_restarted(index, slot_gradients):
    (first, metrics), (_, later) = estimates(all_estimators(Poisoned(), ADAFAC)[index], random_theta(ADAFAC), 2)
    assert (metrics["mean||nonfinite_fraction"], later["mean||nonfinite_fraction"]) == (pytest.approx(1 / 3), 0)
    torch.testing.assert_close(first.grad, tree_map(lambda slots: slots[1:].mean(0), slot_gradients[0]))
    assert first.mean_loss.isfinite()


def test_estimators_of_whole_episodes_refuse_a_step_that_ends_them():
    with pytest.raises(ValueError, match="NeverEndingTruncationSchedule"):
        meta.FullES(lopt_step(regression(), ADAFAC), TEN)


def test_a_steps_own_data_reaches_each_slot_and_can_be_fetched_ahead():
    class Fed(Drift):
        fetched = 0

        def get_batch(self, steps=None):
            self.fetched += 1
            return 100 * self.fetched + torch.arange(steps).double()

        def unroll_step(self, theta, state, key, data, outer_state):
            return state, meta.TruncatedUnrollOut(data, False, None, 0, True)

    estimator, weights = meta.TruncatedPES(meta.VectorizedTruncatedStep(Fed(), 2), 3), meta.WorkerWeights(scalar(0.0))
    state, ahead = estimator.init_worker_state(weights, seeded()), estimator.get_datas()
    assert estimator.compute_gradient_estimate(weights, seeded(), state)[0].unroll_info.loss[:, 0].tolist() == [
        300,
        301,
        302,
    ]
    assert estimator.compute_gradient_estimate(weights, seeded(), state, False, ahead)[0].unroll_info.loss[
        1
    ].tolist() == [101, 201]
