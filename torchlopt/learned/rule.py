"""What every learned rule is: an architecture, whose weights are held outside it."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, TypeAlias

import torch
from torch import Generator, Tensor

from torchlopt._random import draw_seed, stream
from torchlopt.learned.group_settings import GroupSettings
from torchlopt.transform.base import Transform, picklable

Theta: TypeAlias = dict[str, Tensor]
Shape: TypeAlias = tuple[int, ...]

RULES: dict[str, type["Rule"]] = {}


class Rule(ABC):
    """A learned optimizer's architecture.

        theta = rule.init(generator)
        transform = rule.opt_fn(theta)

    A rule that is a dataclass, and sets `name`, can be saved and loaded: its fields are its settings.

    Attributes:
        needs_loss: Its `update` must be given `loss`.
        needs_num_steps: Its `init` must be given `num_steps`.
    """

    name: ClassVar[str]
    needs_loss: ClassVar[bool] = False
    needs_num_steps: ClassVar[bool] = False
    # If its step size falls to almost 0 at a planned end, the entry of the model's state that holds it.
    _last_step: ClassVar[str | None] = None
    # Meta-training tells it which tensors are tables, output layers and stacks.
    _reads_marks: ClassVar[bool] = False
    # Its first state shares no memory with the parameters. With the second, it is made from their shapes alone.
    _starts_in_new_memory: ClassVar[bool] = False
    _starts_from_shapes: ClassVar[bool] = False
    # An entry's step does not depend on how the entries are grouped into tensors.
    _is_entrywise: ClassVar[bool] = False

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        name = vars(cls).get("name")
        if name is None:
            return
        # Running a user's class definition again, as in a notebook, replaces it.
        if name in RULES and (RULES[name].__module__, RULES[name].__qualname__) != (cls.__module__, cls.__qualname__):
            raise ValueError(f"The rule name {name!r} belongs to {RULES[name].__qualname__}. Choose another.")
        RULES[name] = cls

    @abstractmethod
    def init(self, key: Generator) -> Theta:
        """Draw the weights from which meta-training starts."""

    @abstractmethod
    def opt_fn(self, theta: Theta) -> Transform:
        """The optimizer that these weights define. `vmap` and `grad` go through it, to `theta` too."""

    @property
    def frozen(self) -> tuple[str, ...]:
        """Globs over the names of weights that meta-training leaves alone."""
        return ()

    def _upgraded(self, theta: Theta) -> Theta:
        """Weights of an earlier release, in today's shapes."""
        return theta

    def _as_drop_in(self) -> tuple["Rule", float, float | None]:
        """The rule that a drop-in optimizer runs, and its default `lr` and `weight_decay`. With None it chooses."""
        return self, 1.0, 0.0

    def _group_settings(self) -> GroupSettings:
        """How a drop-in optimizer reads its param groups."""
        return GroupSettings()

    def _shapes(self) -> dict[str, Shape]:
        return {key: tuple(value.shape) for key, value in self.init(Generator()).items()}


class Weight(NamedTuple):
    """One entry of theta, and how its first value is drawn."""

    shape: Shape
    draw: Callable[[Shape, Generator], Tensor]


class DeclaredRule(Rule):
    """A rule that lists its weights, and so can check a theta without drawing one."""

    @abstractmethod
    def _weights(self) -> dict[str, Weight]: ...

    @abstractmethod
    def _transform(self, theta: Theta) -> Transform: ...

    def init(self, key: Generator) -> Theta:
        """Draw the weights from which meta-training starts, on `key`'s device."""
        source = stream(draw_seed(key))
        with source.device:
            return {name: draw(shape, source).to(key.device) for name, (shape, draw) in self._weights().items()}

    @picklable
    def opt_fn(self, theta: Theta) -> Transform:
        """The optimizer that these weights define. `vmap` and `grad` go through it, to `theta` too."""
        check_theta(self, theta := self._upgraded(theta))
        return self._transform(theta)

    def _shapes(self) -> dict[str, Shape]:
        return {name: weight.shape for name, weight in self._weights().items()}


def constant(value: float | Sequence[float], shape: Shape = ()) -> Weight:
    """A weight that starts at `value`."""
    return Weight(shape, lambda shape, _: torch.tensor(value, dtype=torch.get_default_dtype()).expand(shape).clone())


def truncated_normal(shape: Shape, inputs: int) -> Weight:
    """A weight that starts as a standard normal cut off at 2, over the root of its layer's `inputs`."""
    return Weight(
        shape, lambda shape, key: torch.nn.init.trunc_normal_(torch.empty(shape), generator=key) / inputs**0.5
    )


def normal(shape: Shape, std: float) -> Weight:
    """A weight that starts normally distributed."""
    return Weight(shape, lambda shape, key: std * torch.randn(shape, generator=key))


def uniform(shape: Shape, base: float, scale: float) -> Weight:
    """A weight that starts uniformly distributed from `base` to `base + scale`."""
    return Weight(shape, lambda shape, key: base + scale * torch.rand(shape, generator=key))


def check_needs(rule: Rule, **given: Any) -> None:
    """Refuse a `loss` or `num_steps` of None, if the rule needs it."""
    if rule.needs_num_steps and given.get("num_steps", 0) is None:
        raise ValueError(
            f"{rule_name(rule)} plans for the length of the run, and needs num_steps. "
            "Pass num_steps=N, the number of optimizer steps, to LearnedOptimizer or to init."
        )
    if rule.needs_loss and given.get("loss", 0) is None:
        raise ValueError(
            f"{rule_name(rule)} reads the loss, and was given none. Call optimizer.step(loss=loss), pass a closure "
            "that returns it, or call optimizer.observe_loss(loss) first; for a transform, update(..., loss=loss)."
        )


def rule_name(rule: object) -> str:
    """The name of `rule` in files and metrics."""
    return getattr(rule, "name", type(rule).__name__)


def settings_of(rule: Rule) -> dict[str, Any]:
    """The keywords that would build `rule` again."""
    return dataclasses.asdict(rule) if dataclasses.is_dataclass(rule) else {}


def check_theta(rule: Rule, theta: Any) -> None:
    """Refuse weights whose names or shapes are not `rule`'s."""
    if not isinstance(theta, Mapping) or not all(isinstance(value, Tensor) for value in theta.values()):
        raise TypeError(f"theta must be a dict of tensors, as rule.init returns, got {type(theta).__name__}.")
    shapes, expected = {name: tuple(value.shape) for name, value in theta.items()}, rule._shapes()
    if missing := [name for name in expected if name not in shapes]:
        raise ValueError(f"The weights lack {missing[:5]}, which {rule} needs. They belong to another rule or size.")
    if unknown := [name for name in shapes if name not in expected]:
        raise ValueError(f"The weights hold {unknown[:5]}, which {rule} lacks. They belong to another rule or size.")
    for name, shape in expected.items():
        if shapes[name] != shape:
            raise ValueError(
                f"The weight {name!r} has shape {shapes[name]}, and {rule} needs {shape}. "
                "Build the rule with the sizes that the weights were made for."
            )


def cast(theta: Theta, like: Tensor) -> Theta:
    """`theta` in the dtype and on the device of `like`."""
    return {name: value.to(like.device, like.dtype) for name, value in theta.items()}
