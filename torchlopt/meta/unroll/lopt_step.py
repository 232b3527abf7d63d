"""The truncated step of a learned optimizer that trains a family of tasks."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Generator, Tensor

from torchlopt._checks import check_count
from torchlopt._random import draw_seed, stream
from torchlopt._tree import Tree, tree_index, tree_leaves, tree_map, tree_stack
from torchlopt.learned.rule import Rule, rule_name
from torchlopt.meta.records import OuterState, TruncatedUnrollOut
from torchlopt.meta.unroll.batched_task import BatchedTask
from torchlopt.meta.unroll.particles import ParticleOptimizers, ParticleRule
from torchlopt.meta.unroll.schedules import (
    NeverEndingTruncationSchedule,
    TruncationSchedule,
    TruncationState,
    overrides_next_state,
)
from torchlopt.meta.unroll.slots import copied, device_of, repeated
from torchlopt.meta.unroll.truncated_step import PartnerStep, VectorizedTruncatedStep
from torchlopt.tasks.base import TaskFamily
from torchlopt.tasks.data.batches import draw_batches


class VectorizedLOptTruncatedStep(VectorizedTruncatedStep):
    """`num_tasks` slots, in each of which `learned_opt` trains one task after another.

    The state is a dict of `params`, `model_state`, `opt_state` and `task_param`, on theta's device, and
    of `inner_step`, `length` and `is_done`, on the host. Batches are drawn from each step's key.

    Args:
        task_family: Where the tasks come from.
        learned_opt: The rule.
        trunc_sched: Draws each episode's length.
        num_tasks: The number of slots.
        meta_loss_split: None scores the training loss before the update, which is free. "same_data"
            scores the same batch after it, and a split's name a fresh batch of that split.
        random_initial_iteration_offset: Cut each slot's first episode short by up to this many steps,
            so that the slots show different phases of training. Set it to the longest length.
        outer_data_split: The split that `meta_loss_batch` scores.
        meta_loss_with_aux_key: Score this entry of the task's aux, and not its loss.
        task_name: The label in metrics. By default the family's name.
        replay: Outside autograd, record the task's and the rule's operations once and replay them, which
            is faster. Turn it off if their Python code does something new from time to time.
    """

    def __init__(
        self,
        task_family: TaskFamily,
        learned_opt: Rule,
        trunc_sched: TruncationSchedule,
        num_tasks: int,
        meta_loss_split: str | None = None,
        random_initial_iteration_offset: int = 0,
        outer_data_split: str = "train",
        meta_loss_with_aux_key: str | None = None,
        task_name: str | None = None,
        replay: bool = True,
    ) -> None:
        if not isinstance(task_family, TaskFamily):
            raise TypeError(
                f"task_family must be a TaskFamily, got {type(task_family).__name__}. "
                "Wrap one task with torchlopt.tasks.single_task_to_family."
            )
        check_count("num_tasks", num_tasks)
        check_count("random_initial_iteration_offset", random_initial_iteration_offset, minimum=0)
        self.task_family, self.learned_opt, self.trunc_sched = task_family, learned_opt, trunc_sched
        self.num_tasks = num_tasks
        self._meta_loss_split, self._outer_data_split = meta_loss_split, outer_data_split
        self._offset, self._task_name = random_initial_iteration_offset, task_name or task_family.name
        self._tasks = BatchedTask(task_family, meta_loss_with_aux_key, replay)
        self._rule = ParticleRule(learned_opt, replay)
        for split in {meta_loss_split, outer_data_split} - {None, "same_data"}:
            if task_family.datasets is not None:
                task_family.datasets.split(str(split))

    def outer_init(self, key: Generator) -> Tree:
        """Draw theta."""
        return self.learned_opt.init(key)

    def init_step_state(
        self, theta: Tree, outer_state: OuterState | None, key: Generator, theta_is_vector: bool = False
    ) -> Tree:
        """Every slot at the start of its first episode."""
        seed = draw_seed(key)
        state = tree_index(
            self._start(self._alone(theta, theta_is_vector), range(self.num_tasks), seed, outer_state), 0
        )
        if self._offset:
            shares = torch.rand(self.num_tasks, dtype=torch.float64, generator=stream(seed, "stagger"))
            state["inner_step"] = (shares * state["length"].clamp_max(self._offset)).long()
        return state

    def unroll_step(
        self,
        theta: Tree,
        state: Tree,
        key: Generator,
        data: Any,
        outer_state: OuterState | None,
        theta_is_vector: bool = False,
    ) -> tuple[Tree, TruncatedUnrollOut]:
        """Reset the slots that are done, then take one training step in all. It is differentiable in theta."""
        optimizers = ParticleOptimizers(self._rule, self._alone(theta, theta_is_vector), in_place=False)
        state, out = self._advance(optimizers, repeated(state, 1), key, data, outer_state)
        return tree_index(state, 0), out._replace(loss=out.loss[0])

    def meta_loss_batch(
        self,
        theta: Tree,
        state: Tree,
        key: Generator,
        data: Any,
        outer_state: OuterState | None,
        theta_is_vector: bool = False,
    ) -> Tensor:
        """Each slot's meta-loss on a batch of `outer_data_split`."""
        seed, state = draw_seed(key), repeated(state, 1)
        data = self._draw(self._outer_data_split, seed, device_of(theta)) if data is None else data
        cfgs = tree_index(state["task_param"], 0)
        return self._tasks.scores(cfgs, state["params"], state["model_state"], data, seed).meta_loss[0]

    def get_batch(self, steps: int | None = None) -> None:
        """None: there is nothing to fetch ahead."""

    def get_outer_batch(self, steps: int | None = None) -> None:
        """None: there is nothing to fetch ahead."""

    def task_name(self) -> str:
        """The family's label in metrics."""
        return self._task_name

    def cfg_name(self) -> str:
        """The rule's label in metrics."""
        return rule_name(self.learned_opt)

    def _whole_episodes(self, thetas: Tree, outer_state: OuterState, key: Generator, length: int) -> Tree:
        return tree_index(
            self._start(
                repeated(thetas, 1), range(self.num_tasks), draw_seed(key), outer_state, [length] * self.num_tasks
            ),
            0,
        )

    def _check_never_ends(self, estimator: str) -> None:
        if not isinstance(self.trunc_sched, NeverEndingTruncationSchedule):
            raise ValueError(
                f"{estimator} draws the episodes' lengths itself, "
                f"but its step has a {type(self.trunc_sched).__name__}. "
                "Give the step a NeverEndingTruncationSchedule()."
            )

    def _partner_step(self, thetas: Tree, outer_state: OuterState) -> PartnerStep:
        optimizers = ParticleOptimizers(self._rule, thetas, in_place=True)
        return lambda state, key, data: self._advance(optimizers, state, key, data, outer_state)

    def _alone(self, theta: Tree, theta_is_vector: bool) -> Tree:
        """theta with leading axes (1 partner, slots)."""
        return repeated(theta if theta_is_vector else repeated(theta, self.num_tasks), 1)

    def _draw(self, split: str, seed: int, device: torch.device, purpose: str = "train") -> Any:
        if (datasets := self.task_family.datasets) is None:
            return None
        return draw_batches(
            datasets.split(split), stream(seed, "batch", purpose, device=device), self.num_tasks, device
        )

    def _start(
        self,
        thetas: Tree,
        slots: Sequence[int],
        seed: int,
        outer_state: OuterState | None,
        lengths: list[int] | None = None,
    ) -> Tree:
        """New episodes for `slots`, whose weights are `thetas`. Partners get the same task and parameters."""
        episodes, drawn = [], []
        for slot in slots:
            key = stream(seed, "start", slot)
            cfg = self.task_family.sample(key)
            params, model_state = self.task_family.task_fn(cfg).init_with_state(key)
            episodes.append(
                {"params": params, "model_state": () if model_state is None else model_state, "task_param": cfg}
            )
            if lengths is None:
                drawn.append(self._length_of(self.trunc_sched.init(key, outer_state)))
        device, horizons = device_of(thetas), torch.tensor(lengths or drawn)
        state = tree_map(lambda leaf: leaf.detach().to(device), tree_stack(episodes))
        state |= {"inner_step": torch.zeros_like(horizons), "length": horizons, "is_done": horizons < 0}
        state = repeated(state, len(tree_leaves(thetas)[0]))
        return state | {"opt_state": self._rule.init(thetas, state["params"], state["length"].to(device))}

    def _reset(self, optimizers: ParticleOptimizers, state: Tree, seed: int, outer_state: OuterState | None) -> Tree:
        if not state["is_done"].any():
            return state
        due = state["is_done"][0].nonzero()[:, 0]
        thetas = tree_map(lambda leaf: leaf.index_select(1, due.to(leaf.device)), optimizers.thetas)
        lengths = state["length"][0, due].tolist() if overrides_next_state(self.trunc_sched) else None
        fresh = self._start(thetas, due.tolist(), seed, outer_state, lengths)
        # Never in place: a rule's state may hold one tensor twice, or a part of theta.
        return tree_map(lambda old, new: old.index_copy(1, due.to(old.device), new.to(old.dtype)), state, fresh)

    def _length_of(self, truncation: TruncationState) -> int:
        if overrides_next_state(self.trunc_sched) and getattr(truncation, "_fields", ()) != TruncationState._fields:
            raise TypeError(
                f"{type(self.trunc_sched).__name__} overrides next_state, so its state must be a TruncationState: "
                f"a slot keeps only the length. Got {truncation!r}."
            )
        return int(truncation.length)

    def _ends(self, length: Tensor, step: Tensor, seed: int, outer_state: OuterState | None) -> tuple[Tensor, Tensor]:
        """The schedule's `next_state` in every slot. The default one needs no call: a reset draws the new length."""
        if not overrides_next_state(self.trunc_sched):
            return length, step >= length
        answers = [
            self.trunc_sched.next_state(TruncationState(own), at, stream(seed, "schedule", slot), outer_state)
            for slot, (own, at) in enumerate(zip(length[0].tolist(), step[0].tolist(), strict=True))
        ]
        lengths, ends = [self._length_of(state) for state, _ in answers], [bool(done) for _, done in answers]
        return torch.tensor([lengths] * len(step)), torch.tensor([ends] * len(step))

    def _advance(
        self, optimizers: ParticleOptimizers, state: Tree, key: Generator, data: Any, outer_state: OuterState | None
    ) -> tuple[Tree, TruncatedUnrollOut]:
        seed = draw_seed(key)
        state = self._reset(optimizers, state, seed, outer_state)
        device, cfgs = device_of(state["params"]), copied(tree_index(state["task_param"], 0))
        data = self._draw("train", seed, device) if data is None else data
        grads, scores = self._tasks.gradients(cfgs, state["params"], state["model_state"], data, seed)
        params, opt_state = optimizers.step(grads, state["opt_state"], state["params"], scores.loss)
        meta_loss = scores.meta_loss
        if self._meta_loss_split is not None:
            if self._meta_loss_split != "same_data":
                data = self._draw(self._meta_loss_split, seed, device, purpose="score")
            meta_loss = self._tasks.scores(cfgs, params, scores.model_state, data, seed + 1).meta_loss
        inner_step = state["inner_step"] + 1
        length, is_done = self._ends(state["length"], inner_step, seed, outer_state)
        state = state | {"params": params, "model_state": scores.model_state, "opt_state": opt_state}
        mask = torch.ones(self.num_tasks, dtype=torch.bool, device=device)
        out = TruncatedUnrollOut(meta_loss, is_done[0].clone(), cfgs, inner_step[0].clone(), mask)
        return state | {"inner_step": inner_step, "length": length, "is_done": is_done}, out
