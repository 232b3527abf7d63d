import importlib.util
import os

import pytest
import torch
from hypothesis import settings

from tests import interpreter

if not torch.cuda.is_available():
    # Read when the kernels are defined. They then run on CPU tensors.
    os.environ["TRITON_INTERPRET"] = "1"
    if importlib.util.find_spec("triton"):
        interpreter.quicken()

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request):
    return torch.device(request.param)


@pytest.fixture
def threads():
    """Sets PyTorch's thread count for one test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
