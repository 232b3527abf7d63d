"""A rule on sharded parameters (DTensors): the layout of their state, and the way to its kernel or its plain code."""

import warnings
from typing import Any

import torch
from torch import Tensor

from torchlopt._distributed import ALONE, Ranks, gathered, is_sharded, layout_of, local, ranks_of_rows, row_mesh
from torchlopt._precision import widen
from torchlopt._tree import Tree, tree_map
from torchlopt.learned.guard import Guard
from torchlopt.learned.kernels.row_exchange import RowExchange
from torchlopt.learned.kernels.steps import KernelStep, own_state
from torchlopt.learned.rule import Rule, Theta, rule_name
from torchlopt.learned.tensorwise import Marks, State, TensorwiseRule
from torchlopt.optim.plan import Plan
from torchlopt.optim.state import Entries
from torchlopt.transform.base import Transform


def init(rule: Rule, transform: Transform, params: dict[str, Tensor], **extra: Any) -> Tree:
    """The first state, sharded as the rule declares."""
    if not any(map(is_sharded, params.values())) or not isinstance(rule, TensorwiseRule):
        return transform.init({key: _stand_in(rule, param) for key, param in params.items()}, **extra)
    tensors, rows = {}, row_mesh(list(params.values())) if rule._shards_by_rows else None
    # One at a time, since the whole model's state may not fit.
    for key, param in params.items():
        marks: dict[str, Any] = {name: key in extra[name] for name in Marks._fields if name in extra}
        marks |= {name: extra.get(name, {}).get(key) for name in ("pretrained", "packing")}
        state = transform.init(_stand_in(rule, param), **extra | marks)
        tensors[key] = _placed_state(rule, state["tensors"], param, rows)
    return state | {"tensors": tensors}


def bind_kernel(
    rule: TensorwiseRule, theta: Theta, guard: Guard, fused: bool, plan: Plan, grads: list[Tensor]
) -> KernelStep | None:
    """None if no kernel can step these tensors without gathering them."""
    params, exchange = [param for param in plan.params if param.numel()], None
    if rule._shards_by_rows and any(map(is_sharded, params)):
        rows, present = row_mesh(params), [grad for grad in grads if grad.numel()]
        if not ranks_of_rows([*params, *present]):
            ranks = ALONE if rows is None else Ranks(rows[0].get_group(rows[1]))
            if (exchange := RowExchange.plan(ranks, params, present)) is None:
                return None
        for key, member in plan.members.items():
            # The state was placed without these parameters in view if, say, some were added later.
            entries = plan.parts.own[key]
            placed = _placed_state(rule, own_state(entries), member.param, rows)
            entries.update((f"tensors/{name}", value) for name, value in placed.items())
    return KernelStep.bind(rule, theta, guard, fused, plan, grads, exchange)


def update(rule: Rule, transform: Transform, grads: Tree, state: Tree, params: dict[str, Tensor], **extra: Any) -> Tree:
    """`transform.update`, for which every rank gathers whatever is sharded."""
    if not any(map(is_sharded, params.values())):
        return transform.update(grads, state, params, **extra)
    warnings.warn(
        f"{rule_name(rule)} cannot step these shards where they lie, so each step gathers the whole model and its "
        "state on every rank. Helm need not if each plain parameter is the same on all ranks, and one mesh spans the "
        "others. Nor need MLP, AdafacMLP, VeLO and Celo on their kernels, if fully_shard alone has split them all.",
        stacklevel=2,
    )
    updates, stepped = transform.update(*_whole((grads, state, params)), **extra)
    return tree_map(_placed_like, (updates, stepped), (params, state))


@torch.no_grad()
def consolidate(rule: TensorwiseRule, plan: Plan) -> None:
    """Bring up to date, on every rank, the state of which each has stepped only its own part."""
    assert plan.shards is not None
    pairs = [(each.param, own_state(plan.parts.own[key])) for key, each in plan.members.items() if each.param.numel()]
    parts = [part for param, state in pairs if state for part in rule._unshared_parts(param, state, plan.shards)]
    for vector, own in parts:
        vector[: own.start], vector[own.stop :] = 0, 0
    plan.shards.sum_([vector for vector, _ in parts])


def placed_as(saved: Entries, fresh: Entries) -> Entries:
    """`saved` with each entry sharded as in `fresh`. One process, or the first release, may have kept it whole."""

    def placed(value: Any, like: Any) -> Any:
        fits = isinstance(value, Tensor) and isinstance(like, Tensor) and value.shape == like.shape
        return _placed_like(value, like) if fits else value

    return {name: placed(value, fresh.get(name)) for name, value in saved.items()}


def _stand_in(rule: Rule, param: Tensor) -> Tensor:
    """The whole parameter, or for a rule that reads no more of it, its shape."""
    return widen(local(param).new_zeros(())).expand(param.shape) if rule._starts_from_shapes else _whole(param)


def _whole(tree: Tree) -> Tree:
    return tree_map(lambda leaf: gathered(leaf) if is_sharded(leaf) else leaf, tree)


def _placed_like(value: Any, like: Any) -> Any:
    return _placed(value, layout_of(like), like.device) if is_sharded(like) else _whole(value)


def _placed_state(rule: TensorwiseRule, state: State, param: Any, rows: tuple[Any, int] | None) -> State:
    """Split as `param` is, or for a rule that shards by rows, along the mesh axis `rows`. A plain one's stays whole."""
    from torch.distributed.tensor import Replicate, Shard

    layout = layout_of(param)
    if layout and rule._shards_by_rows:
        layout = rows and (rows[0], [Shard(0) if axis == rows[1] else Replicate() for axis in range(rows[0].ndim)])

    def entry_layout(name: str) -> Any:
        if not layout or not all(type(place) in (Shard, Replicate) for place in layout[1]):
            return None
        placements = []
        for place in layout[1]:
            if place.is_shard():
                if (axis := rule._sharded_axis(name, state, param.shape, place.dim)) is None:
                    return None
                place = Shard(axis)
            placements.append(place)
        return layout[0], tuple(placements)

    return {name: _placed(value, entry_layout(name), value.device) for name, value in state.items()}


def _placed(value: Tensor, layout: Any, device: torch.device) -> Tensor:
    from torch.distributed.tensor import distribute_tensor

    if layout_of(value) == layout:
        return value
    if layout is None:
        return gathered(value)
    # It moves the value to the mesh's device, which under CPU offload is not the parameter's.
    return distribute_tensor(_whole(value).contiguous(), *layout, src_data_rank=None).to(device)
