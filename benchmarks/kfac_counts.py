"""What a whole training step with K-FAC would ask of a GPU, counted on a CPU: its operations, and its waits.

python benchmarks/kfac_counts.py        GPT-2's 12 layers, at a width of 768
"""

from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import torchlopt
from torchlopt._tree import tree_leaves
from torchlopt.learned.kernels import dispatch, tensor_table

# On a GPU each of these waits for the device.
_WAITS = {
    "_local_scalar_dense",
    "nonzero",
    "bincount",
    "equal",
    "_linalg_eigh",
    "_linalg_check_errors",
    "masked_select",
}


class Counts(TorchDispatchMode):
    operations = waits = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), func.overloadpacket.__name__
        self.waits += name in _WAITS
        computes = not func.is_view and not any(word in name for word in ("empty", "_unsafe_view"))
        self.operations += computes and any(map(torch.is_tensor, tree_leaves((args, result))))
        return result

    def count_launch(self, program: Any, programs: int, *arguments: Any, **constants: Any) -> None:
        """A Triton program is counted, and not run. So the model stays as it is."""
        self.operations += programs > 0


def counted(build: Callable[[Any], Any], steps: int, width: int) -> list[Counts]:
    """The steps after the first two."""
    config = transformers.GPT2Config(n_embd=width, n_head=4, n_positions=16, vocab_size=4099)
    model, tokens = transformers.GPT2LMHeadModel(config).eval(), torch.arange(16).view(2, 8)
    optimizer, counts = build(model), [Counts() for _ in range(2 + steps)]
    for each in counts:
        with each, dispatch.triton_anywhere(), mock.patch.object(tensor_table, "launch", each.count_launch):
            optimizer.zero_grad()
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
    return counts[2:]


def gpt2_counts(width: int = 768) -> dict[str, Counts]:
    (plain,) = counted(lambda model: torch.optim.SGD(model.parameters(), foreach=False), 1, width)
    periods: dict[str, Any] = {"curvature_update_period": 2, "inverse_update_period": 2}
    inverting, preconditioning = counted(lambda model: torchlopt.KFAC(model, **periods), 2, width)
    return {"SGD": plain, "K-FAC that preconditions": preconditioning, "K-FAC that measures and inverts": inverting}


if __name__ == "__main__":
    for label, found in gpt2_counts().items():
        print(f"{label}: {found.operations} operations, {found.waits} waits")
