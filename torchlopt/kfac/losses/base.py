"""Losses as K-FAC sees them: a sum of terms c * l(z, y), each with a Hessian S S^T in its outputs z."""

import math
from abc import ABC, abstractmethod

import torch
from torch import Generator, Tensor


class Loss(ABC):
    """A loss on some of a model's outputs. It declares curvature, and computes no value.

    To declare your own, write `multiply_ggn_factor` and pass an instance to `register_loss`. That serves the
    modes `*_exact` and `*_curvature_prop`. Each method is given the outputs z in float32 or wider.

    Args:
        outputs: z, with examples along the first axis.
        targets: y. Only the mode `fisher_empirical` reads them.
        weight: Multiplies the terms. A tensor must broadcast to `outputs`, and be equal within each term.
    """

    def __init__(self, outputs: Tensor, targets: Tensor | None = None, weight: Tensor | float = 1.0) -> None:
        if not isinstance(outputs, Tensor) or not outputs.is_floating_point():
            raise ValueError(f"{type(self).__name__} needs a floating-point tensor, got {describe(outputs)}.")
        if isinstance(weight, Tensor):
            _check_broadcasts("weight or mask", weight, outputs)
            weight = weight.detach()
        elif not 0 <= weight < math.inf:
            raise ValueError(f"A loss's weight must be a finite number of 0 or more, got {weight!r}.")
        self.outputs, self.weight = outputs, weight
        self.targets = None if targets is None else targets.detach()

    @abstractmethod
    def multiply_ggn_factor(self, z: Tensor, vectors: Tensor) -> Tensor:
        """S @ vector for each term, where S S^T is the Hessian of l in z. `vectors` is shaped like z."""

    def multiply_fisher_factor(self, z: Tensor, vectors: Tensor) -> Tensor:
        """The same for the Fisher matrix of the distribution that l is the negative log of. By default the GGN's."""
        return self.multiply_ggn_factor(z, vectors)

    def gradient(self, z: Tensor, targets: Tensor) -> Tensor:
        """dl/dz for each term, for the modes `fisher_empirical` and `fisher_gradients`."""
        raise self._lacks("gradient(self, z, targets)")

    def sample(self, z: Tensor, key: Generator) -> Tensor:
        """Targets drawn from the model's own distribution, for the mode `fisher_gradients`."""
        raise self._lacks("sample(self, z, key)")

    def _term_size(self) -> int:
        return 1

    def _lacks(self, signature: str) -> TypeError:
        return TypeError(
            f"{type(self).__name__} does not define {signature}, which this estimation mode needs. "
            "Add that method, or pass estimation_mode='ggn_curvature_prop'."
        )


class SoftmaxCrossEntropy(Loss):
    """One term for each row of logits along `class_dim`. Targets are class numbers or probabilities."""

    def __init__(
        self, logits: Tensor, targets: Tensor | None = None, weight: Tensor | float = 1.0, class_dim: int = -1
    ) -> None:
        super().__init__(logits, targets, weight)
        if problem := class_axis_problem(logits, class_dim):
            raise ValueError(f"Softmax cross-entropy does not fit {describe(logits)}: {problem}.")
        self._dim = class_dim % logits.ndim
        if targets is not None and targets.shape not in (logits.shape, logits.select(self._dim, 0).shape):
            raise ValueError(
                f"Targets of shape {tuple(targets.shape)} do not fit logits of shape {tuple(logits.shape)}. "
                "Give one class number for each row of logits, or probabilities shaped like the logits."
            )

    def multiply_ggn_factor(self, z: Tensor, vectors: Tensor) -> Tensor:
        p = self._softmax(z)
        scaled = p.sqrt() * vectors
        return scaled - p * scaled.sum(self._dim, keepdim=True)

    def gradient(self, z: Tensor, targets: Tensor) -> Tensor:
        p = self._softmax(z)
        if targets.shape == z.shape:
            return p.sub_(targets.to(p))
        # An ignored row has any label, and weight 0.
        labels = targets.long().clamp(0, z.shape[self._dim] - 1).unsqueeze(self._dim)
        return p.scatter_add_(self._dim, labels, p.new_full(labels.shape, -1))

    def sample(self, z: Tensor, key: Generator) -> Tensor:
        # torch.multinomial raises on NaN, and draws a number for every class.
        cumulative = z.movedim(self._dim, -1).softmax(-1).cumsum_(-1).contiguous()
        total = cumulative[..., -1:]
        return torch.searchsorted(cumulative, _uniform_like(total, key) * total, right=True).squeeze(-1)

    def _term_size(self) -> int:
        return self.outputs.shape[self._dim]

    def _softmax(self, z: Tensor) -> Tensor:
        """In the layout of z. torch would transpose a copy of logits whose classes lie last only in memory."""
        moved = z.movedim(self._dim, -1)
        return moved.softmax(-1).movedim(-1, self._dim) if moved.is_contiguous() else z.softmax(self._dim)


class _Elementwise(Loss):
    def __init__(self, outputs: Tensor, targets: Tensor | None = None, weight: Tensor | float = 1.0) -> None:
        super().__init__(outputs, targets, weight)
        if targets is not None:
            _check_broadcasts("targets", targets, outputs)


class SigmoidCrossEntropy(_Elementwise):
    """One term for each logit."""

    def multiply_ggn_factor(self, z: Tensor, vectors: Tensor) -> Tensor:
        return (z.sigmoid() * (-z).sigmoid()).sqrt() * vectors

    def gradient(self, z: Tensor, targets: Tensor) -> Tensor:
        return z.sigmoid().sub_(targets.to(z))

    def sample(self, z: Tensor, key: Generator) -> Tensor:
        return _uniform_like(z, key).lt_(z.sigmoid())


class SquaredError(_Elementwise):
    """One term (z - y)**2 for each element."""

    def multiply_ggn_factor(self, z: Tensor, vectors: Tensor) -> Tensor:
        return math.sqrt(2) * vectors

    def gradient(self, z: Tensor, targets: Tensor) -> Tensor:
        return 2 * (z - targets.to(z))

    def sample(self, z: Tensor, key: Generator) -> Tensor:
        return z + math.sqrt(0.5) * torch.randn(z.shape, generator=key, dtype=z.dtype, device=key.device).to(z.device)


class ProbabilityCrossEntropy(_Elementwise):
    """One term for each probability. Its curvature is that of the logit behind it."""

    def multiply_ggn_factor(self, z: Tensor, vectors: Tensor) -> Tensor:
        return self._variance(z).rsqrt() * vectors

    def gradient(self, z: Tensor, targets: Tensor) -> Tensor:
        return (z - targets.to(z)) / self._variance(z)

    def sample(self, z: Tensor, key: Generator) -> Tensor:
        return _uniform_like(z, key).lt_(z)

    def _variance(self, z: Tensor) -> Tensor:
        # torch's own gradient has this floor.
        return (z * (1 - z)).clamp_min(1e-12)


class RobustError(_Elementwise):
    """Huber's loss or L1, with the curvature 1 of the former's quadratic part.

    Given which terms are in that part, the GGN is Huber's own, with no curvature for the rest.
    """

    def __init__(
        self, outputs: Tensor, targets: None, weight: Tensor | float, is_quadratic: Tensor | None = None
    ) -> None:
        super().__init__(outputs, targets, weight)
        self._is_quadratic = is_quadratic

    def multiply_ggn_factor(self, z: Tensor, vectors: Tensor) -> Tensor:
        return vectors if self._is_quadratic is None else vectors * self._is_quadratic

    def multiply_fisher_factor(self, z: Tensor, vectors: Tensor) -> Tensor:
        return vectors

    def gradient(self, z: Tensor, targets: Tensor) -> Tensor:
        return (z - targets.to(z)).sign()

    def sample(self, z: Tensor, key: Generator) -> Tensor:
        return torch.where(_uniform_like(z, key) < 0.5, -math.inf, math.inf)


class Opaque(Loss):
    """Any loss, with a term for each example. It serves `fisher_empirical` alone, which reads the true gradient."""

    def multiply_ggn_factor(self, z: Tensor, vectors: Tensor) -> Tensor:
        raise ValueError("An adaptive step needs the loss's own curvature, which loss='empirical' lacks. Pass lr.")

    def _term_size(self) -> int:
        return self.outputs.shape[1:].numel() or 1


def class_axis_problem(logits: Tensor, class_dim: int) -> str | None:
    """Why `logits` cannot hold classes along `class_dim`, or None if they can."""
    if logits.ndim < 2:
        return "it needs an axis of examples and one of classes"
    if not -logits.ndim <= class_dim < logits.ndim:
        return f"there is no axis class_dim={class_dim}"
    return "a softmax over one class is constant" if logits.shape[class_dim] < 2 else None


def describe(value: object) -> str:
    """How messages name a model's output."""
    if isinstance(value, Tensor):
        return f"a {value.dtype} tensor of shape {tuple(value.shape)}"
    return f"a {type(value).__name__}" + (f" of {len(value)}" if isinstance(value, tuple | list | dict) else "")


def _uniform_like(tensor: Tensor, key: Generator) -> Tensor:
    return torch.rand(tensor.shape, generator=key, dtype=tensor.dtype, device=key.device).to(tensor.device)


def _check_broadcasts(name: str, value: Tensor, outputs: Tensor) -> None:
    sizes = zip(reversed(value.shape), reversed(outputs.shape), strict=False)
    if value.ndim > outputs.ndim or any(size not in (1, full) for size, full in sizes):
        raise ValueError(
            f"A loss's {name} of shape {tuple(value.shape)} cannot be broadcast to its outputs, "
            f"of shape {tuple(outputs.shape)}."
        )
