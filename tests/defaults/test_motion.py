"""Helm notices from its gradients when a model circles or swings, and when a pretrained one overshoots."""

import itertools

import pytest
import torch
from torch import nn

import torchlopt
from tests.defaults.problems import built, noise
from tests.helpers import HAND_MADE, HELM2, looking_trained, seeded
from torchlopt.experiments.real.gan import Players
from torchlopt.experiments.real.scored import sliced_wasserstein


def choices_after(start, gradient, steps=150, weights=HAND_MADE):
    optimizer = torchlopt.Helm([param := nn.Parameter(start.clone())], weights=weights)
    for step in range(steps):
        param.grad = gradient(param.detach() - start, noise(*start.shape, seed=step + 1))
        optimizer.step()
    return optimizer.stats["0"]


def only_noise(moved, draw):
    return draw


def test_two_players_get_less_momentum_and_decay():
    def game(moved, draw):
        first, second = moved.chunk(2)
        return torch.cat([second, -first]) + 0.3 * moved + 0.02 * draw

    circling, usual = (choices_after(noise(32, 32) / 6, each) for each in (game, only_noise))
    assert circling["momentum"] < 0.75 < usual["momentum"]
    assert circling["weight_decay"] < usual["weight_decay"] / 2


@pytest.mark.parametrize("kind", ["Helm", "KFAC"])
def test_a_gan_learns_its_data(kind):
    def distance_after_training():
        model, data = (
            Players(16, (32, 32), 8),
            (noise(2048, 3) @ noise(3, 16, seed=1) / 3 + noise(16, seed=2) / 2).tanh(),
        )
        optimizer = getattr(torchlopt, kind)(model, num_steps=800, **{"loss": "empirical"} if kind == "KFAC" else {})
        for rows in torch.randint(len(data), (800, 64)):
            optimizer.zero_grad()
            model(data[rows]).mean().backward()
            optimizer.step()
        return sliced_wasserstein(model.sample(len(data)), data)

    # An untrained generator is 0.55 away.
    assert built(distance_after_training) < 0.2


def test_a_steady_descent_is_not_taken_for_a_game():
    steady, usual = (choices_after(noise(32, 32) / 6, each) for each in (lambda _, draw: 3 + draw, only_noise))
    assert steady["momentum"] == usual["momentum"]


def test_no_decay_disturbs_an_exact_fit():
    curvatures = torch.logspace(0, -3, 1024)[torch.randperm(1024, generator=seeded())].view(32, 32)
    swinging = choices_after(noise(32, 32) / 6, lambda moved, _: curvatures * (moved - 0.01 * noise(32, 32, seed=1)))
    assert swinging["weight_decay"] < choices_after(noise(32, 32) / 6, only_noise)["weight_decay"] / 4


def test_with_no_end_in_sight_a_swing_narrows_with_the_root_of_its_gradient():
    def step_size(share_left):
        sizes = ((-1) ** step * share_left ** min(step / 50, 1) for step in itertools.count())
        return choices_after(noise(32, 32) / 6, lambda *_: next(sizes) * noise(32, 32))["step_size"]

    assert step_size(0.01) / step_size(1) == pytest.approx(0.1, rel=0.2)


def test_a_swinging_model_keeps_the_hand_made_momentum():
    def momentum(gradient):
        return choices_after(noise(32, 32) / 6, gradient, weights=(HELM2, theta))["momentum"]

    theta, signs = HAND_MADE[1] | {"output/b": torch.eye(8)[2]}, itertools.cycle((1, -1))
    usual = choices_after(noise(32, 32) / 6, only_noise)["momentum"]
    assert momentum(lambda *_: next(signs) * noise(32, 32)) == usual > momentum(only_noise) + 0.2


def test_a_pretrained_tensor_takes_short_steps_where_its_optimum_is_near_and_long_ones_where_it_is_far():
    def step_size(distance):
        return choices_after(start, lambda moved, draw: (moved - distance * target) / distance + draw)["step_size"]

    start, target = looking_trained(128, 128).float() / 25, noise(128, 128, seed=999)
    assert step_size(1e-5) < step_size(1.0) / 8
