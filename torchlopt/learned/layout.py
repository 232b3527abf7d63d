"""Which axes of a tensor are factored, in PyTorch's layout or JAX's."""

from collections.abc import Collection, Mapping, Sequence

from torchlopt.learned.rule import Shape


def axes_in_jax_order(rank: int, jax_layout: bool) -> list[int]:
    """A tensor's axes in the order that JAX would hold them: (a, b, *window) stands for (*window, b, a)."""
    return list(range(rank)) if jax_layout or rank < 2 else [*range(2, rank), 1, 0]


def factored_axes(shape: Sequence[int], jax_layout: bool) -> tuple[int, int]:
    """The longest axis and the next. Of two equal ones, the later in JAX's order counts as the longer."""
    by_length = sorted(axes_in_jax_order(len(shape), jax_layout), key=lambda axis: shape[axis])
    return by_length[-1], by_length[-2]


def collapsed(shape: Sequence[int], axis: int) -> Shape:
    """`shape` after a mean over `axis` that keeps it."""
    return (*shape[:axis], 1, *shape[axis + 1 :])


def axes_of_state(shape: Sequence[int], row_shape: Sequence[int], column_shape: Sequence[int]) -> tuple[int, int]:
    """The factored axes that a state was made for. Its shapes show them, so the layout need not be kept."""
    for jax_layout in (False, True):
        longest, next_longest = factored_axes(shape, jax_layout)
        if tuple(row_shape) == collapsed(shape, longest) and tuple(column_shape) == collapsed(shape, next_longest):
            return longest, next_longest
    raise ValueError(
        f"The state does not belong to a parameter of shape {tuple(shape)}. Call init with these parameters."
    )


def layout_marks(names: Sequence[str], jax_layout: bool | Collection[str]) -> list[bool]:
    """For each named tensor, whether it is in JAX's layout."""
    if isinstance(jax_layout, bool):
        return [jax_layout] * len(names)
    if isinstance(jax_layout, str | Mapping) or not isinstance(jax_layout, Collection):
        raise TypeError(f"jax_layout must be True, False or a list of parameter names, got {jax_layout!r}.")
    marked, known = set(jax_layout), set(names)
    if unknown := [name for name in marked if name not in known]:
        raise ValueError(f"jax_layout names {unknown}, which are not among the parameters: {list(names[:20])}.")
    return [name in marked for name in names]
