"""The bridge from a `Transform` to `torch.optim.Optimizer`."""

from torchlopt.optim.bridge import TransformOptimizer

__all__ = ["TransformOptimizer"]
