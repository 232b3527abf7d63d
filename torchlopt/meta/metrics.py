"""Metrics, keyed "agg||name", where `agg` says how several values of one name are merged."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Generator, Tensor

from torchlopt._tree import Tree, tree_leaves
from torchlopt.meta.records import Metrics

_AGGREGATIONS = ("mean", "sample", "collect", "none", "tensor")


def merge_metrics(dicts: Sequence[Metrics], key: Generator) -> Metrics:
    """Merge the values under each key.

    `mean` averages all their elements, `sample` draws one, and `collect` joins them. `none` (a scalar)
    and `tensor` (anything) allow only one value.
    """
    grouped: dict[str, list[Any]] = {}
    for metrics in dicts:
        for name, value in metrics.items():
            grouped.setdefault(name, []).append(value)
    return {name: _merged(name, values, key) for name, values in grouped.items()}


def prefixed(metrics: Metrics, prefix: str) -> Metrics:
    """The same metrics, named "agg||prefix/name"."""
    return {name.replace("||", f"||{prefix}/", 1): value for name, value in metrics.items()}


def norm_and_mean_abs(tree: Tree) -> tuple[Tensor, Tensor]:
    """The L2 norm, and the mean absolute value, of all elements."""
    elements = torch.cat([leaf.flatten() for leaf in tree_leaves(tree)])
    return elements.norm(), elements.abs().mean()


def _merged(name: str, values: list[Any], key: Generator) -> Any:
    aggregation, separator, _ = name.partition("||")
    if not separator or aggregation not in _AGGREGATIONS:
        raise ValueError(f"The metric {name!r} must be named 'agg||name', with agg one of {_AGGREGATIONS}.")
    if aggregation in ("none", "tensor"):
        if len(values) != 1 or (aggregation == "none" and torch.as_tensor(values[0]).numel() != 1):
            raise ValueError(f"The metric {name!r} has more than one value. Name it 'mean||...' to average them.")
        return values[0]
    elements = torch.cat([_on_host(value).flatten() for value in values])
    if aggregation == "sample":
        return elements[torch.randint(len(elements), (), generator=key)]
    return elements.mean() if aggregation == "mean" else elements


def _on_host(value: Any) -> Tensor:
    # Moved before it is widened, since some devices have no float64.
    return torch.as_tensor(value.detach().cpu() if isinstance(value, Tensor) else value, dtype=torch.float64)
