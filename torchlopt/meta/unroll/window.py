"""A window of inner steps as one program over memory that stays where it is.

The tasks' operations are recorded once, and the rule's kernel is bound once. A window copies theta and the state in,
and then only launches: on CUDA as one graph, or if episodes start in it, as a graph for each step around the resets.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchlopt._precision import flushing_denormals, no_autocast
from torchlopt._random import drawing_from, seed_of, stream
from torchlopt._replay import NotReplayableError, Recording
from torchlopt._tree import Tree, tree_flatten, tree_index, tree_leaves, tree_map
from torchlopt.meta.records import TruncatedUnrollOut
from torchlopt.meta.unroll.batch_buffers import BatchBuffer
from torchlopt.meta.unroll.batched_task import BatchedTask
from torchlopt.meta.unroll.episodes import CLOCK, scale_steps
from torchlopt.meta.unroll.graphs import Graphs
from torchlopt.meta.unroll.particles import BoundParticles, ParticleRule
from torchlopt.meta.unroll.plan import Reset, Stretch
from torchlopt.meta.unroll.slots import copied, device_of, overwrite, same_forms


def signature_of(thetas: Tree, state: Tree) -> Any:
    """All that a window is bound to."""
    (leaves, spec), device = tree_flatten((thetas, state)), device_of(thetas)
    autocast = (
        device.type != "meta" and torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
    )
    queue = torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else None
    return spec, [(leaf.shape, leaf.dtype) for leaf in leaves], device, autocast, queue


class UnrollWindow:
    """The memory and the programs for states like `state`. It raises `NotReplayableError` if there can be none.

    Args:
        buffers: The training batches, and then those that score each step, if they are others.
        scores_after: The meta-loss is taken after the update.
        compiled: Fuse the recordings with Inductor.
    """

    def __init__(
        self,
        tasks: BatchedTask,
        rule: ParticleRule,
        thetas: Tree,
        state: Tree,
        buffers: Sequence[BatchBuffer],
        scores_after: bool,
        compiled: bool,
    ) -> None:
        self.buffers, self.capacity = buffers, min(buffer.capacity for buffer in buffers)
        self._device, self._names = device_of(thetas), [name for name in state if name not in CLOCK]
        self._thetas, self._state = copied((thetas, {name: state[name] for name in self._names}))
        self._params, self._model_state = (tree_leaves(self._state[name]) for name in ("params", "model_state"))
        self._cursor = torch.zeros(1, dtype=torch.int64, device=self._device)
        self._gradients = _TaskProgram(tasks, "gradients", self._state, buffers[0], self._cursor, compiled)
        # Lends its state to the global generator while the steps draw from that.
        self._key = stream(0, device=self._device)
        # A mere replay keeps the bits of the task's own code.
        self._arithmetic = flushing_denormals if compiled else nullcontext
        self._phases: list[Callable[[], None]] = [self._train]
        self._scores = None
        with drawing_from(self._key):
            grads, loss, meta_loss, model_state = self._gradients()
            if scores_after:
                self._scores = _TaskProgram(tasks, "scores", self._state, buffers[-1], self._cursor, compiled)
                meta_loss = self._scores()[2]
                self._phases.append(self._score)
        if not same_forms(model_state, self._model_state):
            raise NotReplayableError("a step changes the shapes or the dtypes of the task's state")
        self._rule = BoundParticles(rule, self._thetas, self._state, grads, loss, compiled)
        self._state["opt_state"] = self._rule.state
        self._leaves, self._spec = tree_flatten(self._state)
        self._losses = meta_loss.new_zeros(self.capacity, *meta_loss.shape)
        recordings = [each.recording for each in (self._gradients, self._scores, self._rule) if each and each.recording]
        self._draws = any(recording.draws for recording in recordings)
        operation = next(filter(None, (recording.host_operation for recording in recordings)), None)
        self._graphs = Graphs(self._device, tasks.name, operation and f"its {operation} needs the host")

    def load(self, thetas: Tree, state: Tree) -> None:
        """Copy these in."""
        torch._foreach_copy_(self._leaves, self._spec.flatten_up_to({name: state[name] for name in self._names}))
        torch._foreach_copy_(tree_leaves(self._thetas), tree_leaves(thetas))
        self._rule.reload_theta()

    def state(self) -> Tree:
        """A copy of the device's entries of the state."""
        return self._spec.unflatten([leaf.clone(memory_format=torch.contiguous_format) for leaf in self._leaves])

    def run(self, stretches: Sequence[Stretch], length: int) -> TruncatedUnrollOut:
        """Take the steps in the buffers, out of `length`, and give their results along a first axis."""
        self._cursor.zero_()
        cfgs = []
        for stretch in stretches:
            if stretch.reset is not None:
                self._reset(stretch.reset)
            own = copied(tree_index(self._state["task_param"], 0))
            cfgs.append(tree_map(lambda leaf: leaf.expand(len(stretch.seeds), *leaf.shape), own))  # noqa: B023
            # Only a length that comes again is worth a graph of its own.
            as_one = len(stretch.seeds) == min(length, self.capacity)
            with self._arithmetic():
                self._take_steps(stretch.seeds, as_one)
        is_done = torch.cat([stretch.is_done for stretch in stretches])
        return TruncatedUnrollOut(
            self._losses[: len(is_done)].clone(),
            is_done,
            tree_map(lambda *leaves: torch.cat(leaves), *cfgs),
            torch.cat([stretch.iterations for stretch in stretches]),
            torch.ones_like(is_done, device=self._device),
        )

    def _take_steps(self, seeds: list[int], as_one: bool) -> None:
        if self._draws:
            # A graph follows the generator's seed at its launch, so each phase that has its own seed is one launch.
            with drawing_from(self._key) as generator:
                for seed in seeds:
                    for number, phase in enumerate(self._phases):
                        generator.manual_seed(seed_of(seed + number))
                        self._graphs.run(phase.__name__, phase)
            return
        for steps in [len(seeds)] if as_one else [1] * len(seeds):
            self._graphs.run(steps, partial(self._steps, steps))

    def _steps(self, count: int) -> None:
        for phase in self._phases * count:
            phase()

    def _train(self) -> None:
        grads, loss, meta_loss, model_state = self._gradients()
        if self._scores is None:
            self._log(meta_loss)
        factors = self._state.get("step_factors")
        before = None if factors is None else [param.clone() for param in self._params]
        with no_autocast(self._device):
            self._rule.step(grads, loss)
        if factors is not None:
            torch._foreach_copy_(self._params, scale_steps(before, self._params, factors))
        overwrite(self._model_state, model_state)

    def _score(self) -> None:
        assert self._scores is not None
        self._log(self._scores()[2])

    def _log(self, meta_loss: Tensor) -> None:
        self._losses.index_copy_(0, self._cursor, meta_loss.unsqueeze(0))
        self._cursor.add_(1)

    def _reset(self, reset: Reset) -> None:
        for leaf, fresh in zip(self._leaves, self._spec.flatten_up_to(reset.state), strict=True):
            leaf.index_copy_(1, reset.slots, fresh.to(leaf.dtype))
        if reset.thetas is not None:
            for leaf, fresh in zip(tree_leaves(self._thetas), tree_leaves(reset.thetas), strict=True):
                leaf.index_copy_(1, reset.slots, fresh)
            self._rule.reload_theta()


class _TaskProgram:
    """A method of the tasks, on the window's state and the batch at the cursor."""

    def __init__(
        self, tasks: BatchedTask, method: str, state: Tree, buffer: BatchBuffer, cursor: Tensor, compiled: bool
    ) -> None:
        arguments = tree_index(state["task_param"], 0), state["params"], state["model_state"], buffer.tensors, cursor
        self._leaves, spec = tree_flatten(arguments)
        self._count = len(tree_leaves(state["params"])) if method == "gradients" else 0

        def flat(*leaves: Any) -> list[Tensor]:
            cfgs, params, model_state, tensors, cursor = spec.unflatten(leaves)
            results = tasks.unrecorded(method, cfgs, params, model_state, buffer.batch(tensors, cursor), compiled)
            grads, scores = results if method == "gradients" else ((), results)
            new_state = tree_flatten(model_state)[1].flatten_up_to(scores.model_state)
            return [*(grad.contiguous() for grad in tree_leaves(grads)), scores.loss, scores.meta_loss, *new_state]

        self.recording = Recording(flat, self._leaves, compiled, may_reorder=buffer.is_regular, may_be_large=True)

    def __call__(self) -> tuple[list[Tensor], Tensor, Tensor, list[Tensor]]:
        """The gradients, the loss, the meta-loss and the next model state."""
        results, count = self.recording.flat(*self._leaves), self._count
        return list(results[:count]), results[count], results[count + 1], list(results[count + 2 :])
