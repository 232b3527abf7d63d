"""The files that the release wrote, in one archive for each subject."""

import io
import zipfile
from pathlib import Path

import torch

DATA = Path(__file__).with_name("data")


def read(archive, name):
    with zipfile.ZipFile(DATA / f"{archive}.zip") as files:
        return files.read(name)


def load(archive, name, *, weights_only=True):
    return torch.load(io.BytesIO(read(archive, name)), weights_only=weights_only)


def extract(archive, folder):
    with zipfile.ZipFile(DATA / f"{archive}.zip") as files:
        files.extractall(folder)


def assert_reaches(found, reached, start):
    """Equal to float32 rounding, which is a share of the way gone and a few last digits of the value."""
    assert len(found) == len(reached)
    for ours, theirs, first in zip(found, reached, start, strict=True):
        way = float((theirs - first).abs().max())
        torch.testing.assert_close(ours.detach(), theirs, rtol=1e-6, atol=2e-4 * way)


def assert_heads_for(found, reached, start, least_cosine=0.97):
    """Each tensor has gone in nearly the same direction, and not much farther."""
    for ours, theirs, first in zip(found, reached, start, strict=True):
        if (way := (theirs - first).flatten()).any():
            own = (ours - first).flatten()
            cosine = torch.cosine_similarity(own, way, 0, eps=0)
            assert cosine > least_cosine, f"The directions are not close: {cosine}"
            assert own.norm() < 5 * way.norm(), f"The lengths are not close: {own.norm()}, {way.norm()}"
