"""The rule as a pure function, which `grad` and `vmap` go through and its kernels are tested against."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from torchlopt import _rounding
from torchlopt._checks import check_count
from torchlopt._distributed import Ranks
from torchlopt._stored.learned import with_later_weights
from torchlopt.learned.group_settings import GroupSettings
from torchlopt.learned.helm import controller, momentum, shards, tiles, whitening
from torchlopt.learned.helm.cpu import CPUHelm
from torchlopt.learned.helm.geometry import BLOCK, Kind, geometry_of, geometry_of_state
from torchlopt.learned.helm.group_settings import HelmSettings
from torchlopt.learned.helm.in_place import TorchHelm
from torchlopt.learned.helm.network import MAX_HIDDEN_SIZE, network_weights
from torchlopt.learned.helm.records import DEFAULT_SETTINGS, Controls, Settings, Shapes, Signals, Sums
from torchlopt.learned.helm.schedule import Schedule, finishing_in, first_schedule
from torchlopt.learned.helm.start import start_of
from torchlopt.learned.kernels.interface import Backend, Kernel
from torchlopt.learned.rule import Theta, Weight
from torchlopt.learned.tensorwise import Leaf, Marks, Run, State, Stepped, TensorwiseRule, stacked


@dataclass(frozen=True)
class Helm2(TensorwiseRule):
    """The rule that `torchlopt.Helm` runs: whitened momentum, which a small network steers for each tensor.

    It needs no learning rate, schedule or loss, and `num_steps` is optional. Fresh weights give a hand-made rule.

    Args:
        hidden_size: Of the controller.
    """

    name: ClassVar[str] = "helm2"
    _last_step: ClassVar[str | None] = "end"
    _starts_in_new_memory: ClassVar[bool] = True
    _reads_marks: ClassVar[bool] = True
    _has_kernels: ClassVar[bool] = True
    _shards_by_rows: ClassVar[bool] = True
    _packed_keys: ClassVar[tuple[str, ...]] = ("momentum",)

    hidden_size: int = 12

    def __post_init__(self) -> None:
        check_count("hidden_size", self.hidden_size, maximum=MAX_HIDDEN_SIZE)

    def _weights(self) -> dict[str, Weight]:
        return network_weights(controller.INPUTS, self.hidden_size, controller.OUTPUTS)

    def _upgraded(self, theta: Theta) -> Theta:
        return with_later_weights(theta)

    def _as_drop_in(self) -> tuple["Helm2", float, None]:
        return self, 1.0, None

    def _group_settings(self) -> GroupSettings:
        return HelmSettings()

    def _kernel(self, backend: Backend) -> type[Kernel]:
        if backend == "triton":
            from torchlopt.learned.helm.cuda.kernel import TritonHelm

            return TritonHelm
        return CPUHelm if backend == "cpu" else TorchHelm

    def _sharded_axis(self, name: str, state: State, shape: torch.Size, axis: int) -> int | None:
        return shards.sharded_axis(name, state, shape, axis)

    def _unshared_parts(self, param: Tensor, state: State, ranks: Ranks) -> list[tuple[Tensor, slice]]:
        return shards.unshared_parts(param, state, ranks)

    def _init_model(self, theta: Theta, num_steps: Any) -> State:
        return first_schedule(num_steps, theta["output/b"])._asdict()

    def _told_late(self, theta: Theta, count: Tensor, num_steps: Tensor) -> State:
        """The model's state for a run that learns of its end only after `count` steps."""
        open_ended = first_schedule(torch.zeros_like(num_steps), theta["output/b"])
        return finishing_in(open_ended, count, num_steps - count)._replace(warmup=open_ended.warmup)._asdict()

    def _told_epochs(self, theta: Theta, epochs: Tensor) -> State:
        """What the model's state also holds in a run that has no param groups to say this: a row of `Settings`."""
        row = [*_filled(DEFAULT_SETTINGS.values(), theta["output/b"])]
        return {"settings": torch.stack(Settings(*row)._replace(epochs=epochs.to(row[0]).clamp_min(1)))}

    def _init_tensor(self, theta: Theta, param: Tensor, marks: Marks) -> State:
        geometry = geometry_of(param.shape, marks)
        shapes = geometry.state_shapes().items()
        state = {name: param.new_zeros(shape, dtype=geometry.dtype_of(name, param.dtype)) for name, shape in shapes}
        for name in state.keys() & {"left", "right"}:
            whitening.set_to_identity_(state[name][1])
        if param.numel():
            is_output = marks.output or (geometry.kind is Kind.TALL and geometry.columns >= BLOCK)
            start = start_of(param.reshape(geometry.shape)[0], marks.pretrained)
            output = is_output + (marks.output and marks.embedding)
            told = [torch.full_like(start[0], each) for each in (output, geometry.kind is Kind.TABLE)]
            state["signals"] = torch.cat([torch.stack([*start, *told]), state["signals"][len(start) + len(told) :]])
        return state

    def _steps(self, theta: Theta, leaves: list[Leaf], run: Run) -> tuple[list[Stepped], State]:
        plan = Schedule(*(run.state[name] for name in Schedule._fields))
        tensors = [_WholeTensor(leaf, run.steps_taken) for leaf in leaves]

        def columns(rows: list[Tensor]) -> tuple[Tensor, ...]:
            return stacked(rows, plan.slope).unbind(1)

        shapes = Shapes(*columns([_filled(each.geometry.as_shapes(), plan.slope) for each in tensors]))
        defaults = run.state.get("settings", _filled(DEFAULT_SETTINGS.values(), plan.slope))
        signals, controls = controller.steer(
            theta,
            Signals(*columns([leaf.state["signals"] for leaf in leaves])),
            Sums(*columns([tiles.sums_before(each).sum(0) for each in tensors])),
            shapes,
            Settings(*columns([defaults if leaf.settings is None else leaf.settings for leaf in leaves])),
            plan,
            run.steps_taken,
        )
        changes, descents = zip(*map(_step, tensors, torch.stack(controls, 1)), strict=True)
        signals = controller.after_step(signals, controls, shapes, stacked(list(descents), plan.slope))
        own = zip(changes, tensors, torch.stack(signals, 1), strict=True)
        return [(change, each.state | {"signals": row.to(change)}) for change, each, row in own], run.state


class _WholeTensor:
    """The `Operands` of one tensor. Nothing is overwritten: `state` gets new entries."""

    def __init__(self, leaf: Leaf, count: Tensor) -> None:
        self.geometry, self.leaf, self.state = geometry_of_state(leaf.param, leaf.state), leaf, dict(leaf.state)
        self._count = count

    def read(self, name: str, columns: int | None = None) -> Tensor:
        if name in ("grad", "param"):
            return getattr(self.leaf, name).reshape(self.geometry.shape)[..., :columns]
        if name == "momentum":
            stored, scales = self.state[name][..., :columns], self.state.get("momentum_scales")
            return momentum.unpack(stored.to(self.leaf.param.dtype), scales, self.geometry)
        return self.state[name][1] if name in ("left", "right") else self.state[name]

    def scaled_grad(self, scale: Tensor) -> Tensor:
        return self.read("grad") * scale

    def write(self, name: str, value: Tensor) -> None:
        if name == "momentum" and self.geometry.packing.momentum_dtype:
            places = torch.arange(value.numel(), dtype=torch.int32, device=value.device).view(self.geometry.shape)
            self.state |= momentum.pack(value, _rounding.draws(places, momentum.seed_of(self._count)), self.geometry)
        else:
            self.state[name] = value

    def spare(self, tensor: Tensor) -> None:
        return None


def _filled(values: Iterable[float], like: Tensor) -> Tensor:
    """Filled on the device, since a copy from the host would wait for it."""
    return torch.stack([like.new_full((), each) for each in values])


def _step(tensor: _WholeTensor, row: Tensor) -> tuple[Tensor, Tensor]:
    """What to subtract, and the sum towards the descent."""
    controls, geometry, state = Controls(*row.to(tensor.leaf.param)), tensor.geometry, tensor.state
    for name, gram in tiles.grams(tensor, controls).items() if geometry.kind >= Kind.TALL else ():
        moments = torch.lerp(state[name][0], gram, controls.factors_rate)
        mean_eigenvalues = whitening.traces(moments) / moments.shape[1]
        roots = whitening.inverse_roots(moments, mean_eigenvalues, controls.damping[None], geometry.block)
        state[name] = torch.stack([moments, torch.where(controls.refreshes_roots > 0, roots, state[name][1])])
    (direction, descents), param = tiles.compute_direction(tensor, controls), tiles.moderate(tensor.read("param"))
    direction = torch.addcmul(tiles.add_own_decay(tensor, direction, param, controls), controls.decay, param)
    return (controls.step * direction).reshape(tensor.leaf.param.shape), descents.sum()
