"""Helm's step in Triton: all tensors and particles in a number of launches that does not grow with them."""

import math
from typing import Any

import torch
from torch import Tensor

from torchlopt._distributed import ALONE
from torchlopt.learned.kernels import tensor_table
from torchlopt.learned.kernels.interface import Binding, Kernel, Phases, own_count, own_entry
from torchlopt.learned.kernels.tensor_table import Addresses, Tasks
from torchlopt.learned.rules.helm.controller import packed_weights
from torchlopt.learned.rules.helm.cuda import controller, elements, factors, rows
from torchlopt.learned.rules.helm.cuda.tables import Tables, strides_of
from torchlopt.learned.rules.helm.pieces import Pieces
from torchlopt.learned.rules.helm.shapes import checked_horizon, checked_matrix_shape
from torchlopt.learned.rules.helm.shards import own_shards
from torchlopt.learned.rules.helm.whitening import STRETCHES

# A thread then holds 16 elements of each array of a chunk.
_CHUNK_WARPS = 8


class TritonHelm(Kernel):
    """It serves whole tensors and FSDP2's shards."""

    @classmethod
    def serves(cls, binding: Binding) -> bool:
        return binding.shards is not None or super().serves(binding)

    @classmethod
    def steps_in_place(cls, binding: Binding, param: Tensor) -> bool:
        if binding.particle_axes or binding.shards is not None:
            return False
        state = next(state for each, state in zip(binding.params, binding.states, strict=True) if each is param)
        return strides_of(param, checked_matrix_shape(param, state, binding.rule._block)[0]) is not None

    def __init__(self, binding: Binding, params: list[Tensor], grads: list[Tensor]) -> None:
        super().__init__(binding, params, grads)
        device, self._ranks, self._block = binding.device, binding.shards or ALONE, binding.rule._block
        self._count = own_count(binding)
        self._num_steps = checked_horizon(own_entry(binding.model, "num_steps", device), self._count)
        self._weights = packed_weights(binding.theta, binding.particle_axes, device)
        shards = own_shards(binding)
        pieces = Pieces(shards, self._ranks, self._block)
        self._tables = Tables(shards, pieces.all, params, grads, binding.step_sizes.rows, self._block, self._ranks.rank)
        is_sharded = self._ranks.size > 1
        self._pieces = pieces if is_sharded else None
        self._right_moments = [shard.right[0] for shard in shards if is_sharded and shard.rows > 1]
        self._addresses = Addresses(len(params), device)
        self._particles, self._tensor_count = self._count.numel(), len(params)

        def scratch(count: int, width: Any) -> Tensor:
            return torch.zeros(self._particles, count, int(width), dtype=torch.float32, device=device)

        self._partials, self._grams = (
            scratch(self._tables.slots, rows.SUMS_ROW),
            scratch(1, self._tables.partial_floats or 1),
        )
        self._sums, self._squares, self._slopes = (scratch(len(params), rows.SUMS_ROW) for _ in range(3))
        self._traces, self._pooled = scratch(2 * len(params), rows.SUMS_ROW), scratch(1, 8)
        self._observed = scratch(len(params), controller.OBSERVED_ROW)
        self._controls = scratch(len(params), rows.CONTROLS_ROW)
        self._finite = torch.zeros(self._count.shape, dtype=torch.bool, device=device)
        self._stretches = tensor_table.upload(STRETCHES, device, torch.float32)
        self._always = torch.ones((), dtype=torch.bool, device=device)

    def reload_theta(self) -> None:
        self._weights.copy_(packed_weights(self.binding.theta, self.binding.particle_axes, self._weights.device))

    def phases(self, params: list[Tensor], grads: list[Tensor], loss: Tensor | None) -> Phases:
        tables = self._tables
        self._addresses.update(params, grads)
        for (param, grad, aligned), tasks in tables.chunks.items():
            self._pass(elements.measure, tasks, PARAM=param, GRAD=grad, ALIGNED=aligned)
        yield [self._add_up(tables.chunk_bounds, self._sums)]

        taken = self._steer(loss)
        steered = self._controls, self._tensor_count, taken
        if self._pieces is not None:
            self._pieces.receive(grads)
        self._update_moments(steered)
        yield [self._add_up(tables.trace_bounds, self._traces), *self._right_moments]

        self._whiten(steered)
        if self._pieces is not None:
            self._pieces.keep()
        yield [self._add_up(tables.tile_bounds, self._squares)]

        totals = self._squares, self.binding.step_sizes.table, self._count
        for (param, _, aligned), tasks in tables.chunks.items():
            self._pass(elements.apply, tasks, *steered, *totals, PARAM=param, ALIGNED=aligned)
        yield [self._add_up(tables.chunk_bounds, self._slopes)]

        self._for_tensors(
            controller.remember, controller.TENSORS_AT_ONCE, self._observed, self._squares, self._slopes, taken
        )
        self._count.add_(taken)

    def _steer(self, loss: Tensor | None) -> Tensor:
        """Fill the controls, and return whether the step is taken."""
        guard, hidden_size = self.binding.guard, self.binding.rule.hidden_size
        seen = self._observed, self._pooled
        self._for_tensors(controller.observe, self._tensor_count, self._sums, self._num_steps, *seen, self._finite)
        network = self._weights, self._weights.shape[-1], hidden_size
        arguments = *seen, self._count, self._num_steps, *network, self._controls
        self._for_tensors(
            controller.steer, controller.STEERED_AT_ONCE, *arguments, HIDDEN=1 << (hidden_size - 1).bit_length()
        )
        if guard is None:
            return self._always
        return torch.as_tensor(guard.allows(self._finite.all() if self._finite.ndim else self._finite, loss))

    def _update_moments(self, steered: tuple[Any, ...]) -> None:
        tables, grams = self._tables, (self._grams, self._tables.partial_floats)
        for (_, grad, aligned), tasks in tables.grams.items():
            arguments = *steered, tables.pieces, tables.factors, *grams
            self._pass(
                factors.sum_grams, tasks, *arguments, GRAD=grad, ALIGNED=aligned, **self._tiling(aligned), num_stages=2
            )
        # The ranks add up the right factor itself, so only one of them may keep its past.
        arguments = self._partials, tables.slots, *steered, tables.factors, *grams, float(self._ranks.rank == 0)
        self._for_blocks(factors.join_grams, tables.joined_blocks, *arguments)

    def _whiten(self, steered: tuple[Any, ...]) -> None:
        tables = self._tables
        self._for_blocks(factors.refresh_roots, tables.blocks, *steered, tables.factors, self._traces, self._stretches)
        for (_, grad, aligned), tasks in tables.tiles.items():
            arguments = *steered, tables.pieces, tables.factors
            self._pass(factors.whiten_tiles, tasks, *arguments, GRAD=grad, ALIGNED=aligned, **self._tiling(aligned))
        for (_, grad, aligned), tasks in tables.vector_chunks.items():
            self._pass(elements.whiten_vectors, tasks, *steered, GRAD=grad, ALIGNED=aligned)

    def _tiling(self, aligned: bool) -> dict[str, int]:
        # A warp takes 16 rows of a product. Twice as many repeat that work, but can hold an odd tile's addresses.
        return {"BLOCK": self._block, "num_warps": max(self._block // (16 if aligned else 8), 4)}

    def _pass(self, program: Any, tasks: Tasks, *arguments: Any, **constants: Any) -> None:
        common = self._tables.tensors, self._addresses.table, *tasks, self._partials, self._tables.slots
        tensor_table.launch(
            program, self._particles * tasks.programs, *common, *arguments, **{"num_warps": _CHUNK_WARPS} | constants
        )

    def _for_blocks(self, program: Any, tasks: Tasks, *arguments: Any) -> None:
        programs = self._particles * tasks.programs
        tensor_table.launch(program, programs, self._tables.tensors, *tasks, *arguments, **self._tiling(True))

    def _for_tensors(self, program: Any, at_once: Any, *arguments: Any, **constants: Any) -> None:
        programs = self._particles * math.ceil(self._tensor_count / int(at_once))
        tensor_table.launch(program, programs, self._tables.tensors, self._tensor_count, *arguments, **constants)

    def _add_up(self, bounds: Tensor, totals: Tensor) -> Tensor:
        stretches = totals.shape[1]
        arguments = self._partials, self._tables.slots, bounds, stretches, totals
        tensor_table.launch(elements.add_up, self._particles * stretches, *arguments, COLUMNS=totals.shape[-1])
        return totals
