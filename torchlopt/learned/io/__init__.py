"""Reading weights: our own files, flax's and PyLO's, from a path or from the Hugging Face hub."""

from torchlopt.learned.io.loading import Source, load

__all__ = ["Source", "load"]
