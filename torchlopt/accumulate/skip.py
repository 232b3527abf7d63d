"""Rules that tell `MultiSteps` to pass over a micro-batch. Each returns its verdict and a report."""

import torch
from torch import Tensor

from torchlopt._checks import check_positive
from torchlopt._tree import Tree, tree_leaves
from torchlopt.transform.regularise import squared_norm


def skip_not_finite(updates: Tree, gradient_step: Tensor, params: Tree) -> tuple[Tensor, dict[str, Tensor]]:
    """Skip if any element is NaN or infinite."""
    counts = [(~leaf.isfinite()).sum().to(gradient_step.device) for leaf in tree_leaves(updates)]
    total = sum(counts, torch.zeros_like(gradient_step, dtype=torch.int64))
    return total > 0, {"should_skip": total > 0, "num_not_finite": total}


def skip_large_updates(
    updates: Tree, gradient_step: Tensor, params: Tree, max_squared_norm: float
) -> tuple[Tensor, dict[str, Tensor]]:
    """Skip unless the sum of all squares is below `max_squared_norm`. Bind that with `functools.partial`."""
    check_positive("max_squared_norm", max_squared_norm)
    norm_squared = squared_norm(updates)
    # Negated, so that NaN skips too.
    should_skip = ~(norm_squared < max_squared_norm)
    return should_skip, {"should_skip": should_skip, "norm_squared": norm_squared}
