"""What every kernel is, whatever its rule and its device: bound once to its tensors, then stepped in phases."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

from torchlopt._distributed import Ranks, is_sharded, local
from torchlopt._internals import is_zero_tensor
from torchlopt.learned.guard import Guard
from torchlopt.learned.kernels.row_exchange import RowExchange
from torchlopt.optim.step_sizes import StepSizes

# "torch" is a rule's plain code, rewritten to step in place. It serves any dtype and device.
Backend: TypeAlias = Literal["cpu", "triton", "torch"]
Phases: TypeAlias = Iterator[list[Tensor]]

# The dtypes that compiled kernels read and write, and their codes in csrc/call.h.
STORAGE = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}


@dataclass
class Binding:
    """What a kernel steps. Tensors with no elements are left out, though a shard may have none.

    Attributes:
        theta: The rule's weights, on any device.
        params: As the user has them, so perhaps DTensors.
        states: Each parameter's state, by the rule's names. With `model` and `count`, it is stepped in place.
            The list may be emptied after binding: a kernel keeps what it needs of it.
        step_sizes: Its `rows` has an entry for each of `params`.
        guard: If given, a step that it refuses changes nothing.
        shards: The ranks among which the rows of `params` are shared out, as `fully_shard` does it.
        particle_axes: Theta, the tensors and the state all lead with this many axes of independent optimizers.
        over_particles: Maps a function over one such axis.
        cache: For what depends on theta alone. Later bindings of the same theta may be handed the same dict.
        settings: `Plan.rule_settings`, with the rows of `step_sizes`. With None the defaults hold.
        exchange: Brings each rank its rows, if some of `params` lie otherwise.
    """

    rule: Any
    theta: dict[str, Tensor]
    params: list[Tensor]
    states: list[dict[str, Tensor]]
    model: dict[str, Tensor]
    count: Tensor
    step_sizes: StepSizes
    guard: Guard | None = None
    shards: Ranks | None = None
    particle_axes: int = 0
    over_particles: Callable[[Any], Any] = lambda function: function
    cache: dict[Any, Any] = field(default_factory=dict)
    settings: StepSizes | None = None
    exchange: RowExchange | None = None

    @property
    def device(self) -> torch.device:
        return self.params[0].device


class Sample(NamedTuple):
    """How a parameter and its gradient lie in memory, and the keywords of `init` that mark it. check.py draws one."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    grad_dtype: torch.dtype
    marks: tuple[str, ...] = ()
    axis_order: tuple[int, ...] | None = None
    is_misaligned: bool = False
    is_sparse: bool = False
    packing: Any = None


class Kernel(ABC):
    """One rule's step on one backend.

    Binding checks the state, and may replace its entries by ones that lie as the kernel needs. From then on the
    entries keep their addresses. Parameters and gradients come anew with each step, always with the dtypes, shapes,
    strides and 16-byte alignment of those that the kernel was bound with. They are plain memory, and under `shards`
    this rank's rows. Keep none of them: a gradient is freed after the step.

    Attributes:
        rows: For a kernel that `takes_rows`, this step's sparse gradients, by their tensor's number: rising indices
            of rows, and their values. They take the place of the gradient that comes with the step.
    """

    takes_rows: ClassVar[bool] = False
    rows: Mapping[int, tuple[Tensor, Tensor]] = MappingProxyType({})

    @classmethod
    def supports(cls, binding: Binding) -> bool:
        """Whether it can step these tensors. The backend's device and dtypes are already known to fit."""
        return not any(map(is_sharded, binding.params))

    @classmethod
    def steps_in_place(cls, binding: Binding, param: Tensor) -> bool:
        """Whether it can follow the strides of `param`, which is not contiguous. If not, it is handed a copy."""
        return False

    @classmethod
    def shrink(cls, binding: Binding, whole: Sample, state: dict[str, Tensor]) -> list[Sample]:
        """Small tensors that between them run all the code that one of the binding's does."""
        return [whole]

    def __init__(self, binding: Binding, params: list[Tensor], grads: list[Tensor]) -> None:
        self.binding = binding

    def reload_theta(self) -> None:
        """Follow `binding.theta`, which has been overwritten. With particle axes, all that a step reads stays put."""
        raise TypeError(f"{type(self).__name__} steps no particles, and keeps the weights that it was bound with.")

    @abstractmethod
    def phases(self, params: list[Tensor], grads: list[Tensor], loss: Tensor | None) -> Phases:
        """Take one step, and add it to the count. Each gradient has its parameter's strides.

        Between phases it yields the sums that the shards must add up, in place, before it goes on.
        """


def own_entry(state: dict[str, Tensor], name: str, device: torch.device, dtype: torch.dtype = torch.float32) -> Tensor:
    """This rank's part of `state[name]`, which is first replaced unless it is contiguous memory of that kind."""
    value = state[name]
    if value.dtype is not dtype or value.device != device or not is_plain_memory(local(value), contiguous=True):
        value = state[name] = torch.empty_like(
            value, dtype=dtype, device=device, memory_format=torch.contiguous_format
        ).copy_(value)
    return local(value)


def own_count(binding: Binding) -> Tensor:
    """`binding.count`, which is first replaced unless it is contiguous int64 on the parameters' device."""
    holder = {"count": binding.count}
    binding.count = own_entry(holder, "count", binding.device, torch.int64)
    leading = binding.count.shape
    shapes = (tensor.shape for tensor in (*binding.theta.values(), *binding.params))
    if len(leading) != binding.particle_axes or any(shape[: len(leading)] != leading for shape in shapes):
        raise ValueError("The weights, the parameters and the state differ in their number of particles.")
    return binding.count


def is_plain_memory(tensor: Tensor, contiguous: bool = False) -> bool:
    """Whether the bytes at its address are its values. Autograd's zeros have no bytes, and a view may negate them."""
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and not (tensor.is_neg() or is_zero_tensor(tensor))
        and (not contiguous or tensor.is_contiguous())
    )
