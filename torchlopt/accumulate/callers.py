"""Who is reading an attribute of `MultiSteps`. Two callers need an answer that would mislead all others."""

import sys
from collections.abc import Iterator
from types import FrameType

import torch

# The attribute may be read through a wrapper, such as Accelerate's.
_DEPTH = 2


def is_grad_scaler() -> bool:
    """Whether it is a GradScaler."""
    return any(isinstance(frame.f_locals.get("self"), torch.amp.GradScaler) for frame in _readers())


def is_unflattening_checkpoint() -> bool:
    """Whether `torch.distributed.checkpoint` asks which keys of a flattened state dict it should keep."""
    return any(frame.f_code.co_name == "_unflatten_optim_state_dict" for frame in _readers())


def _readers() -> Iterator[FrameType]:
    # Past this generator, the expression that draws from it, the function above and the property.
    frame: FrameType | None = sys._getframe(3).f_back
    for _ in range(_DEPTH):
        if frame is not None:
            yield frame
            frame = frame.f_back
