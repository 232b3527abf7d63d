"""`torchlopt sweep`: tune each optimizer on each task alike, repeat the best with more seeds, and report."""

import argparse
import sys
from importlib import resources
from pathlib import Path

import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from torchlopt.experiments import report, train
from torchlopt.experiments.errors import ChangedInputError, RunError

_SHARED = {"threads": "1", "progress": "false", "hydra/launcher": "joblib"}
_EXAMPLES = """Each key=value goes to `torchlopt train -m`, whose --help lists the tasks and optimizers.

  torchlopt sweep small --out outputs/small
  torchlopt sweep held_out optimizer=adam,kfac lr_factor=0.3,1,3 seed=0,1 --out outputs/mine
  torchlopt sweep task=csv task.data.path=houses.csv task.data.target=price --out outputs/houses
  torchlopt sweep full hydra/launcher=submitit_slurm --out outputs/full

The first seed tunes. Run the same command again to resume."""


def suite() -> dict[str, str]:
    """The role of each task of the suite."""
    files = sorted(resources.files("torchlopt.conf").joinpath("task").iterdir(), key=lambda file: file.name)
    configs = {file.name.removesuffix(".yaml"): yaml.safe_load(file.read_text()) for file in files}
    return {name: config["benchmark"]["role"] for name, config in configs.items() if "benchmark" in config}


def presets() -> dict[str, dict[str, str]]:
    """The overrides that each preset stands for."""
    roles = suite()
    full = {"optimizer": "sgd,adam,adamw,muon,kfac", "lr_factor": "0.1,0.3,1,3,10", "seed": "0,1,2"}
    small = {"task": "diabetes_mlp,docs_small_transformer", "optimizer": "adam,adamw,kfac"}
    return {
        "small": small | {"lr_factor": "0.3,1,3", "seed": "0,1"},
        "full": {"task": ",".join(roles), **full},
        **{
            role: {"task": ",".join(name for name in roles if roles[name] == role), **full}
            for role in ("training", "validation", "held_out")
        },
    }


def main() -> None:
    """Run the command."""
    known = presets()
    listing = "\n".join(f"  {name}: {' '.join(map('='.join, preset.items()))}" for name, preset in known.items())
    parser = argparse.ArgumentParser(
        sys.argv[0],
        usage="%(prog)s [PRESET] [key=value ...] --out FOLDER",
        description="Tune each optimizer on each task alike, repeat the best with more seeds, and write the report.",
        epilog=f"presets (by default small):\n{listing}\n\n{_EXAMPLES}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("words", nargs="*", help=argparse.SUPPRESS)
    parser.add_argument("--out", type=Path, required=True, help="the sweep's folder")
    parser.add_argument("--config-dir", help="a folder with your own task/ and optimizer/ configs")
    arguments = parser.parse_intermixed_args()
    given = dict(word.split("=", 1) for word in arguments.words if "=" in word)
    names = [word for word in arguments.words if "=" not in word] or ["small"]
    if len(names) > 1 or names[0] not in known:
        raise RunError(f"Name one preset of {', '.join(known)}, and give the rest as key=value. Got {' '.join(names)}.")
    overrides = _SHARED | known[names[0]] | given | {"out": "'" + str(arguments.out).replace("'", "\\'") + "'"}
    first, *others = _values(overrides["seed"])
    stages = [{"seed": first}, *([{"seed": ",".join(others), "lr_factor": "best"}] if others else [])]
    failure = None
    for stage in stages:
        sys.argv[1:] = ["--multirun", *map("=".join, (overrides | stage).items())]
        sys.argv += ["--config-dir", arguments.config_dir] if arguments.config_dir else []
        try:
            train.main()
        except RunError as error:
            failure = failure or error
            if isinstance(error, ChangedInputError) or not any(arguments.out.glob("*/*/*/result.json")):
                raise
    report.write_report([arguments.out], arguments.out)
    if failure:
        raise failure


def _values(seeds: str) -> list[str]:
    try:
        override = OverridesParser.create().parse_overrides([f"seed={seeds}"])[0]
        return list(override.sweep_string_iterator()) if override.is_sweep_override() else [seeds]
    except HydraException:
        raise RunError(f"seed={seeds} cannot be read. Write seed=0,1,2.") from None
