"""Recording a function of tensors once, and replaying its operations without the Python around them.

On the small problems of meta-training, `vmap`, autograd and `nn.Module` cost more than the arithmetic.
A recording is a flat list of ATen calls. It needs no compiler, and takes a fraction of a second to make.
"""

import pickle
import random
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchlopt._tree import Tree, tree_flatten

_MAX_RECORDINGS = 8


class _NotReplayableError(Exception):
    """The message says why."""


class Replayed:
    """`function`, replayed where that is known to be the same, and called where it is not.

    It must take and return pytrees of tensors, and leave its arguments as they are. The results have
    no autograd graph. It may draw from the global generators, and a replay then draws afresh.
    """

    # Defaults for objects that were pickled without them.
    _name, _has_warned = "a function", False

    def __init__(self, function: Callable[..., Tree], name: str = _name) -> None:
        self.function, self._name = function, name
        self._recordings: dict[Any, Callable[..., Tree] | None] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_recordings": {}}

    def recording_for(self, *arguments: Tree) -> Callable[[], Tree] | None:
        """The call on these arguments as a replay, or None if the function must be run itself."""
        leaves, spec = tree_flatten(arguments)
        signature = spec, *[(x.shape, x.stride(), x.dtype, x.device) if isinstance(x, Tensor) else x for x in leaves]
        recording = self._recordings.get(signature, False)
        if recording is False:
            # Shapes that keep changing would spend more on recording than replays save.
            if len(self._recordings) == _MAX_RECORDINGS:
                self._warn(f"its arguments have had more than {_MAX_RECORDINGS} different shapes")
                return None
            try:
                recording = _record(lambda *xs: self.function(*spec.unflatten(xs)), leaves)
            except _NotReplayableError as cause:
                recording = None
                self._warn(str(cause))
            self._recordings[signature] = recording
        return None if recording is None else lambda: recording(*leaves)  # type: ignore[operator]

    def _warn(self, cause: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"Cannot replay {self._name}, so it runs as Python, which gives the same result more slowly. "
                f"The cause: {cause}. replay=False (episodes.replay=false) skips the attempt and this warning.",
                RuntimeWarning,
                stacklevel=3,
            )


def _record(function: Callable[..., Tree], leaves: list[Any]) -> Callable[..., Tree]:
    """Trace twice. A function that reads Python's own state, such as a counter, shows it by differing."""
    from torch.fx.experimental.proxy_tensor import make_fx

    specs = []

    def flat(*arguments: Any) -> list[Any]:
        results, spec = tree_flatten(function(*arguments))
        specs.append(spec)
        return results

    # Fresh views, since the tracer would take one tensor passed twice for one argument.
    examples = [leaf.detach() if isinstance(leaf, Tensor) else leaf for leaf in leaves]
    before = _python_randomness()
    try:
        with torch.random.fork_rng([]), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            first, second = (make_fx(flat)(*examples) for _ in range(2))
    except Exception as error:
        # Whatever cannot be traced runs eagerly, and a real fault is raised there.
        first_line = str(error).partition("\n")[0][:200]
        raise _NotReplayableError(f"tracing it raised {type(error).__name__}: {first_line}") from None
    if before != _python_randomness():
        raise _NotReplayableError("it draws from Python's or NumPy's random numbers")
    if first.code != second.code or not _same_constants(first, second):
        raise _NotReplayableError("two traces of it differ, or it holds a generator or a tensor that is not dense")
    _join_views(first.graph)
    first.graph.eliminate_dead_code(lambda node: node.is_impure())
    first.recompile()
    forward, spec = first.forward, specs[0]
    return lambda *arguments: spec.unflatten(forward(*arguments))


def _python_randomness() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))


def _same_constants(first: torch.fx.GraphModule, second: torch.fx.GraphModule) -> bool:
    """Whether all that the graphs hold is equal tensors. A generator would be held in the state of this call."""
    for node in first.graph.nodes:
        if node.op == "get_attr":
            a, b = getattr(first, node.target), getattr(second, node.target)
            if not isinstance(a, Tensor) or a.is_meta or a.layout != torch.strided or not torch.equal(a, b):
                return False
    return True


def _join_views(graph: torch.fx.Graph) -> None:
    """`vmap` and autograd leave chains of reshapes, each a call. Drop those that another one overrides."""
    if any(torch.Tag.inplace_view in getattr(node.target, "tags", ()) for node in graph.nodes):
        # Such an operation changes a tensor's shape, so a view and its source are no longer interchangeable.
        return
    aten = torch.ops.aten
    reshapes = (aten.view.default, aten._unsafe_view.default)
    for node in list(graph.nodes):
        if node.target not in (*reshapes, aten.expand.default, aten.detach.default):
            continue
        source = node.args[0]
        if node.target in reshapes and source.target in reshapes and source.args[0].meta["val"].is_contiguous():
            source = source.args[0]
            node.update_arg(0, source)
        if "val" in source.meta and source.meta["val"].shape == node.meta["val"].shape:
            node.replace_all_uses_with(source)
