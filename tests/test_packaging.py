"""What a user installs works away from the checkout."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.helpers import ROOT

pytestmark = pytest.mark.slow

TRAIN = """
import sys, torch, torchlopt, torchlopt.conf
from torchlopt.experiments import cli

assert all(module.__file__.startswith(sys.argv[1]) for module in (torchlopt, torchlopt.conf))
sys.argv[1:] = "train optimizer=learned steps=3 out=run".split()
cli.main()
"""


@pytest.mark.parametrize("has_compiler", [True, False])
def test_a_wheel_built_from_the_sdist_trains(tmp_path, has_compiler):
    def python(*arguments, **environment):
        result = subprocess.run(
            [sys.executable, *arguments], cwd=tmp_path, env=os.environ | environment, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr
        return result

    litter = shutil.ignore_patterns(".*", "*.so", "*.egg-info", "build", "dist", "outputs", "__pycache__")
    shutil.copytree(ROOT, tmp_path / "source", ignore=litter)
    python(
        "-m",
        "build",
        "--no-isolation",
        "source",
        **({} if has_compiler else {"CC": "no-such-cc", "CXX": "no-such-c++"}),
    )
    (wheel,) = (tmp_path / "source" / "dist").glob("*-py3-none-*.whl")
    site = tmp_path / "site"
    python("-m", "pip", "install", "--no-deps", "--no-index", "--target", str(site), str(wheel))
    assert all((site / name).exists() for name in ("torchlopt/py.typed", "bin/torchlopt"))
    result = python("-W", "always::RuntimeWarning", "-c", TRAIN, str(site), PYTHONPATH=str(site))
    assert result.stderr.count("CPU kernel is not available") == (0 if has_compiler else 1)
    assert (tmp_path / "run" / "result.json").exists()
