"""`Helm`: the optimizer that needs no learning rate, no schedule and no run length."""

import warnings
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from torchlopt._checks import check_positive
from torchlopt.learned.helm.average import WeightAverage, with_average_of
from torchlopt.learned.helm.budget import MOMENTUM_DTYPES
from torchlopt.learned.helm.group_settings import HelmSettings, read_signals
from torchlopt.learned.helm.length import PlansRun
from torchlopt.learned.helm.rule import Helm2
from torchlopt.learned.io import Source
from torchlopt.learned.io.sources import DEFAULT_WEIGHTS
from torchlopt.learned.kernels.steps import own_state
from torchlopt.learned.optimizer import LearnedOptimizer
from torchlopt.learned.rule import Rule, Theta, rule_name
from torchlopt.optim import adamw_settings
from torchlopt.optim.groups import Member, members_of
from torchlopt.optim.state import SplitState, StateLayout


class Helm(PlansRun, LearnedOptimizer):
    """Train or fine-tune in an ordinary PyTorch loop, with no learning rate or schedule to tune.

        optimizer = Helm(model)

    For a matrix `W`, with `g` its gradient over that gradient's usual size:

        m  <- m + momentum_rate * (g - m)
        L  <- running mean of g @ inverse(R) @ g.T          (both in diagonal blocks of 128, at a mean eigenvalue of 1)
        R  <- running mean of g.T @ inverse(L) @ g
        d   = (L + damping)**-0.5 @ (m + lookahead * (g - m)) @ (R + damping)**-0.5
        d   = clamp(d / rms(d), -5, 5)                      (in each tile of 128 x 128)
        W  <- W - lr * step * (d + decay * W)               (Helm's own decay acts only where d * W > 0)

        step = schedule * min(guess * gain, about a tenth of rms(W))

    A vector is scaled entry by entry, as in Adam, and an embedding table row by row. `guess` follows from the tensor's
    kind, shape and first values, and is far smaller if they look pretrained. A small network, which was meta-trained,
    watches the gradient's slope along the recent path, and sets each tensor's `gain`, momentum, lookahead, damping and
    decay. With `epochs`, fresh tensors decay more and pretrained ones step less. "How Helm works" has the rest.

    A step whose gradient or loss is not finite is skipped, with a warning.

    Args:
        params: A module, whose lookup tables, output layer and stacks of experts it then knows. Or parameters,
            named parameters or param groups, which may say `embedding`, `output`, `stack`, `jax_layout` or
            `pretrained`.
        num_steps: The number of optimizer steps in the whole run, if it is known. The steps then fall to 0 by its
            end. A resumed run follows this value if it differs from the one that the saved run was given.
        epochs: How often those steps pass over the training data. Helm then guards against overfitting. A resumed run
            keeps the saved value unless it is given another.
        lr: Multiplies the steps that it finds. A rate that has never reached 0.02 is taken as AdamW's, and is the
            most that a step's root mean square may be, apart from the decay.
        weight_decay: As AdamW's: a step removes this times the step size of each entry. By default Helm chooses.
        average: Keep a running average of the weights, for `averaged`. It takes one more copy of them.
        momentum_dtype: `torch.int8`, `torch.bfloat16` or `torch.float32`, for the matrices. By default it is no wider
            than the parameter, and the whole state no larger than AdamW's. float32 lifts that limit.
        weights: "helm-v2", a weight file of the rule `Helm2`, or a pair `(rule, theta)`.
        fused: Use the fused kernel where it serves. False always runs the plain torch code.
        **adamws: AdamW's other arguments, such as `betas` and `eps`. They have no effect: Helm chooses its own.
    """

    _groups_by_role = True
    _group_settings: HelmSettings
    _average: WeightAverage | None = None

    def __init__(
        self,
        params: ParamsT | nn.Module,
        num_steps: int | None = None,
        *,
        epochs: float | None = None,
        lr: float | Tensor = 1.0,
        weight_decay: float | None = None,
        average: bool = False,
        momentum_dtype: torch.dtype | None = None,
        weights: Source | tuple[Rule, Theta] = DEFAULT_WEIGHTS,
        fused: bool | None = True,
        **adamws: Any,
    ) -> None:
        if unknown := [name for name in adamws if name not in adamw_settings.NAMES]:
            raise TypeError(f"Helm got the unknown argument {unknown[0]!r}. See help(torchlopt.Helm).")
        if isinstance(num_steps, float) and num_steps < 1:
            raise ValueError(f"Helm's second argument is num_steps, got {num_steps!r}. Write lr={num_steps!r}.")
        if epochs is not None:
            check_positive("epochs", epochs)
        if not isinstance(average, bool):
            raise ValueError(f"average must be True or False, got {average!r}. Helm chooses the average's decay.")
        if momentum_dtype is not None and momentum_dtype not in MOMENTUM_DTYPES:
            raise ValueError(
                f"momentum_dtype must be torch.int8, torch.bfloat16, torch.float32 or None, got {momentum_dtype!r}."
            )
        self._momentum_dtype = momentum_dtype
        # A copy: Lightning's CLI would follow `**adamws` to the base class, and then pass us its arguments too.
        super().__init__(params, weights, num_steps, lr=lr, weight_decay=weight_decay, fused=fused, **dict(adamws))
        if not isinstance(self._rule, Helm2):
            raise ValueError(f"These weights are for the rule {rule_name(self._rule)}. Give them to LearnedOptimizer.")
        self._plan_run(num_steps, epochs)
        self._average = WeightAverage() if average else None
        if isinstance(params, nn.Module):
            self._watch(params)

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """In this block the model holds the running average of its weights, to be validated or saved.

        If Helm was given the module, BatchNorm's statistics are averaged too. Training then goes on as if nothing had
        happened. A step in the block is an error. A checkpoint that was saved in it is best loaded in it.
        """
        if self._average is None:
            raise RuntimeError("This Helm keeps no average of the weights. Build it with average=True.")
        self._hold_average(True)
        self._average.depth += 1
        try:
            yield
        finally:
            self._average.depth -= 1
            self._hold_average(False)

    @property
    def stats(self) -> dict[str, dict[str, float]]:
        """Each tensor's last "step_size", "momentum" and "weight_decay", by its name or number.

        The step size includes `lr`. In a matrix it is the root mean square of the change. This waits for the device.
        """
        members = [each for each in members_of(self.param_groups).values() if self.state.get(each.param)]
        signals = read_signals([own_state(self.state[each.param])["signals"] for each in members])
        multiplier = self._group_settings.multiplier
        rates = {id(group): float(multiplier(number, group)) for number, group in enumerate(self.param_groups)}
        return {
            each.name: {
                "step_size": rates[id(each.group)] * own["step"],
                "momentum": own["momentum"],
                "weight_decay": own["decay"],
            }
            for each, own in zip(members, signals, strict=True)
            if own["age"]
        }

    def _watch(self, model: nn.Module) -> None:
        """Know the model that the parameters belong to."""
        self._whole_model = weakref.ref(model)
        if self._average is not None:
            self._average.norms = [each for each in model.modules() if getattr(each, "running_var", None) is not None]

    def _hold_average(self, wanted: bool) -> None:
        """Outside any `averaged` block, leave the model with the average or with its own weights."""
        if self._average is None or self._average.depth or self._average.is_swapped == wanted:
            return
        for module in model.modules() if (model := self._whole_model()) is not None else ():
            # After a forward pass, FSDP2 may still hold whole parameters, and would go on using those.
            getattr(module, "reshard", lambda: None)()
        self._average.swap_(self.state, self._shared_state(), wanted)

    def _before_step(self) -> None:
        average = self._average
        if average is not None and average.depth:
            raise RuntimeError("Helm cannot step while the model holds the average. Leave the averaged() block first.")
        if average is not None and average.is_swapped:
            self._hold_average(False)
            warnings.warn(
                "The model held the average of its weights, so this one gradient was taken there. To resume exactly, "
                "load a checkpoint that was saved in `with optimizer.averaged():` in such a block too.",
                stacklevel=2,
            )

    def _after_step(self) -> None:
        if self._average is not None:
            self._average.after_step_(self.state, self._shared_state())

    def _initial_state(self, members: dict[str, Member]) -> tuple[StateLayout, SplitState]:
        layout, parts = super()._initial_state(members)
        if self._average is not None:
            self._average.add_entries_(parts, {key: member.param for key, member in members.items()})
        return layout, parts

    def _fitted(self, saved: SplitState, fresh: SplitState) -> SplitState:
        return with_average_of(saved, fresh)

    def _follow_stored_state(self) -> None:
        super()._follow_stored_state()
        if self._average is not None:
            self._average.follow_stored_state(self._shared_state())

    def __getstate__(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("_average", "_momentum_dtype")}
        return super().__getstate__() | own

    def _init_keywords(self, members: dict[str, Member]) -> dict[str, Any]:
        return super()._init_keywords(members) | {"num_steps": self._planned_steps()}

    def _restore(self, saved: SplitState, members: dict[str, Member]) -> SplitState:
        restored = super()._restore(saved, members)
        self._follow_own_length_(restored.shared)
        return restored
