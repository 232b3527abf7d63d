"""A policy gradient, with a critic, swings a pendulum up. The dynamics and the costs are Gymnasium's Pendulum-v1."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from torchlopt._checks import check_count, check_sizes
from torchlopt._random import stream
from torchlopt.experiments.real.scored import ScoredTask
from torchlopt.tasks.models.losses import mean_of_terms
from torchlopt.tasks.models.networks import mlp

_MAX_SPEED, _MAX_TORQUE, _SECONDS, _EPISODE_STEPS = 8.0, 2.0, 0.05, 200
_STARTS, _VALIDATION_EPISODES = 2**17, 256
# The discount, and the decay of generalised advantage estimation (Schulman et al. 2016).
_DISCOUNT, _TRACE_DECAY, _EXCESS_WEIGHT = 0.95, 0.9, 0.1


def swing(angle: Tensor, speed: Tensor, torque: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The next angle and speed, and this step's cost. The angle 0 is upright."""
    torque = torque.clamp(-_MAX_TORQUE, _MAX_TORQUE)
    cost = ((angle + math.pi) % math.tau - math.pi).square() + 0.1 * speed.square() + 0.001 * torque.square()
    speed = (speed + _SECONDS * (15 * angle.sin() + 3 * torque)).clamp(-_MAX_SPEED, _MAX_SPEED)
    return angle + _SECONDS * speed, speed, cost


def _observe(angle: Tensor, speed: Tensor) -> Tensor:
    return torch.stack([angle.cos(), angle.sin(), speed / 4], -1)


class _ActorCritic(nn.Module):
    """Acts for `horizon` steps from each start, and gives the loss of each of those steps."""

    def __init__(self, hidden_sizes: Sequence[int], horizon: int) -> None:
        super().__init__()
        self.actor, self.critic = (mlp([3, *hidden_sizes, 1], nn.Tanh) for _ in range(2))
        self.log_deviation, self.horizon = nn.Parameter(torch.zeros(1)), horizon

    def forward(self, starts: Tensor) -> Tensor:
        noise = torch.randn(self.horizon, len(starts), device=starts.device) * self.log_deviation.detach().exp()
        seen, torques, costs = self.act(starts, noise)
        values = self.critic(seen)[..., 0]
        with torch.no_grad():
            # A value is then a mean cost, and so of the order of 1.
            advantages = -(1 - _DISCOUNT) * costs + _DISCOUNT * values[1:] - values[:-1]
            for step in reversed(range(self.horizon - 1)):
                advantages[step] += _DISCOUNT * _TRACE_DECAY * advantages[step + 1]
            returns, weights = values[:-1] + advantages, (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        means = self.actor(seen[:-1])[..., 0]
        surprise = ((torques - means) / self.log_deviation.exp()).square() / 2 + self.log_deviation
        # Far beyond the limit, all tries give the same torque, and the actor would learn no more.
        excess = (means.abs() - _MAX_TORQUE).relu().square()
        return weights * surprise + (values[:-1] - returns).square() / 2 + _EXCESS_WEIGHT * excess

    @torch.no_grad()
    def act(self, starts: Tensor, noise: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The observations, with the one after the last step; the torques; and the costs."""
        angle, speed = starts.unbind(1)
        seen, torques, costs = [_observe(angle, speed)], [], []
        for exploration in noise:
            torques.append(self.actor(seen[-1])[:, 0] + exploration)
            angle, speed, cost = swing(angle, speed, torques[-1])
            seen.append(_observe(angle, speed))
            costs.append(cost)
        return torch.stack(seen), torch.stack(torques), torch.stack(costs)


def _starts(count: int, max_speed: float, label: str) -> Tensor:
    return (2 * torch.rand(count, 2, generator=stream(label)) - 1) * torch.tensor([math.pi, max_speed])


def pendulum(hidden_sizes: Sequence[int] = (64, 64), horizon: int = 16, batch_size: int = 64) -> ScoredTask:
    """The validation loss is the mean cost of a step, in whole episodes without exploration."""
    check_sizes("hidden_sizes", hidden_sizes)
    check_count("horizon", horizon, minimum=2)
    valid = _starts(_VALIDATION_EPISODES, 1.0, "episodes")

    def score(model: _ActorCritic) -> dict[str, Tensor]:
        starts = valid.to(model.log_deviation.device)
        cost = model.act(starts, starts.new_zeros(_EPISODE_STEPS, 1))[2].mean()
        return {"valid_loss": cost, "return": -_EPISODE_STEPS * cost}

    make, train = functools.partial(_ActorCritic, hidden_sizes, horizon), _starts(_STARTS, _MAX_SPEED, "starts")
    return ScoredTask(make, mean_of_terms, {"starts": train}, batch_size, score, name="pendulum_policy")
