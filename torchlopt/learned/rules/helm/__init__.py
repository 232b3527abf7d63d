"""Helm: whitened momentum, steered by a small learned controller."""

from torchlopt.learned.rules.helm.rule import Helm

__all__ = ["Helm"]
