import shlex
import sys

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from torchlopt.experiments import cli


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Runs `torchlopt ...` in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(line):
        monkeypatch.setattr(sys, "argv", ["torchlopt", *shlex.split(line)])
        cli.main()

    return run


@pytest.fixture
def scalars():
    """Reads a run's TensorBoard log."""

    def read(folder):
        events = EventAccumulator(str(folder)).Reload()
        return {tag: [event.value for event in events.Scalars(tag)] for tag in events.Tags()["scalars"]}

    return read
