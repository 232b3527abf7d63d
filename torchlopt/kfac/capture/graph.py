"""Calls are kept on the nodes of the autograd graph, so they live exactly as long as a backward pass could."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd.graph import GradientEdge, Node

from torchlopt.kfac.capture import _autograd
from torchlopt.kfac.capture.calls import Call


class Upstream(NamedTuple):
    """What some outputs depend on: the calls at each edge, the `id` of each leaf tensor, and every node."""

    calls: list[tuple[GradientEdge, list[Call]]]
    leaves: set[int]
    nodes: set[Node]


def mark(owner: object, output: Tensor, call: Call) -> None:
    """Keep `call` with the operation that made `output`."""
    base = _autograd.base_of(output)
    # An in-place operation on a view takes the view's node out of the graph, and leaves the base's.
    if base is not None and base.numel() == output.numel() and base.is_contiguous() and output.is_contiguous():
        output = base
    if output.grad_fn is not None and output.numel():
        _marks(output.grad_fn).setdefault(owner, {}).setdefault(output.output_nr, []).append(call)


def forget(owner: object, edges: Iterable[GradientEdge]) -> None:
    """Free the calls at `edges`. A loss that the user keeps would keep their inputs."""
    for edge in edges:
        _marks(edge.node).pop(owner, None)


def find_upstream(owner: object, edges: Iterable[GradientEdge]) -> Upstream:
    """Walk the graph from `edges` to its leaves."""
    waiting = list(dict.fromkeys(edge.node for edge in edges))
    found = Upstream([], set(), set(waiting))
    while waiting:
        node = waiting.pop()
        if _autograd.is_reentrant_checkpoint(node):
            raise RuntimeError(
                "K-FAC cannot measure curvature through reentrant activation checkpointing. "
                "Pass use_reentrant=False to torch.utils.checkpoint."
            )
        if (leaf := _autograd.leaf_of(node)) is not None:
            found.leaves.add(id(leaf))
        found.calls.extend((GradientEdge(node, number), calls) for number, calls in _marks(node).get(owner, {}).items())
        for parent, _ in node.next_functions:
            if parent is not None and parent not in found.nodes:
                found.nodes.add(parent)
                waiting.append(parent)
    return found


def _marks(node: Any) -> dict[object, dict[int, list[Call]]]:
    return node.metadata
