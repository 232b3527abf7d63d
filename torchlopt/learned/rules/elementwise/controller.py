"""What passes between a per-element rule's controller and the code, plain or fused, that runs its MLP."""

from typing import NamedTuple

from torch import Tensor

from torchlopt.learned.tensorwise import State


class ControllerInput(NamedTuple):
    """What a controller sees. `controller` and `statistics` have one row for each tensor.

    Of the statistics, a rule gets those that it asks for: "param_mean_square", and "previous_moments",
    the means and the variances, (2, 4), of the three momenta and the second moment before this step.
    """

    steps_taken: Tensor
    model: State
    loss: Tensor
    controller: State
    statistics: dict[str, Tensor]


class ControllerOutput(NamedTuple):
    """The packed MLP and the gain, each with one row or one for each tensor; and the entries of state that change."""

    networks: Tensor
    gains: Tensor
    model: State
    controller: State
