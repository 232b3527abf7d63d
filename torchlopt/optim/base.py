"""What our optimizers that keep a state of their own share: the saved format, and the loss that they are handed."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import ParamsT

from torchlopt import _cuda_graph
from torchlopt._precision import check_supported, is_supported, widen
from torchlopt.optim.groups import (
    Member,
    check_saved_groups,
    check_settings,
    members_of,
    saved_shared_state,
    with_names,
)
from torchlopt.optim.resume import Aliases, refill, refill_settings, warn_of_stale_graph
from torchlopt.optim.state import Entries, SplitState


class VersionedOptimizer(torch.optim.Optimizer, ABC):
    """Each group holds the format's version, the rule's name and the shared state. The rest is in `state[p]`."""

    # The model, if all its parameters were asked for. A trainer's adapter looks in it for any that came later.
    _whole_model: Callable[[], nn.Module | None]

    def __init__(self, params: ParamsT, defaults: dict[str, Any], rule: str) -> None:
        self._rule_name = rule
        # Lightning calls our methods on a proxy, where an assignment would be lost: mutate, never rebind.
        self._observed: dict[str, Tensor] = {}
        self._cache: dict[str, Any] = {}
        self._aliases, self._whole_model = Aliases(), _no_model
        super().__init__(params, defaults)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add parameters, also in mid-run. Their state is made at the next step."""
        if isinstance(param_group, dict):
            self._check_group({**self.defaults, **with_names(param_group, self.param_groups)})
        shared = self._shared_state() if self.param_groups else {}
        super().add_param_group(param_group)
        self.param_groups[-1].update(format_version=self._format_version(), rule=self._rule_name, shared_state=shared)

    def observe_loss(self, loss: Tensor | float) -> None:
        """Hand over the loss for the next step. It takes the place of a closure's, and `step(loss=)` of both."""
        observe(self._observed, loss)

    def state_dict(self) -> dict[str, Any]:
        """The state, as for any PyTorch optimizer. Its tensors follow later steps, until a state is loaded."""
        with self.register_state_dict_post_hook(lambda _, saved: self._aliases.hand_out(saved), prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resume from a copy of `state_dict`. One that does not fit raises `ValueError` and changes nothing.

        The copy goes into the tensors that the optimizer has, a tensor `lr` included, so a CUDA graph stays valid.
        """
        restored: list[SplitState] = []
        state, groups = self.state, self.param_groups

        # The base class would round our state to the parameters' dtype, so it is carried past it.
        def take(_: torch.optim.Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
            restored.append(self._checked_copy(saved))
            emptied = [group | {"shared_state": {}} for group in saved["param_groups"]]
            return {**saved, "state": {}, "param_groups": emptied}

        def put(_: torch.optim.Optimizer) -> None:
            self._refill(state, groups, restored[0])
            self._follow_stored_state()

        with (
            torch.inference_mode(False),
            self.register_load_state_dict_pre_hook(take),
            self.register_load_state_dict_post_hook(put, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_rule_name": self._rule_name, "_observed": self._observed, "_cache": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_cache" in state:
            self._aliases, self._whole_model = Aliases(), _no_model
            self._follow_stored_state()

    @abstractmethod
    def _restore(self, saved: SplitState, members: dict[str, Member]) -> SplitState:
        """Check the saved state of `members`, and copy it to the dtypes and devices of a fresh one."""

    def _format_version(self) -> int:
        return 1

    def _rate_without_limit(self) -> float | None:
        """The default `lr` of an optimizer that takes AdamW's rates too."""
        return None

    def _follow_stored_state(self) -> None:
        """Take up a state that was loaded or unpickled, and bring it to today's format."""

    def _check_group(self, group: dict[str, Any]) -> None:
        check_settings(group)

    def _watch_horizon(self, count: Tensor, horizon: Tensor) -> None:
        """Warn once if a rule whose steps fade by a planned end has passed it."""
        if "horizon" not in self._cache:
            self._cache["horizon"] = [_cuda_graph.LateReader(), _cuda_graph.LateReader()]
        if not (readers := self._cache["horizon"]):
            return
        taken, planned = readers[0].read(count), readers[1].read(horizon)
        if planned and taken > planned:
            readers.clear()
            warnings.warn(
                f"{type(self).__name__} has passed the {int(planned)} steps that it planned for, and its steps are now "
                f"too small to train. {self._past_the_end()}",
                stacklevel=2,
            )

    def _past_the_end(self) -> str:
        return "To go on, build a new one with the num_steps that remain, and load no state."

    def _forget_run(self) -> None:
        # A graph needs the plans that it holds to live on.
        for name in self._cache.keys() - {"captured"}:
            del self._cache[name]
        self._observed.clear()

    def _refill(self, state: dict[Tensor, Entries], groups: list[dict[str, Any]], loaded: SplitState) -> None:
        """Take up the dicts and tensors that `state` and `groups` held before a load, with the `loaded` values."""
        self._aliases.separate()
        members = members_of(self.param_groups)
        live = SplitState(groups[0]["shared_state"], {key: state.get(members[key].param, {}) for key in loaded.own})
        are_kept = [refill(live.shared, loaded.shared), *(refill(live.own[key], loaded.own[key]) for key in live.own)]
        self._store(live, members)
        are_settings_seen = refill_settings(groups, self.param_groups, self.defaults)
        # A plan is also made for what the groups say of their tensors, such as their layout.
        plan_holds = all(are_kept) and state.keys() == self.state.keys() and _flags(groups) == _flags(self.param_groups)
        plan = self._cache.get("plan")
        self._forget_run()
        if plan is not None and plan_holds:
            self._cache["plan"] = plan
        if "captured" in self._cache and not (all(are_kept) and are_settings_seen):
            warn_of_stale_graph()

    def _gradients(self, members: dict[str, Member]) -> dict[str, Tensor]:
        grads = {key: grad for key, member in members.items() if (grad := member.param.grad) is not None}
        for key, grad in grads.items():
            if not self._takes(grad):
                check_supported(grad, f"The gradient of {members[key].label}")
        return grads

    def _takes(self, grad: Tensor) -> bool:
        return is_supported(grad)

    def _tracked(self, members: dict[str, Member]) -> dict[str, Member]:
        """The members that have a state, or get one at the next step."""
        return {
            key: member
            for key, member in members.items()
            if not is_lazy(member.param)
            and (member.param.requires_grad or member.param.grad is not None or member.param in self.state)
        }

    def _shared_state(self) -> Entries:
        return self.param_groups[0]["shared_state"]

    def _store(self, parts: SplitState, members: dict[str, Member]) -> None:
        for group in self.param_groups:
            group["shared_state"] = parts.shared
        self.state.update((members[key].param, entries) for key, entries in parts.own.items())

    @torch.no_grad()
    def _checked_copy(self, state_dict: dict[str, Any]) -> SplitState:
        check_saved_groups(state_dict, self.param_groups, self._rule_name, self._format_version())
        groups = []
        saved_by_param: dict[Tensor, Entries | None] = {}
        for saved, group in zip(state_dict["param_groups"], self.param_groups, strict=True):
            groups.append({**group, **saved, "params": group["params"]})
            # A schedule that ends at 0 may have rounded to just below it.
            self._check_group(groups[-1] | {"lr": abs(groups[-1]["lr"])})
            saved_by_param.update(zip(group["params"], map(state_dict["state"].get, saved["params"]), strict=True))
        members = members_of(groups)
        own = {key: entries for key, member in members.items() if (entries := saved_by_param[member.param]) is not None}
        if "captured" in self._cache:
            # What the saved run had not begun starts afresh, in the tensors that the graph holds.
            own = {key: {} for key, member in members.items() if member.param in self.state} | own
        if not own:
            return SplitState({}, {})
        return self._restore(SplitState(saved_shared_state(state_dict), own), {key: members[key] for key in own})


def observe(observed: dict[str, Any], loss: Tensor | float) -> None:
    """Keep a copy of the loss for the next step."""
    observed["loss"] = copy = scalar_loss(loss)
    observed["is_in_graph"] = _cuda_graph.is_capturing(copy.device)


def loss_for_step(given: Tensor | float | None, observed: dict[str, Tensor], closure_result: Any) -> Tensor | None:
    """The loss that was passed to `step`, or else observed, or else returned by the closure."""
    if given is None and "loss" in observed and not observed.get("is_in_graph"):
        cause = "its loss was observed outside the graph"
        _cuda_graph.refuse_capture(observed["loss"].device, cause, "Call observe_loss inside it, or pass loss=.")
    if given is None:
        given = observed.get("loss", closure_result if is_scalar(closure_result) else None)
    return None if given is None else scalar_loss(given)


def only_asks_for_state(optimizer: torch.optim.Optimizer, grads: Iterable[Tensor]) -> bool:
    """`torch.distributed.checkpoint` makes a fresh optimizer allocate by a step of zeros, which must not count."""
    return (
        not optimizer.state
        and all(_is_zero_on_the_host(group["lr"]) for group in optimizer.param_groups)
        and not any(grad.is_meta or grad.any() for grad in grads)
    )


def _no_model() -> None:
    return None


def _flags(groups: list[dict[str, Any]]) -> list[set[str]]:
    return [{name for name, value in group.items() if value is True} for group in groups]


def _is_zero_on_the_host(lr: Tensor | float) -> bool:
    # It puts a tensor on the CPU in place of one on a device.
    return lr.is_cpu and lr.view(()).tolist() == 0 if isinstance(lr, Tensor) else lr == 0


def run_closure(closure: Any) -> Any:
    """Call a step's closure, if there is one, with gradients enabled."""
    with torch.enable_grad():
        return None if closure is None else closure()


def is_scalar(value: Any) -> bool:
    return value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, Real)


def scalar_loss(loss: Any) -> Tensor:
    if not is_scalar(loss):
        found = f"a tensor of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else repr(loss)
        raise ValueError(f"loss must be one number, got {found}. Pass the mean over the batch.")
    return (
        widen(loss.detach()).reshape(()).clone()
        if isinstance(loss, Tensor)
        else torch.tensor(loss, dtype=torch.float64, device="cpu")
    )
