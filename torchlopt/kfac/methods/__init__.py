"""The methods by which `KFAC` can step, and the choice of one."""

from dataclasses import fields
from typing import Any

from torchlopt._stored import kfac as stored
from torchlopt.kfac.methods.base import LEARNING_RATE, Method
from torchlopt.kfac.methods.classic.method import DAMPING, OWN_SETTINGS, Classic
from torchlopt.kfac.methods.normalized.method import Normalized
from torchlopt.kfac.settings import Settings
from torchlopt.optim import adamw_settings

METHODS: dict[str, type[Method]] = {"normalized": Normalized, "classic": Classic}
BY_RULE = {kind.rule: kind for kind in METHODS.values()}


def from_arguments(
    name: str | None, lr: Any, damping: Any, momentum: Any, given: dict[str, Any]
) -> tuple[Method, dict[str, Any]]:
    """The method, and the defaults of the param groups, from the arguments of `KFAC`."""
    adamws = {key: given.pop(key) for key in adamw_settings.NAMES if key in given}
    given.pop("fused", None)
    _check_arguments(name, given, adamws)
    if momentum is not None and ("betas" in adamws or given.get("use_adaptive_momentum")):
        raise ValueError(
            f"momentum and {'betas' if adamws else 'use_adaptive_momentum'} both set the momentum. Drop one."
        )
    if given.get("initial_damping") is not None and damping is not None:
        raise ValueError("damping and initial_damping both set the first damping. Drop one.")
    if given.get("use_adaptive_damping"):
        damping = given.get("initial_damping") or damping
        given["initial_damping"] = damping or DAMPING
    if is_automatic := given["norm_constraint"] == "auto":
        given["norm_constraint"] = None
    if given["multi_device"] is None and given.get("process_group"):
        given["multi_device"] = True
    periods = {key: given.pop(key, None) for key in ("curvature_update_period", "inverse_update_period")}
    periods = {key: period for key, period in periods.items() if period is not None}
    kind = METHODS[name or "normalized"]
    given |= periods | {"format_version": kind.newest_format, "follows_saved_method": name is None}
    method = kind(scales_constraint=is_automatic, grows_periods=not periods, **given)
    return method, {
        "lr": (1.0 if method.use_adaptive_learning_rate else LEARNING_RATE) if lr is None else lr,
        "momentum": adamws.get("betas", [method.default_momentum])[0] if momentum is None else momentum,
        "damping": method.default_damping if damping is None else damping,
    }


def for_saved_group(method: Method, group: dict[str, Any]) -> Method:
    """The method that goes on from a state dict with this param group: `method` itself, if that will do."""
    kind = BY_RULE.get(group.get("rule", ""), type(method)) if method.follows_saved_method else type(method)
    version = stored.version_to_go_on_in(group, kind.newest_format)
    if (kind, version) == (type(method), method.format_version):
        return method
    settings: dict[str, Any] = vars(method) | {"format_version": version}
    return kind(**settings)


def _check_arguments(name: str | None, given: dict[str, Any], adamws: dict[str, Any]) -> None:
    if name not in (None, *METHODS):
        raise ValueError(f"method must be one of {tuple(METHODS)}, got {name!r}.")
    if unknown := sorted(given.keys() - {"decoupled_weight_decay", *(field.name for field in fields(Settings))}):
        cure = (
            'Pass method="classic" or method="normalized".' if "normalize" in unknown else "See help(torchlopt.KFAC)."
        )
        raise TypeError(f"KFAC got the unknown argument {unknown[0]!r}. {cure}")
    adamw_settings.check_adamw_settings(adamws)
    if name == "classic" and adamws:
        raise ValueError(f'{next(iter(adamws))} is AdamW\'s, and method="classic" has no use for it. Drop one.')
    classic = [key for key in OWN_SETTINGS if given.get(key)] + ["norm_constraint"] * (
        given["norm_constraint"] != "auto"
    )
    if name != "classic" and classic:
        raise ValueError(f'{classic[0]} belongs to the classic method. Pass method="classic", or leave it out.')
