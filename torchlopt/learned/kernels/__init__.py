"""The fused step of the per-element rules, in three passes that never store the network's inputs."""

from torchlopt.learned.kernels.choice import backend_for
from torchlopt.learned.kernels.operands import Operand
from torchlopt.learned.kernels.passes import Backend

__all__ = ["Backend", "Operand", "backend_for"]
