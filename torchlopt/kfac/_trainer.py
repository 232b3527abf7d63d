"""Noticing the weight decay that Hugging Face's `Trainer` drops when it builds `KFAC`."""

import sys
import traceback
import warnings
from collections.abc import Collection


def warn_of_dropped_decay(decays: Collection[float]) -> None:
    """Warn if a Trainer is building this optimizer, and its `weight_decay` is none of `decays`.

    Given `model` among the keywords, the Trainer discards its param groups. Only the call stack then leads to it.
    """
    trainer_class = getattr(sys.modules.get("transformers.trainer"), "Trainer", ())
    callers = (
        frame.f_locals.get("self")
        for frame, _ in traceback.walk_stack(None)
        if frame.f_code.co_name == "create_optimizer"
    )
    trainer = next((caller for caller in callers if isinstance(caller, trainer_class)), None)
    if trainer is not None and (decay := trainer.args.weight_decay) and decay not in decays:
        warnings.warn(
            f"The Trainer's weight_decay={decay} does not reach KFAC, which trains with weight_decay={max(decays)}. "
            "Set the Trainer's to 0, and put 'weight_decay' among KFAC's keywords. There it is an L2 penalty, which "
            "acts far more strongly than AdamW's decay of the same size: try 1e-5 to 1e-4.",
            stacklevel=3,
        )
