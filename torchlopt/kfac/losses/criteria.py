"""From the drop-in's `loss` argument and a model's output to the terms of the objective."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from torchlopt import _internals
from torchlopt._precision import unscale, widen
from torchlopt._tree import tree_leaves
from torchlopt.kfac.losses import known
from torchlopt.kfac.losses.base import Loss, Opaque, class_axis_problem, describe
from torchlopt.kfac.losses.known import CRITERIA, NAMES, OVER_CLASSES, LossCall, name_of

_ANY_OTHER = "For any other loss, pass loss='empirical': the empirical Fisher needs only your own backward pass."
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
            if self._name_of(item) not in NAMES:
                raise ValueError(
                    f"K-FAC does not know the loss {item!r}. Pass one of {list(NAMES[:-1])}, the criterion from "
                    f"torch.nn for one of those, or a function that registers losses. {_ANY_OTHER}"
                )
            if item == "empirical" and not self.empirical:
                raise ValueError("loss='empirical' needs estimation_mode='fisher_empirical'. Leave the mode out.")
            if self._reduction_of(item) not in _REDUCTIONS:
                raise ValueError(
                    f"{item!r} has reduction={item.reduction!r}, so K-FAC cannot know the loss's scale. "
                    "Use 'mean' or 'sum', or pass the loss's name and reduction=."
                )

    @property
    def criteria(self) -> list[Any]:
        """The criterion modules, which are watched too."""
        return [] if callable(self.loss) else [item for item in self.loss if isinstance(item, (*CRITERIA.values(),))]

    @property
    def adds_up(self) -> bool:
        """Whether the losses of several passes are summed. Otherwise they are taken to be averaged."""
        return not callable(self.loss) and self._reduction_of(self.loss[0]) == "sum"

    @property
    def is_one_mean(self) -> bool:
        """Whether the terms' coefficients are known to add up to 1."""
        return not callable(self.loss) and [self._reduction_of(item) for item in self.loss] == ["mean"]

    @property
    def is_in_nats(self) -> bool:
        """Whether the loss is known to have no unit but that of a log-likelihood."""
        in_nats = (*OVER_CLASSES, "binary_cross_entropy", "bce_on_probabilities")
        return not callable(self.loss) and all(name_of(item) in in_nats for item in self.loss)

    def of_output(
        self, output: Any, check: bool, loss_calls: Sequence[LossCall] = (), batch_size: int = 1
    ) -> list[tuple[Tensor, Declaration]]:
        """The outputs that the losses read, or for a function none: it registers them. `check` tests the gradients."""
        output = output if self.output_fn is None else self.output_fn(output)
        if callable(self.loss):
            self.loss(output)
            return []
        if (total := only_the_loss(output)) is not None:
            return self._inside(total, loss_calls, batch_size)
        outputs = output if len(self.loss) > 1 else [output]
        if not isinstance(outputs, tuple | list) or len(outputs) != len(self.loss):
            raise ValueError(
                f"The model returned {describe(output)}, which does not fit loss={self.loss!r}: that needs a tuple "
                f"of {len(self.loss)} outputs. Pass output_fn= to pick them."
            )
        pairs = zip(self.loss, map(_logits_in, outputs), strict=True)
        return [found for item, z in pairs for found in self._all_named(item, z, check)]

    def of_criterion(self, criterion: Any, z: Tensor, target: Tensor, factor: Any = 1.0) -> Declaration:
        """The terms of one call of a criterion, whose result counts `factor` times."""
        z, target = z.detach(), target.detach()

        def declare(_: Tensor) -> Declared:
            loss, count = known.criterion_terms(criterion, z, target, abs(factor))
            gradient = None
            if self.empirical:
                with torch.enable_grad():
                    point = z.clone().requires_grad_()
                    gradient = widen(torch.autograd.grad((factor * criterion.forward(point, target)).sum(), point)[0])
            return Declared(loss, _divisor(criterion.reduction, count, z), gradient)

        return declare

    def of_batch(
        self, output: Any, targets: Any, loss_calls: Sequence[LossCall], registered: Sequence[Loss], batch_size: int
    ) -> list[tuple[Tensor, Declared]]:
        """The terms of a batch whose loss no loop computes. A function of the output fills `registered`."""
        picked = output if self.output_fn is None else self.output_fn(output)
        if registered or callable(self.loss) or only_the_loss(picked) is not None:
            found = [] if registered else self.of_output(output, False, loss_calls, batch_size)
            own = [(loss.outputs, Declared(loss, batch_size)) for loss in registered]
            return own + [(z, declare(z)) for z, declare in found]
        self.of_output(output, False)
        return [found for item, z, y in self._paired(picked, targets) for found in self._with_target(item, z, y)]

    def value_of_batch(self, output: Any, targets: Any) -> Tensor:
        """The loss of a batch that `of_batch` has accepted."""
        picked = output if self.output_fn is None else self.output_fn(output)
        if (total := only_the_loss(picked)) is not None:
            return total
        calls = (self._as_criterion(item, z, y) for item, z, y in self._paired(picked, targets))
        return torch.stack([criterion.forward(z, y) / share for criterion, z, y, share in calls]).sum()

    def _paired(self, output: Any, targets: Any) -> Iterator[tuple[Any, Tensor, Any]]:
        outputs, targets = (output, targets) if len(self.loss) > 1 else ([output], [targets])
        return zip(self.loss, map(_logits_in, outputs), targets, strict=True)

    def _with_target(self, item: Any, z: Tensor, y: Tensor) -> list[tuple[Tensor, Declared]]:
        name, reduction = self._name_of(item), self._reduction_of(item)
        if name == "empirical" and isinstance(item, nn.Module):
            gradient = widen(torch.autograd.grad(item(point := z.detach().requires_grad_(), y), point)[0])
            return [(z, Declared(Opaque(z.detach()), _divisor(reduction, len(z), z), gradient))]
        criterion, z, y, share = self._as_criterion(item, z, y)
        declared = self.of_criterion(criterion, z, y)(z)
        scaled = None if declared.gradient is None else declared.gradient / share
        return [(z, Declared(declared.loss, declared.divisor * share, scaled))]

    def _as_criterion(self, item: Any, z: Tensor, y: Tensor) -> tuple[Any, Tensor, Tensor, int]:
        """A criterion, its two arguments, and what its result is to be divided by."""
        name, reduction = self._name_of(item), self._reduction_of(item)
        if name == "empirical" and isinstance(item, nn.Module):
            return item, z, y, 1
        if name not in CRITERIA:
            raise ValueError(f"The loss {name!r} cannot be computed from a pair (x, y). Pass its criterion as loss=.")
        if name in OVER_CLASSES and isinstance(item, str):
            z, y = z.movedim(self.class_dim, 1), y.movedim(self.class_dim, 1) if y.shape == z.shape else y
        if y.shape != z.shape and (name not in ("cross_entropy", "nll") or y.shape != z.select(1, 0).shape):
            raise ValueError(f"Targets of shape {tuple(y.shape)} do not fit loss={name!r} on {describe(z)}.")
        criterion = CRITERIA[name]() if isinstance(item, str) else copy.copy(item)
        criterion.reduction = "sum" if reduction == "batchmean" else reduction
        return criterion, z, y, len(z) if reduction == "batchmean" else 1

    def _inside(self, total: Tensor, calls: Sequence[LossCall], batch_size: int) -> list[tuple[Tensor, Declaration]]:
        """The terms of a model that returns only its loss, from the loss functions that it called."""
        calls = [call for call in calls if call.result.requires_grad]
        if not total.requires_grad:
            return []
        if self._name_of(self.loss[0]) == "empirical":
            # Where the examples' gradients are mostly noise, the square of their mean is too small by their number.
            gradient = widen(torch.full_like(total, batch_size**0.5 if self.reduction == "mean" else 1))
            value = total.detach()
            return [(total, lambda _: Declared(Opaque(value), 1, gradient))]
        with _internals.probing():
            results = [call.result for call in calls]
            factors = torch.autograd.grad(total, results, retain_graph=True, allow_unused=True) if calls else ()
        used = [
            (*call.as_criterion(), factor) for call, factor in zip(calls, factors, strict=True) if factor is not None
        ]
        if not used:
            raise ValueError(
                "The model returned only its loss, and computed it with none of the functions of torch.nn.functional "
                f"that K-FAC knows. Give KFAC the module that returns the predictions. {_ANY_OTHER}"
            )
        return [(z, self.of_criterion(criterion, z, target, factor)) for criterion, z, target, factor in used]

    def _name_of(self, item: Any) -> Any:
        """Under the empirical Fisher, any criterion will do."""
        name = name_of(item)
        return "empirical" if self.empirical and isinstance(name, nn.Module) else name

    def _all_named(self, item: Any, output: Any, check: bool) -> list[tuple[Tensor, Declaration]]:
        name = self._name_of(item)
        if name == "contrastive":
            return [self._named(item, output, check, axis) for axis in ((-1,) if self.empirical else (-1, -2))]
        if name == "empirical" and (reached := [z for z in tree_leaves(output) if getattr(z, "requires_grad", False)]):
            return [self._named(item, z, check, -1) for z in reached]
        return [self._named(item, output, check, self.class_dim)]

    def _reduction_of(self, item: Any) -> str:
        return getattr(item, "reduction", self.reduction)

    def _named(self, item: Any, output: Any, check: bool, class_dim: int) -> tuple[Tensor, Declaration]:
        name = self._name_of(item)
        if problem := _misfit(name, output, class_dim):
            raise ValueError(f"The model returned {describe(output)}, which does not fit loss={name!r}: {problem}")
        z = output.detach()

        def declare(gradient: Tensor) -> Declared:
            has_weights = any(getattr(item, option, None) is not None for option in ("weight", "pos_weight"))
            if has_weights and name != "empirical":
                raise RuntimeError(f"K-FAC was given {item!r} with weights, and your loop does not call that object.")
            masks = self._reduction_of(item) if self.finds_masks else None
            loss, count = known.named_terms(name, z, gradient, class_dim, masks)
            divisor = _divisor(self._reduction_of(item), count, z)
            if self.empirical or check:
                gradient = unscale(widen(gradient), self.grad_scaler)
                self._check_gradient(name, z, gradient * divisor, check)
            return Declared(loss, divisor, gradient if self.empirical else None)

        return output, declare

    def _check_gradient(self, name: str, z: Tensor, by_term: Tensor, first: bool) -> None:
        if first and name in ("cross_entropy", "nll") and not known.could_be_cross_entropy(z, by_term, self.class_dim):
            raise ValueError(
                f"The model returned {describe(z)}, and its gradient does not fit loss={name!r} with the "
                f"classes on axis {self.class_dim}. Name the loss that you train with, as in loss='mse', or set "
                f"class_dim=. {_ANY_OTHER}"
            )
        is_bounded = name in ("cross_entropy", "binary_cross_entropy")
        if self.empirical and is_bounded and 2 < float(by_term.abs().max()) < torch.inf:
            raise ValueError(
                "estimation_mode='fisher_empirical' reads your own backward pass, whose loss is larger than "
                f"loss={name!r} with reduction={self.reduction!r}. Pass grad_scaler=, or the criterion as loss=."
            )


def only_the_loss(output: Any) -> Tensor | None:
    """The scalar that the model returned, alone or as "loss", in place of predictions."""
    if _logits_in(output) is output and isinstance(output, Mapping):
        output = output.get("loss")
    return output if isinstance(output, Tensor) and output.ndim == 0 and output.is_floating_point() else None


def _logits_in(output: Any) -> Any:
    return output.get("logits", output) if isinstance(output, Mapping) else getattr(output, "logits", output)


def _misfit(name: str, output: Any, class_dim: int) -> str | None:
    if not isinstance(output, Tensor) or not output.is_floating_point():
        return "that needs one floating-point tensor. Pass output_fn= to pick it."
    if output.ndim == 0:
        return "that needs the predictions, not the loss. Give KFAC the module that returns them, or the criterion."
    if name in OVER_CLASSES and (problem := class_axis_problem(output, class_dim)):
        return f"{problem}. Name the loss that you train with, as in loss='mse' or 'binary_cross_entropy'."
    if name == "binary_cross_entropy" and _internals.is_sigmoid(output.grad_fn):
        return "that needs logits, and these come from a sigmoid. Pass loss='bce_on_probabilities'."
    if name == "contrastive" and (output.ndim != 2 or len(output) != output.shape[1]):
        return "that needs a square of scores, with one row and one column for each pair."
    return None


def _divisor(reduction: str, count: float, z: Tensor) -> float:
    return {"mean": count, "sum": 1, "none": 1, "batchmean": z.shape[:1].numel()}[reduction] or 1
