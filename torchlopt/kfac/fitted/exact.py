"""`exact_curvature`: products with a loss's Gauss-Newton matrix or Hessian on a data set. No matrix is formed."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from torchlopt import _internals
from torchlopt._checks import check_count, check_not_negative, check_positive
from torchlopt._distributed import Ranks, check_group, is_sharded, ranks_of
from torchlopt._precision import full_precision_products, no_autocast, working_dtype
from torchlopt.kfac.capture.recording import LayerRecorder
from torchlopt.kfac.curvature.linearisation import TWICE_DIFFERENTIABLE, Linearisation, second_derivative
from torchlopt.kfac.fitted.matrix import FittedCurvature
from torchlopt.kfac.fitted.passes import NO_BATCHES, Batch, evaluating, parts_of, unwrapped
from torchlopt.kfac.fitted.vectors import Vector, check_vector, conjugate_gradients
from torchlopt.kfac.losses.criteria import Objective, only_the_loss
from torchlopt.kfac.losses.probes import Terms

_KINDS = ("ggn", "hessian")


def exact_curvature(
    model: nn.Module,
    batches: Iterable[Any],
    loss: Any = "cross_entropy",
    kind: str = "ggn",
    *,
    reduction: str = "mean",
    class_dim: int = -1,
    output_fn: Callable[[Any], Any] | None = None,
    multi_device: bool | None = None,
    process_group: Any = None,
) -> "ExactCurvature":
    """The curvature of the loss over all examples of `batches`, for the parameters that require a gradient.

    Each product passes over the batches, with the model's present weights, in evaluation mode.

    Args:
        model: The module whose output the loss reads.
        batches: As for `fit_curvature`, and so are `multi_device` and `process_group`. They must be the same
            examples in every pass. An iterator is read once, and kept.
        loss: As for `KFAC`, and so are `reduction`, `class_dim` and `output_fn`. The Hessian takes any criterion
            module, or a model that returns any loss.
        kind: "ggn", the generalised Gauss-Newton matrix, which K-FAC approximates; or "hessian".
    """
    if kind not in _KINDS:
        raise ValueError(f"kind must be one of {_KINDS}, got {kind!r}.")
    check_group(multi_device, process_group)
    objective = Objective(loss, reduction, class_dim, output_fn, None, empirical=kind == "hessian")
    batches = list(batches) if isinstance(batches, Iterator) else batches
    model, ranks = unwrapped(model, "exact_curvature"), ranks_of(multi_device, process_group)
    return ExactCurvature(model, batches, objective, kind, ranks)


class ExactCurvature:
    """The matrix C that `exact_curvature` returns. Vectors are as for `FittedCurvature`.

    Attributes:
        residuals: After each iteration of the last solve that converged, the residual's norm over the vector's.
    """

    def __init__(self, model: nn.Module, batches: Iterable[Any], objective: Objective, kind: str, ranks: Ranks) -> None:
        self._model, self._batches, self._objective, self._kind, self._ranks = model, batches, objective, kind, ranks
        named = model.named_parameters()
        self._params = {name.replace("_orig_mod.", ""): param for name, param in named if param.requires_grad}
        if any(map(is_sharded, self._params.values())):
            raise ValueError("The model is sharded, and the curvature needs whole parameters. Use a plain copy of it.")
        self.residuals: list[float] = []

    def multiply(self, vector: Mapping[str, Tensor], damping: float = 0.0) -> dict[str, Tensor]:
        """`(C + damping * I) @ vector`."""
        check_not_negative("damping", damping)
        vector, device = self._checked(vector), next(iter(self._params.values())).device
        with evaluating(self._model), torch.enable_grad(), no_autocast(device), full_precision_products(device):
            # A vector that was made under inference_mode cannot enter a backward pass.
            vector = {name: each.clone() for name, each in vector.items()}
            total = {name: torch.zeros_like(each) for name, each in vector.items()}
            weights = next(iter(vector.values())).new_zeros(())
            for batch in (part for each in self._batches for part in parts_of(each, device)):
                product, weight = self._of_batch(batch, vector)
                weights += weight
                for name, each in product.items():
                    total[name].add_(each, alpha=weight)
            self._ranks.sum_([weights, *total.values()])
        if not weights:
            raise ValueError(NO_BATCHES)
        if not all(each.isfinite().all() for each in total.values()):
            raise ValueError("The curvature is not finite. Check the batches and the model for NaN and infinities.")
        divisor = 1.0 if self._objective.adds_up else float(weights)
        return {name: each.div_(divisor).add_(vector[name], alpha=damping) for name, each in total.items()}

    def solve(
        self,
        vector: Mapping[str, Tensor],
        damping: float = 0.0,
        preconditioner: FittedCurvature | None = None,
        tolerance: float = 1e-4,
        max_iterations: int = 250,
    ) -> dict[str, Tensor]:
        """`(C + damping * I)**-1 @ vector`, by conjugate gradients. Each iteration is one product.

        Args:
            preconditioner: A fitted curvature of the same loss. The better it is, the fewer iterations it takes.
            tolerance: The largest norm of the residual, relative to the vector's.

        Raises:
            torch.linalg.LinAlgError: If it does not converge, or the matrix is not positive definite. The message
                gives the residual.
        """
        check_not_negative("damping", damping)
        check_positive("tolerance", tolerance)
        check_count("max_iterations", max_iterations)
        if not isinstance(preconditioner, FittedCurvature | None):
            raise TypeError(f"preconditioner must come from fit_curvature, got a {type(preconditioner).__name__}.")
        solution, self.residuals = conjugate_gradients(
            lambda each: self.multiply(each, damping),
            lambda each: each if preconditioner is None else preconditioner.multiply(each, damping, power=-1),
            self._checked(vector),
            tolerance,
            max_iterations,
        )
        return solution

    def _checked(self, vector: Mapping[str, Tensor]) -> Vector:
        check_vector(vector, {name: tuple(param.shape) for name, param in self._params.items()})
        if broken := [name for name, each in vector.items() if not each.isfinite().all()]:
            raise ValueError(f"The vector's entry {broken[0]!r} is not finite.")
        return {name: vector[name].detach().to(p.device, working_dtype(p)) for name, p in self._params.items()}

    def _of_batch(self, batch: Batch, vector: Vector) -> tuple[Vector, float]:
        """The product with the curvature of this batch's loss, and that loss's weight among the batches."""
        objective = self._objective
        with TWICE_DIFFERENTIABLE, _internals.no_fused_recurrent_kernels(), LayerRecorder(self, {}) as recorder:
            output = batch.output_of(self._model)
            if self._kind == "hessian" and not recorder.loss_calls and (own := only_the_loss(output)) is not None:
                return self._hessian_product(own, vector), 1 if objective.adds_up else batch.size
            found = objective.of_batch(output, batch.y, recorder.loss_calls, recorder.losses, batch.size)
        terms = [Terms.of(each.loss, 1 / each.divisor, get_gradient_edge(z)) for z, each in found]
        # A batch whose labels are all ignored has no terms.
        if not any(each.total_weight() for each in terms):
            return {}, 0
        if self._kind == "ggn":
            return Linearisation(terms, self._params, "ggn_exact").multiply(vector), found[0][1].divisor
        if recorder.losses:
            raise ValueError("The Hessian needs the loss's value, which a registered loss lacks. Pass its criterion.")
        return self._hessian_product(objective.value_of_batch(output, batch.y), vector), found[0][1].divisor

    def _hessian_product(self, loss: Tensor, vector: Vector) -> Vector:
        params = list(self._params.values())
        grads = dict(
            zip(self._params, torch.autograd.grad(loss, params, create_graph=True, allow_unused=True), strict=True)
        )
        return dict(zip(self._params, second_derivative(grads, params, vector), strict=True))
