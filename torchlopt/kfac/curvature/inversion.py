"""Running the blocks' decompositions: in batches of equal size, shared out among ranks, and retried."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchlopt._distributed import Ranks
from torchlopt.kfac.blocks.base import Decomposition

_BATCH_ELEMENTS = 2**24
# After the first try, in float64: the share of the trace that is added to the diagonal.
_RETRIES = (0.0, 1e-6, 1e-3)


def decompose(wanted: Sequence[Decomposition], ranks: Ranks, precise: bool = False) -> list[list[Tensor] | None]:
    """The results of each decomposition, the same on every rank. None for one that failed every try.

    If `precise`, even the first try is in float64. The results have the matrices' dtype either way.
    """
    owners = _share_out([len(job.matrices) * job.matrices.shape[1] ** 3 for job in wanted], ranks.size)
    batches = defaultdict(list)
    for index, job in enumerate(wanted):
        if owners[index] == ranks.rank:
            batches[job.matrices.shape, job.matrices.dtype, job.matrices.device, job.shift is None].append(index)
    results: dict[int, list[Tensor]] = {}
    for (shape, *_), indices in batches.items():
        limit = max(1, _BATCH_ELEMENTS // shape.numel())
        for start in range(0, len(indices), limit):
            batch = indices[start : start + limit]
            results.update(zip(batch, _run_batch([wanted[index] for index in batch], precise), strict=True))
    for index, job in enumerate(wanted):
        if index not in results:
            results[index] = _failed(job.matrices, job.shift)
    for source in range(ranks.size):
        ranks.broadcast_([t for index, owner in enumerate(owners) if owner == source for t in results[index]], source)
    ordered = [results[index] for index in range(len(wanted))]
    are_finite = _are_finite([found[:1] for found in ordered])
    return [found if is_finite else None for found, is_finite in zip(ordered, are_finite, strict=True)]


def inverse_or_nan(matrices: Tensor) -> Tensor:
    """The inverses of symmetric matrices, with NaN for those that are not positive definite. It waits for nothing."""
    # LAPACK wants them by columns.
    roots, errors = torch.linalg.cholesky_ex(matrices.mT)
    roots.diagonal(dim1=1, dim2=2).masked_fill_(errors[:, None] != 0, torch.nan)
    if roots.is_cpu:
        return torch.cholesky_inverse(roots).mT
    # On a GPU `cholesky_inverse` takes the matrices one by one, and reads their errors.
    identity = roots.new_ones(roots.shape[-1]).diag()
    halves = torch.linalg.solve_triangular(roots, identity, upper=False)
    return halves.mT @ halves


def _share_out(costs: Sequence[int], count: int) -> list[int]:
    """The rank for each job: the largest first, each to the rank with least to do."""
    owners, loads = [0] * len(costs), [0] * count
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        owners[index] = loads.index(min(loads))
        loads[owners[index]] += costs[index]
    return owners


def _run_batch(jobs: Sequence[Decomposition], precise: bool) -> list[list[Tensor]]:
    shifts = [job.shift for job in jobs if job.shift is not None]
    matrices, shift = torch.cat([job.matrices for job in jobs]), torch.cat(shifts) if shifts else None
    if precise:
        matrices, shift = in_float64(matrices), None if shift is None else in_float64(shift)
    stacked = _attempt(matrices, shift, 0.0)
    results, firsts = [], [list(parts) for parts in zip(*(tensor.chunk(len(jobs)) for tensor in stacked), strict=True)]
    for job, first, is_finite in zip(jobs, firsts, _are_finite(firsts), strict=True):
        found = first if is_finite else _retried(job)
        # Each gets its own storage and plain strides, as it has after a resume: products depend on both.
        results.append([job.matrices.new_empty(tensor.shape).copy_(tensor.to(job.matrices.dtype)) for tensor in found])
    return results


def _retried(job: Decomposition) -> list[Tensor]:
    for jitter in _RETRIES:
        found = _attempt(in_float64(job.matrices), None if job.shift is None else in_float64(job.shift), jitter)
        if _are_finite([found])[0]:
            return found
    return _failed(job.matrices, job.shift)


def _are_finite(results: Sequence[Sequence[Tensor]]) -> list[bool]:
    """For each result, in one read."""
    sums: list[Any] = [sum(tensor.sum() for tensor in found) for found in results]
    return torch.stack([each.to(sums[0]) for each in sums]).isfinite().cpu().tolist() if sums else []


def in_float64(tensor: Tensor) -> Tensor:
    """A copy. Apple's GPUs, and some others, have no float64."""
    return (tensor if tensor.is_cuda else tensor.cpu()).to(torch.float64, copy=True)


def _attempt(matrices: Tensor, shift: Tensor | None, jitter: float) -> list[Tensor]:
    """Overwrites `matrices`. A failure gives NaN."""
    diagonal = matrices.diagonal(dim1=1, dim2=2)
    trace = diagonal.sum(1, keepdim=True)
    try:
        if shift is None:
            diagonal.add_(jitter * trace)
            values, vectors = torch.linalg.eigh(matrices)
            return [(values - jitter * trace).clamp_min(0), vectors]
        # Damping below the factor's own rounding errors would be no damping.
        diagonal.add_(torch.maximum(shift[:, None], max(jitter, torch.finfo(matrices.dtype).eps) * trace))
        return [inverse_or_nan(matrices)]
    except torch.linalg.LinAlgError:
        return _failed(matrices, shift)


def _failed(matrices: Tensor, shift: Tensor | None) -> list[Tensor]:
    shapes = [matrices.shape[:2], matrices.shape] if shift is None else [matrices.shape]
    return [matrices.new_full(shape, torch.nan) for shape in shapes]
