"""The only module of K-FAC that touches the private names of torch's autograd, compiler and parallel wrappers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.nn.parallel import DistributedDataParallel

# Unlike `torch.compiler.disable`, it does not import the compiler.
runs_eagerly = torch._disable_dynamo


def backward_id() -> int:
    """What tells the running backward pass from all others."""
    return torch._C._current_graph_task_id()


def backward_keeps_graph() -> bool:
    """Whether the running backward pass has `retain_graph`."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def after_backward(callback: Callable[[], None]) -> None:
    """Call back when the running backward pass ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def running_node() -> Node:
    """The node whose hook is being called."""
    return torch._C._current_autograd_node()


def next_node_number() -> int:
    """Each thread numbers its nodes in the order in which it makes them."""
    return torch.autograd._get_sequence_nr()


def is_made_since(tensor: Tensor, node_number: int) -> bool:
    """Whether `tensor` was computed after `next_node_number` gave that number."""
    return tensor.grad_fn is not None and tensor.grad_fn._sequence_nr() >= node_number


def base_of(tensor: Tensor) -> Tensor | None:
    """The tensor that this one is a view of."""
    return tensor._base


def leaf_of(node: Any) -> Tensor | None:
    """The tensor whose `.grad` this node writes."""
    return getattr(node, "variable", None)


def is_cast(node: Any) -> bool:
    """Whether `Tensor.to` made this node."""
    return type(node).__name__ == "ToCopyBackward0"


def is_sigmoid(node: Any) -> bool:
    """Whether a sigmoid made this node."""
    return type(node).__name__ == "SigmoidBackward0"


def is_reentrant_checkpoint(node: Any) -> bool:
    """Whether this node runs a backward pass of its own, which `torch.autograd.grad` cannot enter."""
    return type(node).__name__ == "CheckpointFunctionBackward"


def running_ddp() -> DistributedDataParallel | None:
    """The wrapper whose forward pass is running."""
    return DistributedDataParallel._active_ddp_module
