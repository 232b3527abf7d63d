"""From the drop-in's `loss` argument and a model's output to the terms of the objective."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from torchlopt._precision import widen, working_dtype
from torchlopt.kfac.capture import _autograd
from torchlopt.kfac.losses.base import (
    Loss,
    SigmoidCrossEntropy,
    SoftmaxCrossEntropy,
    SquaredError,
    class_axis_problem,
    describe,
)

_CRITERIA = {nn.CrossEntropyLoss: "cross_entropy", nn.BCEWithLogitsLoss: "binary_cross_entropy", nn.MSELoss: "mse"}
_REDUCTIONS = ("mean", "sum", "batchmean")


class Declared(NamedTuple):
    """A loss whose weights are divided by `divisor`, and the objective's gradient at its outputs, if that is needed."""

    loss: Loss
    divisor: float
    gradient: Tensor | None = None


# Called with the gradient that the user's backward pass brings to an output. It holds no part of the graph.
Declaration: TypeAlias = Callable[[Tensor], Declared]


@dataclass
class Objective:
    """The arguments of `KFAC` that describe the loss. `loss` has become a list of names and criteria, or a function."""

    loss: Any
    reduction: str
    class_dim: int
    output_fn: Callable[[Any], Any] | None
    grad_scaler: Any
    empirical: bool
    finds_masks: bool = True

    def __post_init__(self) -> None:
        if self.reduction not in _REDUCTIONS:
            raise ValueError(f"reduction must be one of {_REDUCTIONS}, got {self.reduction!r}.")
        if isinstance(self.loss, type) or getattr(self.loss, "__module__", "") == "torch.nn.functional":
            raise TypeError(f"loss cannot be {self.loss.__name__} itself. Pass a name, or an instance of a criterion.")
        if callable(self.loss) and not isinstance(self.loss, nn.Module):
            return
        self.loss = list(self.loss) if isinstance(self.loss, list | tuple) and self.loss else [self.loss]
        for item in self.loss:
            if _name_of(item) not in _CRITERIA.values():
                raise ValueError(
                    f"K-FAC does not know the loss {item!r}. Pass one of {list(_CRITERIA.values())}, an "
                    "nn.CrossEntropyLoss, nn.BCEWithLogitsLoss or nn.MSELoss, or a function that registers losses."
                )
            if self._reduction_of(item) not in _REDUCTIONS:
                raise ValueError(
                    f"{item!r} has reduction={item.reduction!r}, so K-FAC cannot know the loss's scale. "
                    "Use 'mean' or 'sum', or pass the loss's name and reduction=."
                )

    @property
    def criteria(self) -> list[nn.Module]:
        """The criterion modules, which are watched too."""
        return [] if callable(self.loss) else [item for item in self.loss if isinstance(item, nn.Module)]

    @property
    def adds_up(self) -> bool:
        """Whether the losses of several passes are summed. Otherwise they are taken to be averaged."""
        return not callable(self.loss) and self._reduction_of(self.loss[0]) == "sum"

    @property
    def is_one_mean(self) -> bool:
        """Whether the terms' coefficients are known to add up to 1."""
        return not callable(self.loss) and [self._reduction_of(item) for item in self.loss] == ["mean"]

    def of_output(self, output: Any, check: bool) -> list[tuple[Tensor, Declaration]]:
        """The outputs that the losses read, or for a function none: it registers them. `check` tests the gradients."""
        output = output if self.output_fn is None else self.output_fn(output)
        if callable(self.loss):
            self.loss(output)
            return []
        outputs = output if len(self.loss) > 1 else [output]
        if not isinstance(outputs, tuple | list) or len(outputs) != len(self.loss):
            raise ValueError(
                f"The model returned {describe(output)}, which does not fit loss={self.loss!r}: that needs a tuple "
                f"of {len(self.loss)} outputs. Pass output_fn= to pick them."
            )
        return [self._named(item, _logits_in(z), check) for item, z in zip(self.loss, outputs, strict=True)]

    def of_criterion(self, criterion: Any, z: Tensor, target: Tensor) -> Declaration:
        """The terms of one call of a criterion."""
        z, target = z.detach(), target.detach()

        def declare(_: Tensor) -> Declared:
            loss, count = _criterion_terms(criterion, z, target)
            gradient = None
            if self.empirical:
                with torch.enable_grad():
                    point = z.clone().requires_grad_()
                    gradient = widen(torch.autograd.grad(criterion.forward(point, target), point)[0])
            return Declared(loss, _divisor(criterion.reduction, count, z), gradient)

        return declare

    def _reduction_of(self, item: Any) -> str:
        return getattr(item, "reduction", self.reduction)

    def _named(self, item: Any, output: Any, check: bool) -> tuple[Tensor, Declaration]:
        name, class_dim = _name_of(item), self.class_dim
        if problem := _misfit(name, output, class_dim):
            raise ValueError(f"The model returned {describe(output)}, which does not fit loss={name!r}: {problem}")
        z = output.detach()

        def declare(gradient: Tensor) -> Declared:
            if any(getattr(item, option, None) is not None for option in ("weight", "pos_weight")):
                raise RuntimeError(f"K-FAC was given {item!r} with weights, and your loop does not call that object.")
            if name == "cross_entropy":
                # An ignored row is one that the loss sends no gradient to.
                kept = gradient.any(class_dim, keepdim=True)
                loss, count = SoftmaxCrossEntropy(z, None, kept, class_dim), float(kept.sum())
            else:
                weight = _mask_of(z, gradient, self._reduction_of(item)) if self.finds_masks else 1.0
                # A masked output may hold anything. Any other that is not finite shows in the gradient.
                loss, count = _elementwise(name)(z.nan_to_num(), None, weight), z.numel()  # type: ignore[assignment]
            divisor = _divisor(self._reduction_of(item), count, z)
            if self.empirical or check:
                gradient = widen(gradient) / (1 if self.grad_scaler is None else self.grad_scaler.get_scale())
                self._check_gradient(name, z, gradient * divisor, check)
            return Declared(loss, divisor, gradient if self.empirical else None)

        return output, declare

    def _check_gradient(self, name: str, z: Tensor, by_term: Tensor, first: bool) -> None:
        if first and name == "cross_entropy" and not _could_be_cross_entropy(z, by_term, self.class_dim):
            raise ValueError(
                f"The model returned {describe(z)}, and its gradient does not fit loss='cross_entropy' with the "
                f"classes on axis {self.class_dim}. Name the loss that you train with, as in loss='mse', or set "
                "class_dim=."
            )
        if self.empirical and name != "mse" and 2 < float(by_term.abs().max()) < torch.inf:
            raise ValueError(
                "estimation_mode='fisher_empirical' reads your own backward pass, whose loss is larger than "
                f"loss={name!r} with reduction={self.reduction!r}. Pass grad_scaler=, or the criterion as loss=."
            )


def _name_of(item: Any) -> Any:
    return next((name for kind, name in _CRITERIA.items() if isinstance(item, kind)), item)


def _elementwise(name: str) -> type[SquaredError | SigmoidCrossEntropy]:
    return SquaredError if name == "mse" else SigmoidCrossEntropy


def _mask_of(z: Tensor, gradient: Tensor, reduction: str) -> Tensor:
    """The weight of each elementwise term: 0 for one that the loss leaves out. A mean is over the others."""
    # An output of exactly 0, as from a ReLU, has no gradient wherever it meets its target.
    kept = ((gradient != 0) | (z == 0)).to(working_dtype(z))
    return kept / kept.mean().clamp_min(1 / max(z.numel(), 1)) if reduction == "mean" else kept


def _logits_in(output: Any) -> Any:
    return output.get("logits", output) if isinstance(output, Mapping) else getattr(output, "logits", output)


def _misfit(name: str, output: Any, class_dim: int) -> str | None:
    if not isinstance(output, Tensor) or not output.is_floating_point():
        return "that needs one floating-point tensor. Pass output_fn= to pick it."
    if output.ndim == 0:
        return "that needs the predictions, not the loss. Give KFAC the module that returns them, or the criterion."
    if name == "cross_entropy" and (problem := class_axis_problem(output, class_dim)):
        return f"{problem}. Name the loss that you train with, as in loss='mse' or 'binary_cross_entropy'."
    if name == "binary_cross_entropy" and _autograd.is_sigmoid(output.grad_fn):
        return "that needs logits, and these come from a sigmoid. Drop it, and train with nn.BCEWithLogitsLoss."
    return None


def _could_be_cross_entropy(z: Tensor, by_term: Tensor, class_dim: int) -> bool:
    """Its gradient sums to zero over the classes, unless the outputs are log-probabilities already.

    That of a symmetric contrastive loss, over the rows and the columns of a square, sums to zero as a whole.
    """
    excess = by_term.sum(class_dim).square().mean().sqrt()
    size = by_term.square().sum(class_dim).mean().sqrt()
    rounding = 16 * torch.finfo(z.dtype).eps
    if z.ndim == 2 and len(z) == z.shape[1] and by_term.sum().abs() <= (1e-3 + rounding) * by_term.norm():
        return True
    return not excess > 0.25 * size + rounding or bool(widen(z).logsumexp(class_dim).abs().max() < 1e-3 + rounding)


def _divisor(reduction: str, count: float, z: Tensor) -> float:
    return {"mean": count, "sum": 1, "batchmean": z.shape[:1].numel()}[reduction] or 1


def _criterion_terms(criterion: Any, z: Tensor, target: Tensor) -> tuple[Loss, float]:
    """The loss with each term's weight, and what a mean divides by."""
    name, weight = _name_of(criterion), getattr(criterion, "weight", None)
    if name != "cross_entropy":
        weight = 1.0 if weight is None else weight
        if (pos_weight := getattr(criterion, "pos_weight", None)) is not None:
            weight = weight * (1 + (pos_weight - 1) * target)
        return _elementwise(name)(z, None, weight), z.numel()
    if problem := class_axis_problem(z, 1):
        raise ValueError(f"{criterion!r} was called on {describe(z)}, and K-FAC cannot use that: {problem}.")
    by_class = widen(z.new_ones(z.shape[1]) if weight is None else weight)
    if target.shape == z.shape:
        kept, own = 1, (target.movedim(1, -1) * by_class).sum(-1)
        count = float(own.numel())
    else:
        kept = target != criterion.ignore_index
        own = kept * by_class[target.long() * kept]
        count = float(own.sum())
    by_row = (1 - criterion.label_smoothing) * own + criterion.label_smoothing * by_class.mean() * kept
    return SoftmaxCrossEntropy(z, None, by_row.unsqueeze(1), class_dim=1), count
