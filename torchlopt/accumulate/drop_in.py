"""`torchlopt.MultiSteps`: gradient accumulation around any `torch.optim.Optimizer`."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from torchlopt import _cuda_graph, _internals
from torchlopt._checks import check_count
from torchlopt._distributed import Ranks, check_group, is_sharded, ranks_of
from torchlopt._precision import check_supported, is_supported, no_autocast
from torchlopt.accumulate import saving, screening
from torchlopt.accumulate.averages import check_accumulator_dtype
from torchlopt.accumulate.buffers import Number
from torchlopt.accumulate.graphs import WHOLE_WINDOWS
from torchlopt.accumulate.inner import FollowsWindows
from torchlopt.accumulate.skip import SkipRule
from torchlopt.accumulate.window import GradientWindow, on_host
from torchlopt.optim.base import loss_for_step, observe, only_asks_for_state, run_closure
from torchlopt.optim.groups import members_of
from torchlopt.optim.resume import Aliases
from torchlopt.transform.chunks import readable_as
from torchlopt.transform.schedules import as_scalar

_BAD_WEIGHT = (
    "MultiSteps got a weight= on the device that was negative or not finite, and took it as 0, or a window whose "
    "weights were all 0, and stepped on a gradient of 0. To have these refused and passed over, pass Python numbers."
)
_UNEQUAL_RANKS = (
    "The ranks differ in weight= or in their GradScaler's scale, but a micro-batch's gradients were averaged already, "
    "with equal shares. Run every micro-batch under DistributedDataParallel's no_sync(), or give all ranks the same "
    "weight."
)


class MultiSteps(torch.optim.Optimizer):
    """Gather k micro-batches, then step `optimizer` once on their mean.

    Call `zero_grad`, `backward` and `step` for every micro-batch, and do not divide the loss by k. The param groups
    are those of `optimizer`. Step a scheduler only `if has_updated`. To clip a whole window's gradient, do so in a
    `register_step_pre_hook` of `optimizer`.

    Args:
        optimizer: Any optimizer that can step without a closure.
        every_k_schedule: k, or a function that gives it from the number of steps that `optimizer` has taken.
        use_grad_mean: False sums the weighted gradients instead.
        should_skip_update_fn: A rule such as `accumulate.skip_not_finite`. What it skips does not count toward k.
        accumulator_dtype: By default float32 or wider.
        multi_device: Average each window over the processes of `torch.distributed`. By default, if there are several.
        process_group: Those processes, if not all.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        every_k_schedule: int | Callable[[int], Tensor | int],
        use_grad_mean: bool = True,
        should_skip_update_fn: SkipRule | None = None,
        accumulator_dtype: torch.dtype | None = None,
        *,
        multi_device: bool | None = None,
        process_group: Any = None,
    ) -> None:
        if not isinstance(optimizer, torch.optim.Optimizer) or isinstance(optimizer, MultiSteps | torch.optim.LBFGS):
            raise TypeError(
                f"MultiSteps cannot wrap a {type(optimizer).__name__}. It needs a torch.optim.Optimizer that steps on "
                "the gradients alone. For a transform, use torchlopt.accumulate.MultiSteps."
            )
        check_accumulator_dtype(accumulator_dtype)
        check_group(multi_device, process_group)
        self.inner_opt: Any = optimizer
        self._every_k, self._skip_rule = every_k_schedule, should_skip_update_fn
        self._ranks = functools.partial(ranks_of, multi_device, process_group)
        # Lightning calls our methods on a proxy, where an assignment would be lost: mutate, never rebind.
        self._window = GradientWindow(use_grad_mean, accumulator_dtype)
        self._observed: dict[str, Any] = {}
        self._k()
        # This gives the hooks' tables, where the base constructor would make groups of its own.
        self.__setstate__({})
        if self._follower is not None:
            self._follower._start_windows(self._ranks)

    defaults = property(lambda self: self.inner_opt.defaults, doc="The inner optimizer's.")

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        """The inner optimizer's."""
        if not _internals.is_read_to_unflatten():
            return self.inner_opt.param_groups
        # It keeps only the keys that it finds here and in `state`, which it then reads once for each parameter.
        groups, self._keys["state"] = saving.saved_keys(self.inner_opt, self._window)
        return groups

    @property
    def state(self) -> Any:  # type: ignore[override]
        """The inner optimizer's."""
        return self._keys["state"] if _internals.is_read_to_unflatten() else self.inner_opt.state

    @property
    def _step_supports_amp_scaling(self) -> bool:
        # A GradScaler then calls step() on overflow too, so that has_updated is right and the ranks stay in step.
        return _internals.is_read_by_grad_scaler()

    @property
    def has_updated(self) -> bool:
        """Whether the last call of `step` or `flush` stepped the inner optimizer."""
        if not self._window.counters["has_updated"]:
            self._window.catch_up_on_replays()
        return self._window.counters["has_updated"]

    @property
    def mini_step(self) -> int:
        """The micro-batches in the open window."""
        self._window.catch_up()
        return self._window.counters["mini_step"]

    @property
    def gradient_step(self) -> int:
        """The steps that the inner optimizer has taken."""
        self._window.catch_up_on_replays()
        return self._window.counters["gradient_step"]

    @property
    def skipped_steps(self) -> int:
        """How many micro-batches this object has skipped, by its rule or for a GradScaler's overflow."""
        self._window.catch_up()
        return self._window.skipped

    @property
    def skip_state(self) -> Any:
        """The skip rule's report on the last micro-batch."""
        return self._window.report

    @property
    def stats(self) -> Any:
        """The inner optimizer's, if it has them."""
        return self.inner_opt.stats

    def finish_in(self, steps: int) -> None:
        """Tell an inner `Helm` to end `steps` windows from now."""
        self.inner_opt.finish_in(steps)

    def averaged(self) -> AbstractContextManager[None]:
        """An inner `Helm`'s block, in which the model holds the average of its weights."""
        return self.inner_opt.averaged()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add parameters to the inner optimizer."""
        self.inner_opt.add_param_group(param_group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the micro-batch's gradients. The window has its own buffers."""
        self.inner_opt.zero_grad(set_to_none)

    def observe_loss(self, loss: Tensor | float) -> None:
        """Hand over the next micro-batch's loss."""
        observe(self._observed, loss)

    def step(
        self,
        closure: Callable[[], Any] | None = None,
        *,
        loss: Tensor | float | None = None,
        weight: Tensor | float | None = None,
    ) -> Any:
        """Take in one micro-batch, and step the inner optimizer if that fills the window.

        Args:
            closure: Called once, first, with gradients enabled. Its result is returned.
            loss: The micro-batch's. A rule that reads the loss gets the window's mean.
            weight: The number of items that the loss is a mean over, such as tokens. By default 1.
        """
        result = run_closure(closure)
        self._micro_step(loss_for_step(loss, self._observed, result), weight)
        return result

    @_internals.runs_eagerly
    @torch.no_grad()
    def flush(self) -> None:
        """Step on what the open window holds, as at the end of an epoch. An empty window does nothing."""
        self._before_step()
        mini_step, params = self.mini_step, self._params()
        self._window.counters["has_updated"] = False
        if mini_step:
            self._check_capture(params)
            self._emit(params)

    def state_dict(self) -> dict[str, Any]:
        """The inner optimizer's, with the open window added to its entries and groups."""
        for hook in self._optimizer_state_dict_pre_hooks.values():
            hook(self)
        self._bad_weight.catch_up()
        saved = self._aliases().hand_out(saving.with_window(self.inner_opt, self._window, self._ranks()))
        for post_hook in self._optimizer_state_dict_post_hooks.values():
            saved = post_hook(self, saved) or saved
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resume from a copy of `state_dict`. One that does not fit raises `ValueError` and changes nothing."""
        state_dict = dict(state_dict)
        for hook in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = hook(self, state_dict) or state_dict
        with nullcontext() if self._follower is None else self._follower._loading(state_dict):
            saving.load(self.inner_opt, self._window, self._ranks(), self._aliases(), state_dict)
        self._observed.clear()
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)

    def __getstate__(self) -> dict[str, Any]:
        names = ("inner_opt", "_every_k", "_skip_rule", "_ranks", "_window", "_observed")
        return {name: getattr(self, name) for name in names}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._follower = self.inner_opt if isinstance(self.inner_opt, FollowsWindows) else None
        self._bad_weight, self._unequal_ranks = map(screening.LateWarning, (_BAD_WEIGHT, _UNEQUAL_RANKS))
        self._own_aliases = Aliases()
        self._keys: dict[str, Any] = {}

    def _aliases(self) -> Aliases:
        return getattr(self.inner_opt, "_aliases", self._own_aliases)

    def _params(self) -> list[Tensor]:
        return list(dict.fromkeys(param for group in self.inner_opt.param_groups for param in group["params"]))

    def _k(self, step: int | None = None) -> int:
        k: Any = self._every_k
        name = "every_k_schedule"
        if callable(k):
            step = self.gradient_step if step is None else step
            k, name = k(step), f"{name}({step})"
        check_count(name, k := k.item() if isinstance(k, Tensor) else k)
        return int(k)

    def _follow_trainer(self, total: int, done: int) -> None:
        """A trainer counts micro-batches, and drops a last window that is not full."""
        windows, left = self.gradient_step, total - done + self.mini_step
        while (k := self._k(windows)) <= left:
            alike = 1 if callable(self._every_k) else left // k
            windows, left = windows + alike, left - alike * k
        self.inner_opt._follow_trainer(windows, self.gradient_step)

    def _before_step(self) -> None:
        getattr(self.inner_opt, "_before_step", lambda: None)()

    def _gradients(self, params: list[Tensor]) -> dict[Tensor, Tensor]:
        grads = {param: grad for param in params if (grad := param.grad) is not None}
        if not all(map(is_supported, grads.values())):
            takes = getattr(self.inner_opt, "_takes", is_supported)
            for member in members_of(self.inner_opt.param_groups).values():
                if (grad := grads.get(member.param)) is not None and not takes(grad):
                    check_supported(grad, f"The gradient of {member.label}")
                elif grad is not None and grad.is_sparse:
                    _cuda_graph.refuse_capture(grad.device, "a gradient is sparse", "Build it with sparse=False.")
                    grads[member.param] = grad.coalesce()
        return {param: readable_as(grad, param) for param, grad in grads.items()}

    def _check_capture(self, params: list[Tensor]) -> None:
        """Refuse what only the host can decide, since a replay runs no Python."""
        device, window = params[0].device, self._window
        if not _cuda_graph.is_capturing(device):
            return
        refuse = functools.partial(_cuda_graph.refuse_capture, device)
        outside = "Capture the forward and backward passes alone, and call step() outside the graph."
        if self._skip_rule is not None or hasattr(self, "found_inf"):
            refuse("a skip rule or a GradScaler moves the end of a window, which only the host can do", outside)
        if callable(self._every_k):
            refuse("k follows a schedule, and a graph has one length", "Pass a number for k.")
        if self._ranks().size > 1:
            refuse("the ranks compare their windows on the host", "If DDP averages already, pass multi_device=False.")
        if self._follower is not None:
            refuse(f"{type(self.inner_opt).__name__} keeps its share of the window on the host", outside)
        if any(param.device != device for param in params):
            refuse("its parameters lie on several devices", "Give each device an optimizer of its own.")
        if window.counters["mini_step"] and not window.on_device.is_open_in_graph:
            refuse("its window began outside the graph", WHOLE_WINDOWS)

    @_internals.runs_eagerly
    @torch.no_grad()
    def _micro_step(self, loss: Tensor | None, given_weight: Number | None) -> None:
        window, params, ranks = self._window, self._params(), self._ranks()
        self._before_step()
        self._check_capture(params)
        window.catch_up_on_replays()
        device, k, grads = params[0].device, self._k(), self._gradients(params)
        sparse = {param: grad for param, grad in grads.items() if grad.is_sparse}
        # Coalescing has waited for the device already.
        must_read = self._follower is not None or bool(sparse or window.sparse)
        weight = screening.checked_weight(given_weight, device, must_read, self._bad_weight)
        if grads and only_asks_for_state(self.inner_opt, grads.values()):
            self.inner_opt.step()
            return
        loss_number = self._loss_number(loss, device)
        window.counters["has_updated"] = False
        self._observed.clear()
        if not grads and ranks.size == 1:
            return
        window.begin_micro_batch(device)
        with no_autocast(device):
            grads |= {param: grad.values() for param, grad in sparse.items()}
            grads, skips = self._screen(grads, weight, given_weight is not None, ranks, device)
            skips = bool(skips) if must_read or _cuda_graph.may_read(device) else skips
            grads |= {param: screening.with_values(grad, grads[param]) for param, grad in sparse.items()}
            if skips is True:
                weight = 0.0
                window.count_skips(1)
            else:
                if ranks.size > 1 and any(map(is_sharded, params)):
                    weight, loss_number = _mean_over_ranks(ranks, device, weight, loss_number)
                window.add(grads, weight, loss_number, None if skips is False else skips)
            if self._follower is not None:
                self._follower._end_micro_batch(on_host(weight))
        # A window whose skips are decided on the device waits for them only once it may be full.
        if window.counters["mini_step"] >= k and self.mini_step >= k:
            self._emit(params)

    def _loss_number(self, loss: Tensor | None, device: torch.device) -> Number | None:
        if loss is None or not hasattr(self.inner_opt, "observe_loss"):
            return None
        if loss.device != device:
            _cuda_graph.refuse_capture(device, "the loss is on the host", "Pass the loss as the tensor that it was.")
        return float(loss) if _cuda_graph.may_read(loss.device) else as_scalar(loss, device)

    def _screen(
        self, grads: dict[Tensor, Tensor], weight: Number, is_weighted: bool, ranks: Ranks, device: torch.device
    ) -> tuple[dict[Tensor, Tensor], Tensor | bool]:
        """The unscaled gradients, and whether any rank skips them."""
        window, scale, found_inf = self._window, getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        skips: Any = False
        fingerprint: Number = 0.0
        if grads and (isinstance(weight, Tensor) or weight):
            if ranks.size > 1 and (is_weighted or scale is not None):
                fingerprint = screening.fingerprint_of(grads)
            if scale is not None:
                grads = screening.unscaled(grads, scale)
            if found_inf is not None:
                skips = as_scalar(found_inf, device).reshape(()) != 0
            if self._skip_rule is not None:
                step = window.gradient_step(device).clone()
                by_rule, window.report = screening.should_skip(self._skip_rule, grads, step, window.buffers)
                skips = by_rule.to(device) | skips
            if isinstance(weight, Tensor) and isinstance(skips, Tensor):
                # The mean loss of no items is NaN, and is no reason to skip.
                skips = skips & (weight > 0)
        if ranks.size > 1:
            factor = weight if scale is None else weight / as_scalar(scale, device).reshape(())
            anywhere = screening.agree(ranks, device, skips, factor, fingerprint, self._unequal_ranks)
            skips = anywhere if self._skip_rule is not None or found_inf is not None else False
        return grads, skips

    def _emit(self, params: list[Tensor]) -> None:
        window = self._window
        totals = window.join_ranks(self._ranks(), params)
        if isinstance(totals.weight, Tensor):
            self._bad_weight.give_if(totals.weight == 0)
        own = [param.grad for param in params]
        try:
            if isinstance(totals.weight, Tensor) or totals.weight:
                grads = window.gradients()
                for param in params:
                    param.grad = grads.get(param)
                if totals.loss is not None and hasattr(self.inner_opt, "observe_loss"):
                    self.inner_opt.observe_loss(totals.loss)
                if self._follower is not None:
                    self._follower._close_window(on_host(totals.factor))
                self.inner_opt.step()
                window.count_step(params[0].device)
        finally:
            for param, grad in zip(params, own, strict=True):
                param.grad = grad
        window.clear()
        if self._follower is not None:
            self._follower._clear_window()


def _mean_over_ranks(ranks: Ranks, device: torch.device, weight: Number, loss: Number | None) -> tuple[Number, Any]:
    """The shards of one gradient need one weight, and a distributed checkpoint keeps one rank's numbers."""
    ranks.sum_([both := torch.stack([as_scalar(each, device) for each in (weight, 0.0 if loss is None else loss)])])
    both /= ranks.size
    mean_weight, mean_loss = both.tolist() if _cuda_graph.may_read(device) else both.unbind()
    return mean_weight, None if loss is None else mean_loss
