"""The losses that K-FAC knows: their names, torch's criteria for them, and torch's functions."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

_KNOWN: dict[type, tuple[str, Any]] = {
    nn.CrossEntropyLoss: ("cross_entropy", F.cross_entropy),
    nn.NLLLoss: ("nll", F.nll_loss),
    nn.KLDivLoss: ("kl_div", F.kl_div),
    nn.BCEWithLogitsLoss: ("binary_cross_entropy", F.binary_cross_entropy_with_logits),
    nn.BCELoss: ("bce_on_probabilities", F.binary_cross_entropy),
    nn.MSELoss: ("mse", F.mse_loss),
    nn.HuberLoss: ("huber", F.huber_loss),
    nn.SmoothL1Loss: ("smooth_l1", F.smooth_l1_loss),
    nn.L1Loss: ("l1", F.l1_loss),
}
CRITERIA = {name: kind for kind, (name, _) in _KNOWN.items()}
LOSS_FUNCTIONS = {function: kind for kind, (_, function) in _KNOWN.items()}
NAMES = (*CRITERIA, "contrastive", "empirical")
OVER_CLASSES = ("cross_entropy", "nll", "kl_div", "contrastive")


def name_of(item: Any) -> Any:
    """The name of a criterion that K-FAC knows. Anything else is returned as it is."""
    return next((name for name, kind in CRITERIA.items() if isinstance(item, kind)), item)


class LossCall(NamedTuple):
    """A call of one of `LOSS_FUNCTIONS` inside a model."""

    function: Any
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    result: Tensor

    def as_criterion(self) -> tuple[Any, Tensor, Tensor]:
        """A criterion that computes the same, its input and its target."""
        kind, named = LOSS_FUNCTIONS[self.function], inspect.signature(self.function).bind(*self.args, **self.kwargs)
        taken = named.arguments.keys() & inspect.signature(kind).parameters.keys()
        criterion = kind(**{name: named.arguments[name] for name in taken})
        return criterion, named.arguments["input"], named.arguments["target"]
