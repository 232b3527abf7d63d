"""`torchlopt sweep`: tune each optimizer on each task alike, repeat the best with more seeds, and report."""

import argparse
import functools
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib import resources
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from torchlopt import learned
from torchlopt._extras import missing_package, needs_extra
from torchlopt.experiments import jobs, report, train
from torchlopt.experiments.criteria import Criterion
from torchlopt.experiments.errors import ChangedInputError, RunError
from torchlopt.experiments.results import FILE_NAME, load_exported, tuned_keys

_SHARED = {"threads": "1", "progress": "false", "hydra/launcher": "joblib", "rank_by": "valid_loss", "seed": "0,1,2"}
_CONTENDERS = "adamw,muon,soap,schedule_free,prodigy,kfac,helm"
_BASELINES = "adamw,muon,schedule_free,prodigy"
_EXAMPLES = """Each key=value goes to `torchlopt train -m`, whose --help lists the tasks and optimizers.

  torchlopt sweep small --out outputs/small
  torchlopt sweep nanogpt task.data.path=notes.txt --out outputs/notes
  torchlopt sweep validation optimizer=adamw,kfac optimizer.weight_decay=0,0.1 --out outputs/mine
  torchlopt sweep task=csv task.data.path=iris.csv task.data.target=species rank_by=accuracy \\
      optimizer=helm,mine.safetensors,kfac,adamw --out outputs/iris
  torchlopt sweep full hydra/launcher=submitit_slurm --out outputs/full

The first seed tunes. Run the same command again to resume."""
Overrides = dict[str, str]


def suite() -> dict[str, str]:
    """For each task of the small tier, the preset that runs it."""
    return {name: each.get("preset", each["role"]) for name, each in _benchmarks("small").items()}


def presets() -> dict[str, Overrides]:
    """The overrides that each preset stands for."""
    small, real = suite(), {name: each["role"] for name, each in _benchmarks("real").items()}
    wide = {"optimizer": f"sgd,adam,{_CONTENDERS}", "lr_factor": "0.1,0.3,1,3,10"}
    narrow = {"optimizer": _CONTENDERS, "lr_factor": "0.3,1,3"}
    baselines = {"optimizer": _BASELINES, "lr_factor": "0.5,1,2", "max_extensions": "8"}
    ours = {"optimizer": f"{_BASELINES},kfac_untuned,helm,helm_averaged"}
    once = {"lr_factor": "1", "max_extensions": "0", "seed": "0"}

    def of(tier: dict[str, str], role: str | None = None) -> Overrides:
        return {"task": ",".join(name for name in tier if role in (None, tier[name]))}

    return {
        "small": narrow | {"task": "diabetes_mlp,docs_small_transformer", "optimizer": "adam,adamw,kfac,helm"},
        "full": of(small) | wide,
        **{role: of(small, role) | wide for role in ("training", "validation", "held_out")},
        "real": of(real) | baselines,
        "real_validation": of(real, "validation") | baselines | ours,
        "real_held_out": of(real, "held_out") | baselines,
        "nanogpt": {"task": "nanogpt", "optimizer": "helm,adamw,muon"} | once,
        "gpu": narrow | {"task": "gpt2_code,resnet50_fashion", "hydra.launcher.n_jobs": "1", "threads": "null"},
    }


def main() -> None:
    """Run the command."""
    known = presets()
    arguments = _parser(known).parse_intermixed_args()
    given = dict(word.split("=", 1) for word in arguments.words if "=" in word)
    names = [word for word in arguments.words if "=" not in word] or ["small"]
    if len(names) > 1 or names[0] not in known:
        raise RunError(f"Name one preset of {', '.join(known)}, and give the rest as key=value. Got {' '.join(names)}.")
    overrides = _SHARED | known[names[0]] | given | {"out": _quoted(arguments.out)}
    if not given.keys() & {"task", "task.data.path"}:
        overrides["task"] = _with_data(overrides["task"].split(","))
    if overrides["hydra/launcher"] != "joblib" and "hydra.launcher.n_jobs" not in given:
        overrides.pop("hydra.launcher.n_jobs", None)
    try:
        criterion = Criterion.parse(overrides["rank_by"].strip("'\""))
        groups = list(_groups(overrides, arguments.config_dir, are_chosen="optimizer" in given))
        earlier = [run for path in arguments.against for run in load_exported(path)]
    except ValueError as error:
        raise RunError(str(error)) from None
    names = [name for group in groups for name in _values("optimizer", group.get("name", group["optimizer"]))]
    known_names = {name.strip("'\"") for name in names} | {run.optimizer for run in earlier}
    known_names |= {path.name for path in arguments.out.glob("*/*")}
    if arguments.baseline is not None and arguments.baseline.partition(" (")[0] not in known_names:
        raise RunError(f"--baseline {arguments.baseline} is not among the optimizers. Add it to optimizer=.")
    for run in earlier:
        if not ((folder := jobs.folder_of(run, arguments.out)) / FILE_NAME).exists():
            run.save(folder)
    failure = _run_stages(groups, arguments.out, arguments.config_dir)
    options: dict[str, Any] = {"rank_by": str(criterion), "already_said": str(failure or ""), "png": arguments.png}
    report.write_report([arguments.out], arguments.out, arguments.baseline, **options)
    if failure:
        raise failure


def _parser(known: dict[str, Overrides]) -> argparse.ArgumentParser:
    listing = "\n".join(f"  {name}: {' '.join(map('='.join, preset.items()))}" for name, preset in known.items())
    parser = argparse.ArgumentParser(
        sys.argv[0],
        usage="%(prog)s [PRESET] [key=value ...] --out FOLDER",
        description="Tune each optimizer on each task alike, repeat the best with more seeds, and write the report.",
        epilog=f"presets (by default small), all with seed=0,1,2 rank_by=valid_loss:\n{listing}\n\n{_EXAMPLES}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("words", nargs="*", help=argparse.SUPPRESS)
    parser.add_argument("--out", type=Path, required=True, help="the sweep's folder")
    parser.add_argument("--config-dir", help="a folder with your own task/ and optimizer/ configs")
    parser.add_argument(
        "--baseline", help="the optimizer that speed-ups are measured against; by default adam, or adamw"
    )
    parser.add_argument(
        "--against", type=Path, action="append", default=[], metavar="FILE", help="stored results, to count as done"
    )
    parser.add_argument("--png", action="store_true", help="also write each plot as a PNG file")
    return parser


def _with_data(tasks: list[str]) -> str:
    """A preset's tasks, but for those that read a file which the user has not brought."""
    paths = {name: _task_configs()[name].get("data", {}).get("path") for name in tasks}
    absent = {name: path for name, path in paths.items() if path and not Path(path).is_file()}
    for name, path in absent.items():
        message = f"{name} needs the file {path}. Put it there, or give task={name} task.data.path=FILE."
        if len(absent) == len(tasks):
            raise RunError(message)
        print(f"Left out: {message}", file=sys.stderr)
    return ",".join(name for name in tasks if name not in absent)


def _run_stages(groups: list[Overrides], out: Path, config_dir: str | None) -> RunError | None:
    """Try the grid, widen it, and repeat the best. Gives the first failure that left the other runs going."""
    first, *others = _values("seed", groups[0]["seed"])
    stages = [{"seed": first}, {"seed": first, "lr_factor": "extend"}]
    stages += [{"seed": ",".join(others), "lr_factor": "best"}] if others else []
    failure = None
    for overrides in (group | stage for stage in stages for group in groups):
        sys.argv[1:] = ["--multirun", *map("=".join, overrides.items())]
        sys.argv += ["--config-dir", config_dir] if config_dir else []
        try:
            train.main()
        except RunError as error:
            failure = failure or error
            if isinstance(error, ChangedInputError) or not any(out.glob(f"*/*/*/{FILE_NAME}")):
                raise
    return failure


def _groups(overrides: Overrides, config_dir: str | None, are_chosen: bool) -> Iterator[Overrides]:
    """Optimizers with the same overrides. A setting goes to those that have it, and the grid to the tuned ones."""
    settings = {key: key.split(".")[1] for key in overrides if key.startswith("optimizer.")}
    groups: dict[tuple[tuple[str, str], ...], list[str]] = {}
    unused = set(settings)
    for name in _values("optimizer", overrides["optimizer"]):
        own = {key: value for key, value in overrides.items() if key != "optimizer"}
        if (config := _optimizer_config(name, config_dir)) is None and Path(path := name.strip("'\"")).exists():
            own |= {"optimizer.weights": _quoted(path), "name": _quoted(path)}
            name = _option_that_runs(Path(path))
            config = _optimizer_config(name, config_dir)
        # With no config, Hydra will say what is wrong with the name.
        lacks = set() if config is None else {key for key, setting in settings.items() if setting not in config}
        unused &= lacks
        if config is not None and (package := missing_package(config.get("_target_"))):
            if are_chosen:
                raise ValueError(needs_extra(name, package))
            print(f"Left out: {needs_extra(name, package)}", file=sys.stderr)
            continue
        own = {key: value for key, value in own.items() if key not in lacks}
        if (
            config is not None
            and config.get("tune", True) is not True
            and "lr" not in tuned_keys(config)
            and "optimizer.tune" not in own
        ):
            own["lr_factor"] = "1"
        groups.setdefault(tuple(own.items()), []).append(name)
    if unused:
        raise ValueError(f"None of {overrides['optimizer']} has the key {min(unused)!r}. To add it, put + before it.")
    return (dict(own) | {"optimizer": ",".join(names)} for own, names in groups.items())


def _option_that_runs(weights: Path) -> str:
    # A published file may load only with the run's settings. If it is broken, the run will say so.
    with suppress(ValueError, OSError, ImportError):
        if isinstance(learned.load(weights)[0], learned.Helm2):
            return "helm"
    return "learned_untuned"


def _optimizer_config(name: str, config_dir: str | None) -> dict[str, Any] | None:
    folders = [f"hydra.searchpath=[{_quoted(f'file://{Path(config_dir).resolve()}')}]"] if config_dir else []
    try:
        with hydra.initialize_config_module("torchlopt.conf", version_base="1.3"):
            config: Any = OmegaConf.to_container(hydra.compose("train", [f"optimizer={name}", *folders]).optimizer)
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError, OSError):
        return None
    return config


@functools.cache
def _task_configs() -> dict[str, dict[str, Any]]:
    files = sorted(resources.files("torchlopt.conf").joinpath("task").iterdir(), key=lambda file: file.name)
    return {file.name.removesuffix(".yaml"): yaml.safe_load(file.read_text()) for file in files}


def _benchmarks(tier: str) -> dict[str, dict[str, Any]]:
    found = {name: config.get("benchmark") for name, config in _task_configs().items()}
    return {name: each for name, each in found.items() if each and each.get("tier", "small") == tier}


def _quoted(text: object) -> str:
    return "'" + str(text).replace("'", "\\'") + "'"


def _values(key: str, text: str) -> list[str]:
    try:
        override = OverridesParser.create().parse_overrides([f"{key}={text}"])[0]
        return list(override.sweep_string_iterator()) if override.is_sweep_override() else [text]
    except HydraException:
        example = "0,1,2" if key == "seed" else "adamw,kfac"
        raise RunError(f"{key}={text} cannot be read. Write {key}={example}.") from None
