"""`torchlopt convert`: published weights into one file of ours. It needs no Hydra."""

import argparse
import json
from pathlib import Path
from typing import Any

from torchlopt import learned
from torchlopt.experiments.errors import RunError


def main() -> None:
    """Run the command."""
    parser = argparse.ArgumentParser(
        description="Convert flax's or PyLO's weights to a file that holds its rule and settings too.",
        epilog="example: torchlopt convert amoudgl/celo celo.safetensors",
    )
    parser.add_argument("source", nargs="+", help="a file, a folder or a Hugging Face id; two for PyLO's VeLO")
    parser.add_argument("target", type=Path, help="the file to write")
    parser.add_argument(
        "--set", action="append", default=[], type=_setting, metavar="KEY=VALUE", help="a setting of the rule"
    )
    parser.add_argument("--force", action="store_true", help="replace the target if it exists")
    arguments = parser.parse_intermixed_args()
    if arguments.target.exists() and not arguments.force:
        raise RunError(f"{arguments.target} exists. Choose another name, or add --force.")
    try:
        rule, theta = learned.load(arguments.source, **dict(arguments.set))
        learned.save(arguments.target, rule, theta)
    except (ValueError, OSError, ImportError) as error:
        raise RunError(str(error)) from None
    print(f"Wrote {arguments.target}: {rule}")


def _setting(text: str) -> tuple[str, Any]:
    key, separator, value = text.partition("=")
    if not separator:
        raise argparse.ArgumentTypeError(f"{text!r} must be KEY=VALUE")
    try:
        return key, json.loads(value.lower())
    except ValueError:
        return key, value
