"""Vectors in a model's parameter space: dicts keyed as `named_parameters()`."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

Vector = dict[str, Tensor]


def check_vector(vector: Mapping[str, Tensor], shapes: Mapping[str, tuple[int, ...]]) -> None:
    """It has one entry of each of these shapes, and no other."""
    if not isinstance(vector, Mapping):
        raise TypeError(f"The vector must be a dict keyed as named_parameters(), got a {type(vector).__name__}.")
    for name, shape in shapes.items():
        if name not in vector:
            raise ValueError(f"The vector has no entry {name!r}. Give one for each parameter, with zeros for none.")
        if (found := tuple(vector[name].shape) if isinstance(vector[name], Tensor) else vector[name]) != shape:
            raise ValueError(f"The vector's entry {name!r} must be a tensor of shape {shape}, got {found}.")
    if unknown := [name for name in vector if name not in shapes]:
        raise ValueError(f"The vector's entry {unknown[0]!r} is no parameter of this curvature. Leave frozen ones out.")


def conjugate_gradients(
    multiply: Callable[[Vector], Vector],
    precondition: Callable[[Vector], Vector],
    target: Vector,
    tolerance: float,
    most: int,
) -> tuple[Vector, list[float]]:
    """The x whose product is `target`, and the residual's norm over the target's after each iteration."""
    solution, residuals = {name: torch.zeros_like(each) for name, each in target.items()}, list[float]()
    if not (size := _typical_entry(target)):
        return solution, residuals
    # At a scale of 1, no square overflows or vanishes.
    residual = target = {name: each / size for name, each in target.items()}
    direction, previous, norm = solution, torch.inf, _dot(target, target) ** 0.5
    for _ in range(most):
        overlap = _dot(residual, preconditioned := precondition(residual))
        direction = _added(preconditioned, direction, overlap / previous)
        if not (curvature := _dot(direction, product := multiply(direction))) > 0:
            raise torch.linalg.LinAlgError(
                f"The damped curvature is not positive definite, so the solve stopped with a relative residual of "
                f"{[1, *residuals][-1]:.3g}. Raise damping. A Hessian needs more than its most negative eigenvalue."
            )
        solution = _added(solution, direction, overlap / curvature)
        residual, previous = _added(residual, product, -overlap / curvature), overlap
        if _dot(residual, residual) ** 0.5 <= tolerance * norm:
            # Rounding carries the running residual away from the true one. If that is too large, start again from it.
            residual, previous = _added(target, multiply(solution), -1), torch.inf
        residuals.append(_dot(residual, residual) ** 0.5 / norm)
        if residuals[-1] <= tolerance:
            return {name: each * size for name, each in solution.items()}, residuals
    raise torch.linalg.LinAlgError(
        f"The solve did not converge: after {most} iterations its relative residual is {residuals[-1]:.3g}, and the "
        f"tolerance is {tolerance:g}. Raise damping, tolerance or max_iterations, or pass a preconditioner. "
        "The batches must be the same in every pass."
    )


def _added(first: Vector, second: Vector, factor: float) -> Vector:
    return {name: first[name].to(each).add(each, alpha=factor) for name, each in second.items()}


def _dot(first: Vector, second: Vector) -> float:
    return float(_stacked([(each * second[name].to(each)).sum() for name, each in first.items()]).sum())


def _typical_entry(vector: Vector) -> float:
    return float(_stacked([each.abs().sum() / max(each.numel(), 1) for each in vector.values()]).max())


def _stacked(numbers: list[Tensor]) -> Tensor:
    return torch.stack([each.to(numbers[0]) for each in numbers])
