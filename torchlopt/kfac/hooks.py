"""`ModelHooks`: a forward pass is recorded, and counts once the user's backward pass reaches it."""

import functools
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from torchlopt import _internals
from torchlopt._tree import tree_leaves
from torchlopt.kfac.capture.compiled import CompilerPause, Hook, Switch
from torchlopt.kfac.capture.graph import forget
from torchlopt.kfac.capture.recording import LayerRecorder
from torchlopt.kfac.collector import Collector
from torchlopt.kfac.curvature.estimator import CurvatureEstimator
from torchlopt.kfac.curvature.linearisation import Linearisation
from torchlopt.kfac.curvature.model import DATA_PARALLEL
from torchlopt.kfac.losses.base import Loss
from torchlopt.kfac.losses.criteria import Declaration, Declared
from torchlopt.kfac.losses.probes import Terms

DERIVATIVES = (
    "The model's output is being differentiated with create_graph=True, as in a physics-informed network. K-FAC sees "
    "the curvature of a loss on the output itself, not on its derivatives. Give KFAC a module that takes the "
    "derivatives in its forward and returns the residuals, with loss='mse'."
)


class ModelHooks:
    """Hooks the collector's model and criteria, until `remove` or its own end.

    Attributes:
        switch: Its owner turns it off while no pass is wanted.
    """

    def __init__(self, collector: Collector) -> None:
        self._collector, self._objective, model = collector, collector.objective, collector.model
        # By thread: another may evaluate the model meanwhile.
        self._open: dict[int, tuple[LayerRecorder, CompilerPause, nn.Module]] = {}
        # The id of the user's running backward pass, and what measures it.
        self._backward: tuple[int, CurvatureEstimator] | None = None
        self._criterion_calls, self._paused, self._has_warned = 0, False, False
        self.switch = switch = Switch()
        hooked = [model, *_network_in(model)]
        handles = [
            *(each.register_forward_pre_hook(Hook(self._before_model, switch)) for each in hooked),
            *(each.register_forward_hook(Hook(self._after_model, switch), always_call=True) for each in hooked),
            *(
                c.register_forward_hook(Hook(self._after_criterion, switch), with_kwargs=True)
                for c in self._objective.criteria
            ),
        ]
        self.remove = weakref.finalize(self, _remove, handles, switch)

    def close(self) -> None:
        """End this thread's recording. One is still open if the model calls itself, or after a KeyboardInterrupt."""
        if (found := self._open.pop(threading.get_ident(), None)) is not None:
            found[0].__exit__(None, None, None)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Record nothing in here."""
        self._paused = True
        try:
            yield
        finally:
            self._paused = False

    def _to_record(self) -> Mapping[str, Tensor] | None:
        is_training = torch.is_grad_enabled() and not (self._paused or _internals.is_probing())
        return self._collector.to_record() if is_training else None

    def _is_inside_another(self, module: nn.Module) -> bool:
        found = self._open.get(threading.get_ident())
        return found is not None and found[2] is self._collector.model is not module

    def _before_model(self, model: nn.Module, _: Any) -> Callable[[], None] | None:
        if _internals.is_replica(model) and torch.is_grad_enabled():
            raise RuntimeError(DATA_PARALLEL)
        if self._is_inside_another(model):
            return None
        self.close()
        if (ddp := _internals.running_ddp(self._collector.model)) is not None:
            self._collector.ddp = [ddp.process_group]
        if (params := self._to_record()) is None:
            return None
        pause = CompilerPause(model, self.switch)
        self._open[threading.get_ident()] = LayerRecorder(self, params, model).__enter__(), pause, model
        return pause.begin

    def _after_model(self, model: nn.Module, args: Any, output: Any) -> Callable[[], None] | None:
        if threading.get_ident() not in self._open or self._is_inside_another(model):
            return None
        recorder, pause, _ = self._open[threading.get_ident()]
        found: list[tuple[Tensor, Declaration]] = []
        first_new_node = _internals.next_node_number()
        try:
            # The output is None if the forward pass raised.
            if output is not None and not recorder.losses:
                # A criterion reports for itself, and the output stands in only if it is never called.
                with suppress(*[ValueError] * bool(self._objective.criteria)):
                    is_first = self._collector.is_first()
                    found = self._objective.of_output(output, is_first, recorder.loss_calls, _batch_size(args))
            found += [(loss.outputs, _registered(loss)) for loss in recorder.losses]
        finally:
            self.close()
        if any(_internals.is_made_since(z, first_new_node) for z, _ in found):
            raise ValueError(
                "KFAC's output_fn or loss function computed a new tensor, which your loss does not read. It may only "
                "pick from the model's output: do the slicing in the model, or pass the criterion as loss=."
            )
        for z, declare in found:
            self._await_backward(z, declare, self._criterion_calls)
        return pause.end

    def _after_criterion(self, criterion: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], _: Any) -> None:
        if self._to_record() is not None:
            z, target = [*args, *(kwargs[name] for name in ("input", "target") if name in kwargs)][:2]
            self._criterion_calls += 1
            self._await_backward(z, self._objective.of_criterion(criterion, z, target), None)

    def _await_backward(self, z: Tensor, declare: Declaration, criterion_calls: int | None) -> None:
        if z.grad_fn is None:
            return
        edge = get_gradient_edge(z)
        node, number = edge.node, edge.output_nr
        # Accelerate returns a float32 copy of the logits, which a loss inside the model does not pass through.
        if _internals.is_cast(node) and _internals.leaf_of(node.next_functions[0][0]) is None:
            node, number = node.next_functions[0]  # type: ignore[assignment]
        # The hook must not hold its node: Python cannot collect a cycle through the graph.
        waiting = [declare]

        def reached(gradients: Sequence[Tensor | None]) -> None:
            # Probes reach this hook too, also those of another optimizer on the same model.
            if waiting and not _internals.is_probing() and (gradient := gradients[number]) is not None:
                declare = waiting.pop()
                if torch.is_grad_enabled() and not self._has_warned:
                    self._has_warned = True
                    warnings.warn(DERIVATIVES, stacklevel=2)
                if criterion_calls in (None, self._criterion_calls):
                    self._measure(GradientEdge(_internals.running_node(), number), declare, gradient.detach())

        node.register_prehook(reached)

    @_internals.runs_eagerly
    def _measure(self, edge: GradientEdge, declare: Declaration, gradient: Tensor) -> None:
        if self._collector.to_record() is None:
            return
        with _internals.probing():
            declared = declare(gradient)
        if self._backward is None or self._backward[0] != _internals.backward_id():
            self._backward = _internals.backward_id(), (new := self._collector.begin_backward(self, declared.divisor))
            _internals.after_backward(functools.partial(self._finish, new, _internals.backward_keeps_graph()))
        estimator, method = self._backward[1], self._collector.method
        with _internals.probing():
            terms = Terms.of(declared.loss, 1 / declared.divisor, edge, declared.gradient)
            estimator.add([terms], terms.z.shape[:1].numel())
            if method._adapts_step:
                linearisation = Linearisation([terms], estimator.params, method.estimation_mode)
                estimator.sums.linearisations.append((linearisation, estimator.sums.weight))

    @_internals.runs_eagerly
    def _finish(self, estimator: CurvatureEstimator, keeps_graph: bool) -> None:
        self._backward = None
        self._collector.end_backward(estimator.finish(), estimator.unseen)
        if not keeps_graph:
            forget(self, estimator.edges)


def _network_in(model: nn.Module) -> list[nn.Module]:
    """A `LightningModule`'s only child with parameters, which `training_step` may call in place of the module."""
    children = [child for child in model.children() if list(child.parameters())]
    return children if hasattr(model, "training_step") and len(children) == 1 else []


def _registered(loss: Loss) -> Declaration:
    loss.outputs = loss.outputs.detach()
    return lambda _: Declared(loss, loss.outputs.shape[:1].numel() or 1)


def _batch_size(args: Any) -> int:
    return next((len(leaf) for leaf in tree_leaves(args) if isinstance(leaf, Tensor) and leaf.ndim), 1)


def _remove(handles: Sequence[Any], switch: Switch) -> None:
    switch.is_on = False
    switch.undo.close()
    for handle in handles:
        handle.remove()
