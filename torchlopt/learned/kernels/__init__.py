"""The fused step of the per-element rules, in three passes that never store the network's inputs."""

from torchlopt.learned.kernels.dispatch import backend_for
from torchlopt.learned.rules.elementwise.operands import Operand
from torchlopt.learned.rules.elementwise.passes import Backend

__all__ = ["Backend", "Operand", "backend_for"]
