"""`CurvatureEstimator`: backpropagating probes through one batch's graph, and measuring each block."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Generator, Tensor
from torch.autograd.graph import GradientEdge

from torchlopt import _cuda_graph, _internals
from torchlopt._precision import no_autocast, tf32_products, widen, working_dtype
from torchlopt.kfac.blocks import EKFAC, Block, Kronecker
from torchlopt.kfac.capture.calls import Call, MatrixCall
from torchlopt.kfac.capture.graph import Upstream, find_upstream
from torchlopt.kfac.capture.layer_grads import LayerGrads
from torchlopt.kfac.capture.layers import Slot
from torchlopt.kfac.curvature.sums import Sums
from torchlopt.kfac.losses.probes import Terms, exact_probes, is_exact, single_probe
from torchlopt.kfac.settings import Settings

SAMPLED_ROWS = 4096


class CurvatureEstimator:
    """Losses can be added one by one, as a backward pass reaches them. Their curvatures add up.

    Under `robust_curvature`, a layer's input factor is the mean over only those rows that some probe reached.

    Attributes:
        sums: Whole once `finish` has run. Their weight is 1, unless the caller sets another.
        edges: Where calls were found.
        unseen: The tagged blocks that had to be measured from their gradient, for want of a call.
    """

    # An optimizer learns EKFAC's basis only in its step.
    _keeps_gradients = True

    def __init__(
        self, owner: object, blocks: Sequence[Block], params: Mapping[str, Tensor], settings: Settings, key: Generator
    ) -> None:
        self.edges: list[GradientEdge] = []
        self.unseen: set[int] = set()
        self._owner, self._blocks, self.params = owner, blocks, params
        self._mode, self._key = settings.estimation_mode, key
        self.sums = Sums(weight=1.0)
        self._calls: dict[int, dict[Call, None]] = defaultdict(dict)
        self._by_gradient: set[int] = set()
        self._drops_filler, self._economises = settings.robust_curvature, settings._economises
        # By block, the last gradient at each call. By call, the rows that any probe has reached.
        self._outputs: dict[int, dict[Call, Tensor]] = {}
        self._reached: dict[MatrixCall, Tensor] = {}
        # The present probe's gradient, by call or by the key of a parameter.
        self._gradients: dict[Call | str, Tensor] = {}
        self._batch_size = 1

    @torch.no_grad()
    def add(self, losses: Sequence[Terms], batch_size: int, is_last: bool = False) -> None:
        """Backpropagate the probes of `losses`, whose graph must still be whole. If it `is_last`, it may free that."""
        self._batch_size = max(batch_size, 1)
        upstream = find_upstream(self._owner, [terms.edge for terms in losses])
        targets = self._find_targets(losses, upstream)
        if not targets:
            return
        with no_autocast(losses[0].z.device), _internals.extra_backward(upstream.nodes):
            total: Any = sum(terms.total_weight() for terms in losses)
            self.sums.loss_scale += float(total) if _cuda_graph.may_read(total.device) else total
            self.sums.terms += sum(terms.effective_count() for terms in losses)
            if not is_exact(self._mode):
                probes = [single_probe(self._mode, terms, self._key) for terms in losses]
                self._backpropagate(losses, probes, targets, retain_graph=not is_last)
                return
            for terms, probe in exact_probes(self._mode, losses):
                self._backpropagate([terms], [probe], targets, retain_graph=True)
                self._measure()

    @torch.no_grad()
    def finish(self) -> Sums:
        """Measure what is left, and return the batch's sums."""
        self.flush()
        self.sums.complete()
        return self.sums

    @torch.no_grad()
    def flush(self) -> None:
        """Measure what is left."""
        device = next(iter(self.params.values())).device
        with no_autocast(device), tf32_products(device) if self._economises else nullcontext():
            self._measure()
            self._measure_inputs()

    def _find_targets(self, losses: Sequence[Terms], upstream: Upstream) -> list[tuple[Any, list[Any]]]:
        """What to differentiate with respect to, each with the calls or the key that its gradient belongs to."""
        self.edges += [edge for edge, _ in upstream.calls]
        by_slot: dict[Slot | None, list[Call]] = defaultdict(list)
        for _, calls in upstream.calls:
            for call in calls:
                by_slot[call.use.weight].append(call)
                by_slot[call.use.bias].append(call)
        called = {slot.key for slot in by_slot if slot}
        wanted: set[Call] = set()
        keys: dict[str, None] = {}
        is_empty = not any(terms.z.numel() for terms in losses)
        for index, block in enumerate(self._blocks):
            layer = block.layer
            calls = [call for call in by_slot[layer.lead] if call.supports(layer)]
            if calls:
                trust = max(call.trust for call in calls)
                self._calls[index].update(dict.fromkeys(call for call in calls if call.trust == trust))
                wanted.update(self._calls[index])
            elif layer.tied and layer.lead.rows and layer.lead.key in called:
                # An expert that got no rows.
                continue
            elif reached := [slot.key for slot in layer.slots if id(self.params[slot.key]) in upstream.leaves]:
                keys.update(dict.fromkeys(reached))
                self._by_gradient.add(index)
                if layer.tag != "generic" and layer.lead.key in reached and not is_empty:
                    self.unseen.add(index)
        at_edges = [(edge, [call for call in calls if call in wanted]) for edge, calls in upstream.calls]
        return [target for target in at_edges if target[1]] + [(self.params[key], [key]) for key in keys]

    def _backpropagate(
        self,
        losses: Sequence[Terms],
        probes: Sequence[Tensor],
        targets: Sequence[tuple[Any, list[Any]]],
        retain_graph: bool,
    ) -> None:
        gain = None
        if any(getattr(name, "dtype", None) == torch.float16 for _, names in targets for name in names):
            # A mean's small coefficients would underflow on the way.
            gain = torch.stack([terms.c.max() for terms in losses]).max().clamp_min(1e-30).rsqrt()
            probes = [probe * gain for probe in probes]
        edges, inputs = [terms.edge for terms in losses], [target for target, _ in targets]
        found = torch.autograd.grad(edges, inputs, probes, retain_graph=retain_graph, allow_unused=True)
        for (_, names), gradient in zip(targets, found, strict=True):
            if gradient is not None:
                gradient = gradient.to_dense() if gain is None else widen(gradient.to_dense()) / gain
                for name in names:
                    value = gradient.reshape(name.shape) if isinstance(name, Call) else widen(gradient)
                    self._gradients[name] = widen(self._gradients[name]) + value if name in self._gradients else value

    def _measure(self) -> None:
        gradients: Any = self._gradients
        self._gradients = {}
        for index in sorted(self._calls.keys() | self._by_gradient):
            block = self._blocks[index]
            layer = block.layer
            dtype = working_dtype(self.params[layer.lead.key])
            pairs = [(call, gradients[call]) for call in self._calls.get(index, ()) if call in gradients]
            if self._economises and not is_exact(self._mode) and isinstance(block, Kronecker) and block.is_dense:
                pairs = [
                    call.sampled(d, SAMPLED_ROWS) if isinstance(call, MatrixCall) else (call, d) for call, d in pairs
                ]
            outputs = {call: d.to(dtype) for call, d in pairs}
            is_whole = index in self._by_gradient and any(slot.key in gradients for slot in layer.slots)
            if not outputs and not is_whole:
                continue
            self._take(index, LayerGrads(layer, outputs, layer.join(gradients) if is_whole else None, self._batch_size))

    def _take(self, index: int, grads: LayerGrads) -> None:
        """Measure one probe's gradients for one block."""
        block = self._blocks[index]
        block.measure(grads, self.sums.blocks.setdefault(index, {}))
        self._outputs.setdefault(index, {}).update(grads.outputs)
        if self._drops_filler and isinstance(block, Kronecker):
            self._note_rows(grads)
        if self._keeps_gradients and isinstance(block, EKFAC):
            self.sums.kept.append((index, grads, 1.0))

    def _note_rows(self, grads: LayerGrads) -> None:
        for call, d in grads.matrix_calls():
            rows = call.reached_rows(d)
            self._reached[call] = rows | self._reached[call] if call in self._reached else rows

    def _measure_inputs(self) -> None:
        """Only now is it known which rows the probes reach."""
        restricted: dict[Call, Call] = {call: call.restricted_to(rows) for call, rows in self._reached.items()}
        while self._outputs:
            index, outputs = self._outputs.popitem()
            block, outputs = self._blocks[index], {restricted.get(call, call): d for call, d in outputs.items()}
            grads = LayerGrads(block.layer, outputs, None, self._batch_size)
            block.measure_inputs(grads, self.sums.blocks[index])
