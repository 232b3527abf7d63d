"""Configs that earlier releases saved, in a checkpoint or as a run's config.yaml."""

import copy
from collections.abc import Mapping
from typing import Any

from torchlopt._stored.results import without_later_defaults

_HELM_V1 = "torchlopt.learned.HelmV1"
# Keys of meta-training's `episodes` that a saved config may lack, with the values that do what its run did.
_LATER_EPISODE_KEYS = {
    "compile": False,
    "autocast": None,
    "step_factor": None,
    "step_factor_range": [0.1, 10.0],
    "length_known_at": 0.0,
    "tell_epochs": False,
}


def upgrade_config(saved: Mapping[str, Any], now: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """A copy of `saved` as it is written today. Every saved config passes here before it is compared or followed.

    Args:
        now: The config that it will be compared with. Where a difference cannot change the run, its value is taken.
    """
    config = copy.deepcopy(dict(saved))
    if isinstance(episodes := config.get("episodes"), dict):
        episodes |= {key: value for key, value in _LATER_EPISODE_KEYS.items() if key not in episodes}
    if isinstance(rule := config.get("rule"), dict) and rule.get("_target_") == "torchlopt.learned.Helm":
        rule["_target_"] = _HELM_V1
    if now is not None:
        _take_harmless_changes(config, now)
    return config


def rule_to_resume(saved: Mapping[str, Any]) -> dict[str, Any] | None:
    """The rule of a `fine-tune` that began when helm-v1 was the default, and so resumes without naming it."""
    rule = upgrade_config(saved).get("rule")
    # Only a known name is taken from the file, since a config's target is called.
    if isinstance(rule, dict) and rule.get("_target_") == _HELM_V1:
        return {"_target_": _HELM_V1, "hidden_size": rule.get("hidden_size")}
    return None


def _take_harmless_changes(was: dict[str, Any], now: Mapping[str, Any]) -> None:
    keys = []
    # An optimizer's saved state settles its method and its weights.
    if was.get("_target_") == "torchlopt.KFAC" and "method" not in was:
        was.pop("normalize", None)
        keys.append("method")
    if was.get("_target_") == "torchlopt.KFAC" and was.get("weight_decay") == 0 and now.get("weight_decay") is None:
        keys.append("weight_decay")
    if was.get("_target_") == "torchlopt.LearnedOptimizer":
        old_defaults = {"weights": "helm-v1", "weight_decay": 0}
        keys += [key for key, value in old_defaults.items() if was.get(key) == value and now.get(key) is None]
    # The range was saved only with a factor.
    if was.get("step_factor", ...) is None:
        keys.append("step_factor_range")
    # A file's encoding was guessed, and may now have to be named. Its checksum shows that it is the same file.
    if was.get("encoding", ...) is None:
        keys.append("encoding")
    # An optimizer's later settings are harmless at their defaults, and so is what a sweep would tune.
    keys += [*now.keys() - without_later_defaults(now).keys() - was.keys(), "tune"]
    if "clip" not in was and now.get("clip") is None:
        keys.append("clip")
    was |= {key: now[key] for key in keys if key in now}
    for key, inner in was.items():
        if isinstance(inner, dict) and isinstance(now.get(key), dict):
            _take_harmless_changes(inner, now[key])
