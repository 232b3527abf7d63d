"""Training runs' results that earlier releases wrote."""

import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

# Settings of optimizers that later releases added, with the values that do what the first one did.
_LATER_SETTINGS = {"embedding_lr_factor": 1, "max_precondition_dim": 10000, "decay_vectors": True}
_LATER_BETAS = {"torchlopt.experiments.muon.Muon": [0.9, 0.999], "prodigyopt.Prodigy": [0.9, 0.999]}


def upgrade_result(values: dict[str, Any]) -> dict[str, Any]:
    """With the fields that version 1 lacks, empty."""
    return {"inputs": {}, "validation": {}, "warnings": [], "data": ""} | values


def without_later_defaults(settings: Mapping[str, Any]) -> dict[str, Any]:
    """An optimizer's settings as the first release knew them, so that a sweep finds its finished runs."""
    later = _LATER_SETTINGS | {"betas": _LATER_BETAS.get(str(settings.get("_target_")), ...)}
    return {key: value for key, value in settings.items() if later.get(key, ...) != value}


def warn_of_unrecorded_inputs(names: Iterable[str], path: Path) -> None:
    """The result at `path` has no checksums of these files, so only their age can show a change."""
    for name in sorted(names):
        if Path(name).expanduser().stat().st_mtime > path.stat().st_mtime:
            print(f"Warning: {name} is newer than {path}. If it has changed, delete that result.", file=sys.stderr)
