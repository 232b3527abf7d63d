"""The truncated step of a learned optimizer that trains a family of tasks."""

from functools import partial
from typing import Any

import torch
from torch import Generator, Tensor

from torchlopt._checks import check_count
from torchlopt._random import draw_seed, stream
from torchlopt._stored import meta_training as stored
from torchlopt._tree import Tree, tree_index, tree_map
from torchlopt.learned.rule import Rule, rule_name
from torchlopt.meta.records import OuterState, TruncatedUnrollOut
from torchlopt.meta.unroll import graphs
from torchlopt.meta.unroll.batch_buffers import BatchBuffer, draw_step_batches
from torchlopt.meta.unroll.batched_task import BatchedTask
from torchlopt.meta.unroll.differentiable import ReplayedStep
from torchlopt.meta.unroll.episodes import Episodes, checked_step_factors, of_slots, scale_steps
from torchlopt.meta.unroll.particles import ParticleRule
from torchlopt.meta.unroll.prefetch import Prefetcher
from torchlopt.meta.unroll.schedules import NeverEndingTruncationSchedule, TruncationSchedule
from torchlopt.meta.unroll.slots import clone_tree, device_of, repeated
from torchlopt.meta.unroll.truncated_step import Unroll, VectorizedTruncatedStep, Work
from torchlopt.meta.unroll.window import UnrollWindow, signature_of
from torchlopt.tasks.base import TaskFamily
from torchlopt.tasks.data.batches import Split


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
        replay: Record the task's and the rule's operations once and replay them, on CUDA as a graph, which
            is faster. Turn it off if their Python code does something new from time to time.
        compile: Have Inductor fuse what is replayed. That takes about a minute, and on a CPU a C++
            compiler. It changes the rounding, and no random draw.
        autocast: Run the task under `torch.autocast` with this dtype, `torch.bfloat16`. The rule stays in float32.
        step_factor: Multiply the rule's step by a factor that it is not told, drawn anew for each episode: one for
            the model ("global") or for each tensor ("tensor"). The state then has `step_factors` too.
        step_factor_range: The factor is log-uniform between these.
        length_known_at: The share of each episode that passes before the rule learns where it ends, as from
            `Helm.finish_in`. At 1 it never does. Only the rule "helm2" takes more than 0.
        epochs_per_step: The share of the training data in one batch. If it is above 0, "helm2" is told each episode's
            epochs, as `Helm` is by `epochs`.
    """

    __setstate__ = stored.set_state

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
        *,
        compile: bool = False,
        autocast: torch.dtype | None = None,
        step_factor: str | None = None,
        step_factor_range: tuple[float, float] = (0.1, 10.0),
        length_known_at: float = 0.0,
        epochs_per_step: float = 0.0,
    ) -> None:
        if not isinstance(task_family, TaskFamily):
            raise TypeError(
                f"task_family must be a TaskFamily, got {type(task_family).__name__}. "
                "Wrap one task with torchlopt.tasks.single_task_to_family."
            )
        check_count("num_tasks", num_tasks)
        check_count("random_initial_iteration_offset", random_initial_iteration_offset, minimum=0)
        if compile and not replay:
            raise ValueError("compile=True compiles what is replayed, and replay is False. Change one of them.")
        if autocast not in (None, torch.bfloat16):
            raise ValueError(f"autocast must be None or torch.bfloat16, got {autocast!r}. float16 would need a scaler.")
        self._compile, self._step_factors = compile, checked_step_factors(step_factor, step_factor_range)
        self.task_family, self.learned_opt, self.trunc_sched = task_family, learned_opt, trunc_sched
        self.num_tasks = num_tasks
        self._meta_loss_split, self._outer_data_split = meta_loss_split, outer_data_split
        self._offset, self._task_name = random_initial_iteration_offset, task_name or task_family.name
        self._tasks = BatchedTask(task_family, meta_loss_with_aux_key, replay, autocast)
        self._rule = ParticleRule(learned_opt, replay, length_known_at, epochs_per_step)
        self._replayed: ReplayedStep | None = None
        # What the window of the last unroll is bound to, and that window.
        self._window: tuple[Any, UnrollWindow] | None = None
        for split in {meta_loss_split, outer_data_split} - {None, "same_data"}:
            if task_family.datasets is not None:
                task_family.datasets.split(str(split))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_window": None}

    def outer_init(self, key: Generator) -> Tree:
        """Draw theta."""
        return self.learned_opt.init(key)

    def init_step_state(
        self, theta: Tree, outer_state: OuterState | None, key: Generator, theta_is_vector: bool = False
    ) -> Tree:
        """Every slot at the start of its first episode."""
        seed = draw_seed(key)
        state = tree_index(self._start(self._alone(theta, theta_is_vector), seed, outer_state), 0)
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
        return self._step(self._alone(theta, theta_is_vector), state, key, data, outer_state)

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
        return self._scores(repeated(state, 1), draw_seed(key), data)[0]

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
        return tree_index(self._start(repeated(thetas, 1), draw_seed(key), outer_state, length), 0)

    def _whole_episodes_of_partners(self, thetas: Tree, outer_state: OuterState, key: Generator, length: int) -> Tree:
        return self._start(thetas, draw_seed(key), outer_state, length)

    def _check_never_ends(self, estimator: str) -> None:
        if not isinstance(self.trunc_sched, NeverEndingTruncationSchedule):
            raise ValueError(
                f"{estimator} draws the episodes' lengths itself, "
                f"but its step has a {type(self.trunc_sched).__name__}. "
                "Give the step a NeverEndingTruncationSchedule()."
            )

    def _backprop_step(
        self, thetas: Tree, state: Tree, key: Generator, data: Any, outer_state: OuterState
    ) -> tuple[Tree, TruncatedUnrollOut]:
        # On a CPU a mere replay saves about what its second forward pass costs.
        pays = self._compile or graphs.can_capture(device_of(thetas))
        if not (self._tasks.replays and pays) or type(self).unroll_step is not VectorizedLOptTruncatedStep.unroll_step:
            return super()._backprop_step(thetas, state, key, data, outer_state)
        self._replayed = self._replayed or ReplayedStep(self._tasks.name, self._compile)
        return self._step(repeated(thetas, 1), state, key, data, outer_state, self._replayed)

    def _partner_scores(self, thetas: Tree, state: Tree, key: Generator, data: Any, outer_state: OuterState) -> Tensor:
        if type(self).meta_loss_batch is not VectorizedLOptTruncatedStep.meta_loss_batch:
            return super()._partner_scores(thetas, state, key, data, outer_state)
        return self._scores(state, draw_seed(key), data)

    def _scores(self, state: Tree, seed: int, data: Any) -> Tensor:
        data = self._draw(self._outer_data_split, seed, device_of(state["params"])) if data is None else data
        cfgs = tree_index(state["task_param"], 0)
        return self._tasks.scores(cfgs, state["params"], state["model_state"], data, seed).meta_loss

    def _alone(self, theta: Tree, theta_is_vector: bool) -> Tree:
        """theta with leading axes (1 partner, slots)."""
        return repeated(theta if theta_is_vector else repeated(theta, self.num_tasks), 1)

    def _split(self, name: str) -> Split | None:
        return None if (datasets := self.task_family.datasets) is None else datasets.split(name)

    def _draw(self, name: str, seed: int, device: torch.device, purpose: str = "train") -> Any:
        return draw_step_batches(self._split(name), purpose, seed, self.num_tasks, device)

    def _episodes(self, outer_state: OuterState | None) -> Episodes:
        return Episodes(self.task_family, self._rule, self.trunc_sched, self._step_factors, outer_state)

    def _start(self, thetas: Tree, seed: int, outer_state: OuterState | None, length: int | None = None) -> Tree:
        """A new episode in every slot, the same for all partners."""
        episodes = self._episodes(outer_state)
        starts = [episodes.draw(slot, seed, length) for slot in range(self.num_tasks)]
        return episodes.begin(starts, thetas)

    def _unroll(self, unroll: Unroll, state: Tree) -> Work[Tree]:
        window, episodes = self._window_for(unroll, state), self._episodes(unroll.outer_state)
        prefetcher = Prefetcher(episodes, unroll, state, window.buffers, partial(self._batch_at, unroll))
        window.load(unroll.thetas, state)
        while (first := prefetcher.steps) < unroll.length:
            unroll.record(first, window.run(prefetcher.fetch(), unroll.length))
            yield False
        stepped = window.state() | prefetcher.clock()
        return {name: stepped[name] for name in state}

    def _window_for(self, unroll: Unroll, state: Tree) -> UnrollWindow:
        is_fed = unroll.datas is not None or type(self).get_batch is not VectorizedLOptTruncatedStep.get_batch
        signature, scored = (is_fed, signature_of(unroll.thetas, state)), self._meta_loss_split
        if self._window is None or self._window[0] != signature:
            # The old window's memory goes first.
            self._window, device = None, device_of(unroll.thetas)
            buffers = [BatchBuffer(self._split("train"), "train", self.num_tasks, device, is_fed)]
            if scored is not None and scored != "same_data":
                buffers.append(BatchBuffer(self._split(scored), "score", self.num_tasks, device, is_fed=False))
            arguments = self._tasks, self._rule, unroll.thetas, state, buffers, scored is not None, self._compile
            self._window = signature, UnrollWindow(*arguments)
        return self._window[1]

    def _reset(self, episodes: Episodes, thetas: Tree, state: Tree, seed: int) -> Tree:
        if not state["is_done"].any():
            return state
        due = state["is_done"][0].nonzero()[:, 0]
        fresh = episodes.begin(episodes.draw_next(due.tolist(), seed, state, state["length"][0]), of_slots(thetas, due))
        # Never in place: a rule's state may hold one tensor twice, or a part of theta.
        return tree_map(lambda old, new: old.index_copy(1, due.to(old.device), new.to(old.dtype)), state, fresh)

    def _train(self, carried: Tree, fixed: Tree, seed: int | None = None) -> Tree:
        """One update of `carried`, and the meta-loss before it. With no `seed`, it is being recorded."""
        params, step = carried["params"], self._rule.step
        arguments = fixed["cfgs"], params, carried["model_state"], fixed.get("data")
        if seed is None:
            grads, scores = self._tasks.unrecorded("gradients", *arguments)
            step = torch.func.vmap(self._rule.step_of_partner())
        else:
            grads, scores = self._tasks.gradients(*arguments, seed=seed)
        stepped, opt_state = step(fixed["thetas"], grads, carried["opt_state"], params, scores.loss)
        if "step_factors" in fixed:
            stepped = scale_steps(params, stepped, fixed["step_factors"])
        return {"params": stepped, "model_state": scores.model_state, "opt_state": opt_state}, scores.meta_loss

    def _step(
        self,
        thetas: Tree,
        state: Tree,
        key: Generator,
        data: Any,
        outer_state: OuterState | None,
        replayed: ReplayedStep | None = None,
    ) -> tuple[Tree, TruncatedUnrollOut]:
        """The pure step, for one partner. Only `thetas` has that axis."""
        seed, episodes = draw_seed(key), self._episodes(outer_state)
        state = self._reset(episodes, thetas, repeated(state, 1), seed)
        device, cfgs = device_of(state["params"]), clone_tree(tree_index(state["task_param"], 0))
        data = self._draw("train", seed, device) if data is None else data
        carried, stepped = {name: state[name] for name in ("params", "model_state", "opt_state")}, None
        fixed = {"thetas": thetas, "cfgs": cfgs, "data": data, "step_factors": state.get("step_factors")}
        fixed = {name: value for name, value in fixed.items() if value is not None}
        if replayed is not None and self._tasks.can_batch(cfgs, state["params"], state["model_state"], data):
            stepped = replayed(self._train, carried, fixed, seed)
        carried, meta_loss = stepped or self._train(carried, fixed, seed)
        if self._meta_loss_split is not None:
            if self._meta_loss_split != "same_data":
                data = self._draw(self._meta_loss_split, seed, device, purpose="score")
            meta_loss = self._tasks.scores(cfgs, carried["params"], carried["model_state"], data, seed + 1).meta_loss
        state = tree_index(state | carried, 0)
        inner_step = state["inner_step"] + 1
        length, is_done = episodes.ends(state["length"], inner_step, seed)
        mask = torch.ones(self.num_tasks, dtype=torch.bool, device=device)
        out = TruncatedUnrollOut(meta_loss[0], is_done.clone(), cfgs, inner_step.clone(), mask)
        return state | {"inner_step": inner_step, "length": length, "is_done": is_done}, out
