"""Many independent optimizers of one rule, each with its own weights, stepped in one call.

Weights, parameters, gradients and state all lead with the axes (partners, slots).
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from torchlopt._checks import check_not_negative
from torchlopt._precision import no_autocast
from torchlopt._stored import meta_training as stored
from torchlopt._tree import Tree, tree_flatten, tree_leaves
from torchlopt.learned.kernels.bound import BoundKernel
from torchlopt.learned.kernels.steps import InPlaceStep
from torchlopt.learned.rule import Rule, rule_name
from torchlopt.learned.tensorwise import TensorwiseRule
from torchlopt.meta.unroll.replay import NotReplayableError, RecordedFunction, Replayed
from torchlopt.meta.unroll.slots import overwrite, same_forms
from torchlopt.transform.base import apply_updates


class ParticleRule:
    """A rule's functions under `vmap`. It outlives any one theta, and so keeps their recordings."""

    __setstate__ = stored.set_state

    def __init__(self, rule: Rule, replay: bool, length_known_at: float = 0.0, epochs_per_step: float = 0.0) -> None:
        if not 0 <= length_known_at <= 1:
            raise ValueError(f"length_known_at is a share of the episode, from 0 to 1, got {length_known_at!r}.")
        if length_known_at and not hasattr(rule, "_told_late"):
            raise ValueError(
                f"The rule {rule_name(rule)} cannot learn of a run's end late. Leave length_known_at at 0."
            )
        check_not_negative("epochs_per_step", epochs_per_step)
        if epochs_per_step and not hasattr(rule, "_told_epochs"):
            raise ValueError(f"The rule {rule_name(rule)} cannot be told the epochs. Use helm2, or do not tell them.")
        self.rule, self._replay = rule, replay
        self._length_known_at, self._epochs_per_step = length_known_at, epochs_per_step
        self._recordings: dict[str, Replayed] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_recordings": {}}

    def init(self, thetas: Tree, params: Tree, num_steps: Tensor, marks: Mapping[str, Any] | None = None) -> Tree:
        """Each particle's first state, for its own horizon."""
        rule: Any = self.rule

        def init(theta: Tree, params: Tree, num_steps: Tensor) -> Tree:
            state = rule.opt_fn(theta).init(params, num_steps=num_steps, **marks or {})
            if self._length_known_at:
                state["model"] = rule._told_late(theta, (self._length_known_at * num_steps).long(), num_steps)
            if self._epochs_per_step:
                state["model"] |= rule._told_epochs(theta, self._epochs_per_step * num_steps)
            return state

        return torch.func.vmap(torch.func.vmap(init))(thetas, params, num_steps)

    def step(self, thetas: Tree, grads: Tree, state: Tree, params: Tree, loss: Tensor) -> tuple[Tree, Tree]:
        """The next parameters and state, in plain torch code."""
        return self.mapped(self.step_of_partner())(thetas, grads, state, params, loss)

    def step_of_partner(self) -> Callable[..., tuple[Tree, Tree]]:
        """`step`, without the axis of partners."""

        def step(theta: Tree, grads: Tree, state: Tree, params: Tree, loss: Tensor) -> tuple[Tree, Tree]:
            updates, state = self.rule.opt_fn(theta).update(grads, state, params, loss=loss)
            return apply_updates(params, updates), state

        return torch.func.vmap(step)

    def fused_step(self, thetas: Tree) -> InPlaceStep | None:
        """The step on the rule's kernel, if it has one."""
        if not isinstance(self.rule, TensorwiseRule):
            return None
        return self.rule._fused_step(thetas, particle_axes=2, over_particles=self.mapped)

    def mapped(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`vmap(function)`, replayed where it can be. Functions are told apart by name."""
        if function.__name__ not in self._recordings:
            self._recordings[function.__name__] = Replayed(
                torch.func.vmap(function), f"the rule {rule_name(self.rule)}"
            )
        replayed = self._recordings[function.__name__]

        def run(*arguments: Tree) -> Any:
            replays = self._replay and not torch.is_grad_enabled()
            replay = replayed.recording_for(*arguments) if replays else None
            return replay() if replay else replayed.function(*arguments)

        return run


class BoundParticles:
    """`rule`, bound to the tensors of `thetas` and of `state`, which it steps in place.

    It raises `NotReplayableError` if the rule has no kernel for them, and cannot be recorded.

    Attributes:
        state: What holds the rule's state from now on. A kernel lays some entries out anew.
        recording: Of the plain code, if there is no kernel.
    """

    def __init__(
        self, rule: ParticleRule, thetas: Tree, state: Tree, grads: list[Tensor], loss: Tensor, compiled: bool
    ) -> None:
        self._params, spec = tree_flatten(state["params"])
        fused = rule.fused_step(thetas)
        bound = fused.bind(spec.unflatten(grads), state["opt_state"], state["params"]) if fused else None
        self._kernel: BoundKernel | None
        self._kernel, self.state = (None, state["opt_state"]) if bound is None else bound
        self.recording: RecordedFunction | None = None
        if self._kernel is not None:
            self._present = [place for place, param in enumerate(self._params) if param.numel()]
            self._params = [self._params[place] for place in self._present]
            return
        if not rule._replay:
            raise NotReplayableError("replay is off")
        self._loss_dtype = loss.dtype
        self._fixed, fixed_spec = tree_flatten((thetas, self.state, state["params"]))
        self._targets, step = tree_leaves((state["params"], self.state)), torch.func.vmap(rule.step_of_partner())
        target_spec = tree_flatten((state["params"], self.state))[1]

        def flat(loss: Tensor, *leaves: Tensor) -> list[Tensor]:
            thetas, state, params = fixed_spec.unflatten(leaves[len(grads) :])
            return target_spec.flatten_up_to(step(thetas, spec.unflatten(leaves[: len(grads)]), state, params, loss))

        arguments = [loss, *grads, *self._fixed]
        self.recording = RecordedFunction(flat, arguments, compiled)
        if not same_forms(self.recording.flat(*arguments), self._targets):
            raise NotReplayableError("a step changes the shapes or the dtypes of the rule's state")

    def reload_theta(self) -> None:
        """Follow `thetas`, which have been overwritten."""
        if self._kernel is not None:
            self._kernel.kernel.reload_theta()

    def step(self, grads: list[Tensor], loss: Tensor) -> None:
        """The gradients must lie as those that it was bound with."""
        with no_autocast(loss.device):
            if self._kernel is not None:
                self._kernel.step(self._params, [grads[place] for place in self._present], loss)
            elif self.recording is not None:
                overwrite(self._targets, self.recording.flat(loss.to(self._loss_dtype), *grads, *self._fixed))
