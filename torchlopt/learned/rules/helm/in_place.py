"""Helm's plain code, stepping in place in windows of bounded size. It serves any dtype and device, and shards.

A refused step runs like any other, with a gradient and rates of 0, so that the host need not know.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from torchlopt import _cuda_graph, _rounding
from torchlopt._distributed import ALONE
from torchlopt._precision import full_precision_products
from torchlopt.learned.kernels.interface import Binding, Kernel, Phases, own_count, own_entry
from torchlopt.learned.kernels.tensor_table import upload
from torchlopt.learned.rules.helm import controller, whitening
from torchlopt.learned.rules.helm.controller import CLIP, TINY, Controls, Means, Signals
from torchlopt.learned.rules.helm.pieces import Piece, Pieces
from torchlopt.learned.rules.helm.shards import own_shards
from torchlopt.learned.rules.helm.windows import Batch, Window, batches, budget, stretches

# The views of a window. A vector's has its second moments where a matrix's has the left ones.
_MOMENTUM, _DIRECTION, _LEFT, _LEFT_ROOT, _RIGHT, _RIGHT_ROOT = range(6)
_MOMENTS, _ROOTS = range(2)


class TorchHelm(Kernel):
    """It steps one optimizer, with no particle axes."""

    @classmethod
    def serves(cls, binding: Binding) -> bool:
        return binding.shards is not None or super().serves(binding)

    def __init__(self, binding: Binding, params: list[Tensor], grads: list[Tensor]) -> None:
        super().__init__(binding, params, grads)
        device, self._ranks, self._block = binding.device, binding.shards or ALONE, binding.rule._block
        dtype = torch.float64 if any(param.dtype is torch.float64 for param in params) else torch.float32
        self._count, self._num_steps = own_count(binding), own_entry(binding.model, "num_steps", device, dtype)
        self._theta = {name: _cuda_graph.to_device(value, device, dtype) for name, value in binding.theta.items()}
        self._shards = own_shards(binding)
        self._pieces = Pieces(self._shards, self._ranks, self._block)
        self._sides = upload([(shard.rows, shard.columns) for shard in self._shards], device, dtype)
        self._groups = upload(binding.step_sizes.rows, device)
        self._most = most = budget(sum(param.numel() for param in params))
        self._flat = batches(self._flat_windows(params), most, device)
        self._tiles = batches((tile for piece in self._pieces.all for tile in self._tile_windows(piece)), most, device)
        self._factors = batches(self._factor_windows(), most, device)

    def phases(self, params: list[Tensor], grads: list[Tensor], loss: Tensor | None) -> Phases:
        params, grads = [param.view(-1) for param in params], [grad.view(-1) for grad in grads]
        sizes, guard = self._sides.prod(1, keepdim=True), self.binding.guard
        sums = self._measure(params, grads)
        yield [sums]
        finite = sums[:, 0].isfinite().all()
        taken = torch.as_tensor(torch.ones_like(finite) if guard is None else guard.allows(finite, loss))
        with full_precision_products(sums.device):
            before = torch.stack([shard.signals.to(sums) for shard in self._shards])
            means = Means(*(sums / sizes).unbind(1))
            signals = controller.observed(Signals(*before.unbind(1)), means, self._num_steps)
            controls = controller.controls(self._theta, signals, means, self._sides, self._count, self._num_steps)
            controls = Controls(*(torch.where(taken, each, 0) for each in controls))
            scale = torch.where(taken, (signals.grad_square + TINY).rsqrt(), 0)
            self._pieces.receive(grads)
            self._update_moments(grads, scale, controls.moments_rate, taken)
            refresh = controller.is_refresh_due(signals, self._count) & taken
            is_due = not _cuda_graph.may_read(refresh.device) or bool(refresh.any())
            traces = self._traces(is_due)
            yield [traces, *(shard.right[_MOMENTS] for shard in self._shards if shard.rows > 1)]
            if is_due:
                self._refresh_roots(traces / self._sides, controls.damping, refresh)
            squares = self._whiten(grads, scale, controls, taken)
        self._pieces.keep()
        yield [squares]
        momentum_square, direction_square = (squares / sizes).unbind(1)
        slopes = self._apply(params, controls, momentum_square, direction_square, taken)
        yield [slopes]
        after = torch.stack(controller.after_step(signals, momentum_square, (slopes / sizes)[:, 0]), 1)
        torch._foreach_copy_([shard.signals for shard in self._shards], torch.where(taken, after, before).unbind())
        self._count.add_(taken)

    def _measure(self, params: list[Tensor], grads: list[Tensor]) -> Tensor:
        sums = self._sides.new_zeros(len(params), 4)
        for batch in self._flat:
            grad, param = _stretch(batch, grads), controller.moderate(_stretch(batch, params))
            batch.add_sums_(
                sums, grad * grad, param * param, grad * batch.read(_MOMENTUM), grad * batch.read(_DIRECTION)
            )
        return sums

    def _update_moments(self, grads: list[Tensor], scale: Tensor, rate: Tensor, taken: Tensor) -> None:
        # The ranks add up the right factor itself, so only one of them may keep its past.
        kept = torch.stack([1 - rate, (1 - rate) * (self._ranks.rank == 0)], 1)
        for batch in self._factors:
            batch.write(_MOMENTS, batch.read(_MOMENTS) * batch.own(kept)[batch.kind[0]])
        table = torch.cat([scale[:, None], rate[:, None] / self._sides], 1)
        for batch in self._tiles:
            own_scale, right_rate, left_rate = batch.own(table)
            grad = _scaled(_tile(batch, grads), own_scale, taken)
            left, right = whitening.gram_sums(batch.read(_LEFT_ROOT), batch.read(_RIGHT_ROOT), grad)
            batch.write(_LEFT, batch.read(_LEFT).addcmul(left, left_rate))
            if batch.kind:
                batch.write(_RIGHT, batch.read(_RIGHT).addcmul(right, right_rate))

    def _traces(self, is_due: bool) -> Tensor:
        traces = torch.zeros_like(self._sides)
        for batch in self._factors if is_due else ():
            side, counts = batch.kind
            if counts:
                batch.add_sums_(traces[:, side : side + 1], whitening.traces(batch.read(_MOMENTS)))
        return traces

    def _refresh_roots(self, mean_eigenvalues: Tensor, damping: Tensor, refresh: Tensor) -> None:
        table = torch.cat([mean_eigenvalues, damping[:, None], refresh[:, None]], 1)
        for batch in self._factors:
            *means, own_damping, is_due = batch.own(table)
            roots = whitening.inverse_roots(batch.read(_MOMENTS), means[batch.kind[0]].flatten(), own_damping.flatten())
            batch.write(_ROOTS, torch.where(is_due > 0, roots, batch.read(_ROOTS)))

    def _whiten(self, grads: list[Tensor], scale: Tensor, controls: Controls, taken: Tensor) -> Tensor:
        squares = torch.zeros_like(self._sides)
        table = torch.stack(
            [scale, controls.momentum_rate, controls.lookahead, controls.moments_rate, controls.damping], 1
        )
        vectors = (batch for batch in self._flat if len(batch.windows[0].views) > _LEFT)
        for batch in (*self._tiles, *vectors):
            own_scale, rate, lookahead, moments_rate, damping = batch.own(table)
            is_vector = batch.like.ndim == 1
            grad = _scaled((_stretch if is_vector else _tile)(batch, grads), own_scale, taken)
            momentum = torch.lerp(batch.read(_MOMENTUM), grad, rate)
            direction = torch.lerp(momentum, grad, lookahead)
            if is_vector:
                batch.write(_LEFT, moments := torch.lerp(batch.read(_LEFT), grad.square(), moments_rate))
                direction = direction * (moments + damping).rsqrt()
            else:
                direction = whitening.whiten(batch.read(_LEFT_ROOT), batch.read(_RIGHT_ROOT), direction)
            batch.write(_MOMENTUM, momentum)
            batch.write(_DIRECTION, torch.where(taken.to(grad.device), direction, batch.read(_DIRECTION)))
            if is_vector or batch.kind:
                batch.add_sums_(squares, momentum.square(), direction.square())
        return squares

    def _apply(
        self, params: list[Tensor], controls: Controls, momentum_square: Tensor, direction_square: Tensor, taken: Tensor
    ) -> Tensor:
        lr, weight_decay = self.binding.step_sizes.table[self._groups].to(momentum_square).unbind(1)
        step = lr * controller.gated_step(controls.step, momentum_square)
        decay = step * controls.decay + lr * weight_decay * taken
        table = torch.stack([torch.where(taken, (direction_square + 1e-20).rsqrt(), 1), step, decay], 1)
        slopes = self._sides.new_zeros(len(params), 1)
        for batch in self._flat:
            normaliser, own_step, own_decay = batch.own(table)
            batch.write(_DIRECTION, direction := (batch.read(_DIRECTION) * normaliser).clamp_(-CLIP, CLIP))
            batch.add_sums_(slopes, direction * batch.read(_MOMENTUM))
            param, (dtype, first) = _stretch(batch, params), batch.kind
            param = param - (own_step * direction).addcmul_(own_decay, controller.moderate(param))
            if dtype.itemsize == 2:
                index = torch.arange(first, first + param.shape[1], dtype=torch.int32, device=param.device)
                param = _rounding.round_with_draws(param, dtype, _rounding.draws(index, self._count))
            torch._foreach_copy_([params[each.tensor][each.where] for each in batch.windows], param.unbind())
        return slopes

    def _flat_windows(self, params: list[Tensor]) -> Iterator[Window]:
        for number, (shard, param) in enumerate(zip(self._shards, params, strict=True)):
            views = (*shard.history, shard.left) if shard.rows == 1 else tuple(shard.history)
            for part in stretches(param.numel(), self._most):
                first = (shard.cuts[self._ranks.rank] + part.start) & 0xFFFF
                yield Window(number, (param.dtype, first), tuple(view[part] for view in views), part)

    def _tile_windows(self, piece: Piece) -> Iterator[Window]:
        right, block = self._shards[piece.tensor].right, self._block
        _, rows, columns = piece.history.shape
        # Along a side shorter than a block, the other side's factor is larger than the tile.
        for across in stretches(columns, self._most // block, block):
            for down in stretches(rows, self._most // max(across.stop - across.start, block), block):
                views = *piece.history[:, down, across], *piece.left[:, down], *right[:, across]
                yield Window(piece.tensor, piece.counts, views, (piece, down, across))

    def _factor_windows(self) -> Iterator[Window]:
        lefts = [(piece.tensor, (0, piece.counts), piece.left) for piece in self._pieces.all]
        rights = [(number, (1, True), shard.right) for number, shard in enumerate(self._shards) if shard.rows > 1]
        for tensor, kind, factor in (*lefts, *rights):
            for part in stretches(factor.shape[1], self._most // factor.shape[2], self._block):
                yield Window(tensor, kind, tuple(factor[:, part]))


def _stretch(batch: Batch, flat: list[Tensor]) -> Tensor:
    return batch.stack([flat[window.tensor][window.where] for window in batch.windows])


def _tile(batch: Batch, grads: list[Tensor]) -> Tensor:
    def tile(piece: Piece, down: slice, across: slice) -> Tensor:
        if isinstance(piece.grad, Tensor):
            return piece.grad[down, across]
        return grads[piece.tensor][piece.grad :].view(-1, piece.history.shape[2])[down, across]

    return batch.stack([tile(*window.where) for window in batch.windows])


def _scaled(grad: Tensor, scale: Tensor, taken: Tensor) -> Tensor:
    return torch.where(taken.to(grad.device), grad * scale, 0)
