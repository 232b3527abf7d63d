"""What published files leave out, from their authors' code, and which publication a file is."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple


class Omitted(NamedTuple):
    """Settings that differ from the rule's defaults, and weights that the file lacks."""

    settings: Mapping[str, Any] = {}
    weights: Mapping[str, list[float]] = {}


_MULO, _VELO_S, _CELO2_BASE = "btherien/mulo", "amoudgl/velo-s", "amoudgl/celo2-base"
# For each hub id, its rule and what its file omits. PyLO's AdafacLO holds those of mulo as its defaults.
_PUBLISHED = {
    _MULO: (
        "adafac_mlp",
        Omitted(
            {"step_mult": 0.01},
            {
                "momentum_decays": [0.15216392, 0.14245212, 0.06812963],
                "rms_decays": [0.01079706],
                "adafactor_decays": [0.18621896, -0.10864615, -0.06185547],
            },
        ),
    ),
    "diamondxl/elo": ("adafac_mlp", Omitted()),
    _VELO_S: ("velo", Omitted({"ff_mult": 1.0})),
    _CELO2_BASE: ("celo2", Omitted()),
}


def omitted(path: Path, rule: str, sizes: Mapping[str, Any], is_pylo: bool, given: Mapping[str, Any]) -> Omitted:
    """Go by the hub id, which the cache's or a download's folder shows, or else by the sizes, with a warning."""
    if rule == "adafac_mlp" and not is_pylo:
        # A flax file holds its own decays.
        return Omitted()
    for hub_id, (its_rule, known) in _PUBLISHED.items():
        if rule == its_rule and _comes_from(hub_id, path):
            if hub_id == _CELO2_BASE:
                raise ValueError("It holds Celo2-base, a rule that torchlopt lacks. Use amoudgl/celo2.")
            return known
    if rule == "adafac_mlp":
        is_default = sizes == {"hidden_size": 32, "hidden_layers": 2}
        if "step_mult" not in given:
            taken = f"PyLO's default, {_MULO}: step_mult=0.01" if is_default else "your own: step_mult=0.001"
            _warn(path, f"{taken} and {'its' if is_default else 'the initial'} decays", "step_mult")
        return _PUBLISHED[_MULO][1] if is_default else Omitted()
    if rule == "velo" and (sizes["lstm_hidden_size"], sizes["param_inits"]) == (64, 32) and "ff_mult" not in given:
        _warn(path, f"{_VELO_S}: ff_mult=1", "ff_mult")
        return _PUBLISHED[_VELO_S][1]
    return Omitted()


def _comes_from(hub_id: str, path: Path) -> bool:
    folders = [part.lower() for part in path.absolute().parent.parts]
    in_cache = f"models--{hub_id.replace('/', '--')}" in folders
    return in_cache or folders[-1] == hub_id.partition("/")[2]


def _warn(path: Path, taken_for: str, setting: str) -> None:
    warnings.warn(
        f"{path} does not hold its settings. By its sizes, the weights are taken for {taken_for}. "
        f"Give their hub id, or confirm with torchlopt.learned.load(path, {setting}=...).",
        stacklevel=4,
    )
