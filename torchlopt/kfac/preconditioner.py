"""`Preconditioner`: K-FAC in front of any optimizer."""

from typing import Any

from torch import nn

from torchlopt.kfac.fitted.matrix import FittedCurvature
from torchlopt.kfac.optimizer import KFAC

_THE_OPTIMIZERS = (
    "lr",
    "momentum",
    "weight_decay",
    "decoupled_weight_decay",
    "norm_constraint",
    "betas",
    "num_steps",
    "epochs",
)


class Preconditioner:
    """Multiply each `.grad` by the inverse of the curvature, for any optimizer to step on.

        loss.backward(); preconditioner.step(); optimizer.step()

    Each layer's result is scaled to lower the loss as much as its gradient would, to first order, so SGD's own `lr`
    still suits. A gradient that is not finite is left as it is, with a warning.

    Args:
        model: The module whose output the loss reads.
        damping: As for `KFAC`.
        loss: As for `KFAC`.
        **settings: Those of `KFAC` that concern the loss, the curvature and the processes. With
            `method="classic"`, the result is `inverse(curvature + damping) @ gradient`, at its own size.
    """

    def __init__(
        self, model: nn.Module, damping: float | None = None, loss: Any = "cross_entropy", **settings: Any
    ) -> None:
        for name in settings:
            if name in _THE_OPTIMIZERS or name.startswith("use_adaptive"):
                raise TypeError(f"Preconditioner takes no step, so it has no {name}. That is for your optimizer.")
        self._kfac = KFAC(model, 1.0, damping, loss, 0.0, 0.0, **settings)
        self._kfac._method.writes_gradients = True
        self._kfac._collector.use(self._kfac._method)

    def step(self) -> None:
        """Rewrite the gradients of the backward passes since the last call."""
        self._kfac.step()

    def curvature(self) -> FittedCurvature:
        """A copy of the present moving averages, as a matrix to compute with."""
        return self._kfac.curvature()

    def summary(self) -> str:
        """A table of each parameter's block and its memory."""
        return self._kfac.summary()

    def state_dict(self) -> dict[str, Any]:
        """The state, in the format of `KFAC`'s."""
        return self._kfac.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resume from a copy of `state_dict`. One that does not fit raises `ValueError` and changes nothing."""
        if any(group.get("momentum") for group in state_dict.get("param_groups", ())):
            raise ValueError("This state dict is an optimizer's. Pass what Preconditioner.state_dict() returned.")
        self._kfac.load_state_dict(state_dict)

    def remove_hooks(self) -> None:
        """Leave the model as it was."""
        self._kfac.remove_hooks()
