"""`ModelCurvature`: the blocks of a model's parameters, found from its modules."""

import functools
import math
import warnings
from collections.abc import Collection, Mapping

import torch
from torch import Tensor, nn

from torchlopt import _internals
from torchlopt._distributed import is_sharded
from torchlopt._precision import check_supported, working_dtype
from torchlopt.kfac.capture.modules import uses_in
from torchlopt.kfac.curvature.matrix import Curvature
from torchlopt.kfac.settings import Settings
from torchlopt.optim.groups import Member
from torchlopt.optim.state import Entries, difference

DATA_PARALLEL = (
    "K-FAC cannot see the layers of the copies that nn.DataParallel makes of a model. Use DistributedDataParallel, or "
    "one device. Hugging Face's Trainer applies nn.DataParallel whenever one process sees several GPUs: start it with "
    "torchrun or accelerate launch, or set CUDA_VISIBLE_DEVICES=0."
)
FLAT_PARAMETERS = (
    "K-FAC needs each layer's own parameters, and its groups hold flat vectors in their place, as under DeepSpeed's "
    "ZeRO or FullyShardedDataParallel. Use DistributedDataParallel, or another optimizer."
)
_MOST_GENERIC = 0.1
# How the names of entries begin that belong to no block.
_OF_THE_STEP = ("velocity", "tensors/", "has_stepped")


class ModelCurvature(Curvature):
    """The blocks of `members`. The parameters in `generic` are taken for no layer's.

    Attributes:
        names: Each parameter's name in the model, by its key.
        tagged: The parameters that belong to a layer, so that their calls are worth recording.
        fits_state: The optimizer's state is known to be laid out for these blocks.
        looks_flattened: The parameters are all vectors, and none is the model's.
    """

    def __init__(
        self,
        model: nn.Module,
        members: Mapping[str, Member],
        settings: Settings,
        generic: Collection[Tensor] = frozenset(),
    ) -> None:
        self.params = {key: member.param for key, member in members.items()}
        known = {id(param): name.replace("_orig_mod.", "") for name, param in model.named_parameters()}
        self.names = names = {key: known.get(id(member.param)) or member.label for key, member in members.items()}
        for key, param in self.params.items():
            if is_sharded(param):
                raise ValueError(
                    f"The parameter {names[key]!r} is sharded (a DTensor), and K-FAC needs whole layers. "
                    "Use DistributedDataParallel, or LearnedOptimizer, which works under FSDP2."
                )
            if _internals.is_flat_parameter(param):
                raise ValueError(FLAT_PARAMETERS)
            check_supported(param, f"The {members[key].label}")
            if param.numel() and any(
                size > 1 and not stride for size, stride in zip(param.shape, param.stride(), strict=True)
            ):
                raise ValueError(
                    f"The parameter {names[key]!r} is an expanded view, whose elements share memory, so no step can "
                    "be written to it. Build it from a .clone()."
                )
        trained = set(map(id, self.params.values()))
        for module in model.modules():
            replicates = isinstance(module, nn.DataParallel) and len(module.device_ids) > 1
            if replicates and not trained.isdisjoint(map(id, module.parameters())):
                raise ValueError(DATA_PARALLEL)
        self.looks_flattened = {p.ndim for p in self.params.values()} == {1} and trained.isdisjoint(known)
        uses = uses_in(model, {key: param for key, param in self.params.items() if param not in generic})
        super().__init__(self.params, names, uses, settings)
        layers = [block.layer for block in self.blocks if block.layer.tag != "generic"]
        self.tagged = {slot.key: self.params[slot.key] for layer in layers for slot in layer.slots}
        self._identities = [(id(param), param.shape) for param in self.params.values()]
        self.fits_state = False
        self._warned: set[int] = set()

    @property
    def device(self) -> torch.device:
        """Where the first parameter is now."""
        return next(iter(self.params.values())).device

    def likes(self) -> dict[str, Tensor]:
        """For each parameter, zeros of its shape, on its device and in its working dtype. They take no memory."""
        return {
            key: each.new_zeros((), dtype=working_dtype(each)).expand(each.shape) for key, each in self.params.items()
        }

    def is_for(self, members: Mapping[str, Member]) -> bool:
        """Whether these are its parameters, in its order and with the shapes that they had."""
        return self._identities == [(id(member.param), member.param.shape) for member in members.values()]

    def complete_state(self, stored: Mapping[Tensor, Entries]) -> dict[str, Entries]:
        """The stored state, where the parameters now are, with first values for whatever has none."""
        own, fresh = {}, functools.cache(lambda: self.init(self.params))
        for key, param in self.params.items():
            entries = stored.get(param) or fresh()[key]
            steps = {name: value for name, value in entries.items() if name.startswith(_OF_THE_STEP)}
            if "velocity" in steps and steps["velocity"].shape != param.shape:
                entries = fresh()[key]
            elif not self.fits_state and difference(entries, self.layout[key] | steps):
                # Its layer has gained or lost a bias, or has been resized.
                entries = fresh()[key] | steps
            place = param.device, working_dtype(param)
            if any(isinstance(value, Tensor) and (value.device, value.dtype) != place for value in entries.values()):
                entries = {name: v.to(*place) if isinstance(v, Tensor) else v for name, v in entries.items()}
            own[key] = entries
        return own

    def warn_of_generic_blocks(self) -> None:
        """Warn if K-FAC knows too little of the model to be worth its cost."""
        if (share := self.generic_share()) > _MOST_GENERIC:
            generic = [block for block in self.blocks if block.layer.tag == "generic"]
            largest = max(generic, key=lambda block: math.prod(block.layer.shape))
            warnings.warn(
                f"{share:.0%} of the model's elements, such as {largest.name!r}, get only generic blocks from K-FAC, "
                "which are diagonal. See optimizer.summary(), and kfac.register_layer_type for layers of your own.",
                stacklevel=4,
            )

    def warn_of_blind_spots(
        self, own: Mapping[str, Entries], grads: Mapping[str, Tensor], unseen: Collection[int]
    ) -> None:
        """Warn, once for each, of blocks whose curvature could not be measured from their calls."""
        for index, block in enumerate(self.blocks):
            lead = block.layer.lead
            if index in self._warned or (lead.key not in grads and index not in unseen):
                continue
            if not own[lead.key][f"{lead.prefix}weight"] and lead.key in grads and lead.of(grads[lead.key]).any():
                problem = "has a gradient, but does not shape the output that the declared loss reads, so it has no "
                problem += "curvature. Declare the other loss too, for better steps than its plain gradient gives."
            elif index in unseen:
                problem = "reaches the output through an operation that K-FAC does not know, so its block is "
                problem += "estimated from its gradient, less precisely. See kfac.register_layer_type."
            else:
                continue
            self._warned.add(index)
            warnings.warn(f"The parameter {block.name!r} {problem}", stacklevel=2)
