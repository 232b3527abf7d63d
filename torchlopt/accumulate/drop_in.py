"""`torchlopt.MultiSteps`: gradient accumulation around any `torch.optim.Optimizer`."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchlopt._checks import check_count, check_not_negative
from torchlopt._distributed import Ranks, check_group, is_sharded, ranks_of
from torchlopt._precision import check_supported, is_supported, no_autocast, widen
from torchlopt.accumulate import saving
from torchlopt.accumulate.averages import check_accumulator_dtype
from torchlopt.accumulate.skip import SkipRule, verdict_of
from torchlopt.accumulate.window import Window
from torchlopt.optim.base import loss_for_step, only_asks_for_state, run_closure, scalar_loss
from torchlopt.optim.groups import members_of


class MultiSteps(torch.optim.Optimizer):
    """Gather k micro-batches, then step `optimizer` once on their mean.

    Call `zero_grad`, `backward` and `step` for every micro-batch, and do not divide the loss by k. The param groups
    are those of `optimizer`. Step a scheduler only `if has_updated`.

    Args:
        optimizer: Any optimizer that can step without a closure.
        every_k_schedule: k, or a function that gives it from the number of steps that `optimizer` has taken.
        use_grad_mean: False sums the weighted gradients instead.
        should_skip_update_fn: A rule such as `accumulate.skip_not_finite`. What it skips does not count toward k.
        accumulator_dtype: By default float32 or wider.
        multi_device: Average each window over the processes of `torch.distributed`. By default, if there are several.
        process_group: Those processes, if not all.
    """

    # A GradScaler then calls step() on overflow too, so that has_updated is right and the ranks stay in step.
    _step_supports_amp_scaling = True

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
        self.inner_opt = optimizer
        self._every_k, self._skip_rule = every_k_schedule, should_skip_update_fn
        self._ranks = functools.partial(ranks_of, multi_device, process_group)
        # Lightning calls our methods on a proxy, where an assignment would be lost: mutate, never rebind.
        self._window = Window(use_grad_mean, accumulator_dtype)
        self._observed: dict[str, Tensor] = {}
        self._k()
        self._tell_inner("_start_windows", self._ranks)
        # This gives the hooks' tables, where the base constructor would make groups of its own.
        super().__setstate__({})

    param_groups = property(lambda self: self.inner_opt.param_groups, doc="The inner optimizer's.")
    defaults = property(lambda self: self.inner_opt.defaults, doc="The inner optimizer's.")
    state = property(lambda self: self.inner_opt.state, doc="The inner optimizer's.")

    @property
    def has_updated(self) -> bool:
        """Whether the last call of `step` or `flush` stepped the inner optimizer."""
        return self._window.counters["has_updated"]

    @property
    def mini_step(self) -> int:
        """The micro-batches in the open window."""
        return self._window.counters["mini_step"]

    @property
    def gradient_step(self) -> int:
        """The steps that the inner optimizer has taken."""
        return self._window.counters["gradient_step"]

    @property
    def skip_state(self) -> Any:
        """The skip rule's report on the last micro-batch."""
        return self._window.report

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add parameters to the inner optimizer."""
        self.inner_opt.add_param_group(param_group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the micro-batch's gradients. The window has its own buffers."""
        self.inner_opt.zero_grad(set_to_none)

    def observe_loss(self, loss: Tensor | float) -> None:
        """Hand over the next micro-batch's loss."""
        self._observed["loss"] = scalar_loss(loss)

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

    @torch._disable_dynamo
    @torch.no_grad()
    def flush(self) -> None:
        """Step on what the open window holds, as at the end of an epoch. An empty window does nothing."""
        self._window.counters["has_updated"] = False
        if self.mini_step:
            self._emit()

    def state_dict(self) -> dict[str, Any]:
        """The inner optimizer's, with the open window added to its entries and groups."""
        for hook in self._optimizer_state_dict_pre_hooks.values():
            hook(self)
        saved = saving.with_window(self.inner_opt, self._window, self._ranks())
        for post_hook in self._optimizer_state_dict_post_hooks.values():
            saved = post_hook(self, saved) or saved
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resume from a copy of `state_dict`. One that does not fit raises `ValueError` and changes nothing."""
        state_dict = dict(state_dict)
        for hook in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = hook(self, state_dict) or state_dict
        saving.load(self.inner_opt, self._window, self._ranks(), state_dict)
        self._observed.clear()
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)

    def __getstate__(self) -> dict[str, Any]:
        names = ("inner_opt", "_every_k", "_skip_rule", "_ranks", "_window", "_observed")
        return {name: getattr(self, name) for name in names}

    def _params(self) -> list[Tensor]:
        return list(dict.fromkeys(param for group in self.param_groups for param in group["params"]))

    def _tell_inner(self, method: str, *arguments: Any) -> None:
        """KFAC keeps a window of curvature beside ours."""
        if hasattr(self.inner_opt, method):
            getattr(self.inner_opt, method)(*arguments)

    def _k(self) -> int:
        k = self._every_k(self.gradient_step) if callable(self._every_k) else self._every_k
        k = k.item() if isinstance(k, Tensor) else k  # type: ignore[assignment]
        check_count(f"every_k_schedule({self.gradient_step})" if callable(self._every_k) else "every_k_schedule", k)
        return int(k)

    @torch._disable_dynamo
    @torch.no_grad()
    def _micro_step(self, loss: Tensor | None, weight: Tensor | float | None) -> None:
        params, ranks, k = self._params(), self._ranks(), self._k()
        grads = {param: param.grad for param in params if param.grad is not None}
        if not all(map(is_supported, grads.values())):
            for member in members_of(self.param_groups).values():
                if member.param in grads:
                    check_supported(grads[member.param], f"The gradient of {member.label}")
        size = 1.0 if weight is None else weight.item() if isinstance(weight, Tensor) else weight
        check_not_negative("weight", size)
        if grads and only_asks_for_state(self.inner_opt, grads.values()):
            self.inner_opt.step()
            return
        self._window.counters["has_updated"] = False
        self._observed.clear()
        if not grads and ranks.size == 1:
            return
        with no_autocast(params[0].device):
            if not self._accepts(grads if size else {}, size, weight is not None, ranks):
                self._tell_inner("_end_micro_batch", 0.0)
                return
            value = float(loss) if loss is not None and hasattr(self.inner_opt, "observe_loss") else None
            if any(map(is_sharded, params)):
                # The shards of one gradient need one weight, and a distributed checkpoint keeps one rank's numbers.
                size, mean_loss = ranks.mean([size, value or 0.0], params[0].device)
                value = None if value is None else mean_loss
            self._window.add(grads, size, value)
            self._tell_inner("_end_micro_batch", size)
        if self.mini_step >= k:
            self._emit()

    def _accepts(self, grads: dict[Tensor, Tensor], size: float, is_weighted: bool, ranks: Ranks) -> bool:
        """Unscale the gradients, and agree with the other ranks on whether they count."""
        scale, device = getattr(self, "grad_scale", None), self._params()[0].device
        fingerprint = 0.0
        if ranks.size > 1 and grads and (is_weighted or scale is not None):
            sharded = any(map(is_sharded, grads))
            fingerprint = 1.0 if sharded else float(torch.stack([widen(grad).norm() for grad in grads.values()]).sum())
        if scale is not None and grads:
            torch._foreach_div_(list(grads.values()), float(scale))
        skips = bool(grads) and bool(getattr(self, "found_inf", 0))
        if self._skip_rule is not None and grads:
            step = torch.tensor(self.gradient_step, dtype=torch.int32, device=device)
            verdict, self._window.report = verdict_of(self._skip_rule, list(grads.values()), step, list(grads))
            skips |= bool(verdict)
        if ranks.size == 1:
            return not skips
        factor = size / (1.0 if scale is None else float(scale))
        verdicts, factors, fingerprints = ranks.table([skips, factor, fingerprint], device).T
        if fingerprint and (fingerprints == fingerprint).all() and (factors != factor).any():
            warnings.warn(
                "The ranks differ in weight= or in their GradScaler's scale, but this micro-batch's gradients were "
                "averaged already, with equal shares. Run every micro-batch under DistributedDataParallel's no_sync(), "
                "or give all ranks the same weight.",
                stacklevel=2,
            )
        return not verdicts.any()

    def _emit(self) -> None:
        window, params = self._window, self._params()
        totals = window.join_ranks(self._ranks(), params)
        own = [param.grad for param in params]
        try:
            if totals.weight:
                for param in params:
                    param.grad = window.gradient(param)
                if totals.loss is not None:
                    self._tell_inner("observe_loss", totals.loss)
                self._tell_inner("_close_window", totals.factor)
                self.inner_opt.step()
                window.counters.update(has_updated=True, gradient_step=self.gradient_step + 1)
        finally:
            for param, grad in zip(params, own, strict=True):
                param.grad = grad
        window.clear()
        self._tell_inner("_clear_window")
