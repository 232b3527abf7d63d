"""Weight files: safetensors, with the format version, the rule and its settings in the metadata."""

import json
import os
from collections.abc import Mapping
from typing import Any

import torch

from torchlopt._files import FileFormat, json_entry, shapes_in, write_tensor_file
from torchlopt._precision import WORKING_DTYPES
from torchlopt.learned.rule import RULES, Rule, Theta, check_theta, rule_name, settings_of

WEIGHTS = FileFormat("torchlopt-weights", version=1, max_bytes=2**30, max_header_bytes=2**20)


def save(path: str | os.PathLike[str], rule: Rule, theta: Theta, *, gen_id: str = "", step: int = 0) -> None:
    """Write `rule` and its weights to one file. It is replaced whole or not at all.

    `gen_id` and `step` record the run and the outer iteration that the weights come from.
    """
    check_savable(rule)
    check_theta(rule, theta)
    check_values(theta)
    metadata = {"rule": rule.name, "settings": json.dumps(settings_of(rule)), "gen_id": gen_id, "step": str(step)}
    write_tensor_file(path, WEIGHTS, theta, metadata)


def read(file: Any, settings: Mapping[str, Any]) -> tuple[Rule, Theta]:
    """The rule and weights in an open file that `save` wrote, with `settings` laid over the file's."""
    metadata = file.metadata()
    rule = build_rule(metadata.get("rule", ""), {**json_entry(metadata, "settings"), **settings})
    check_theta(rule, rule._upgraded({name: torch.empty(own, device="meta") for name, own in shapes_in(file).items()}))
    # The copies keep the weights from changing with the file that they were mapped from.
    theta = rule._upgraded({name: file.get_tensor(name).clone() for name in rule._shapes()})
    check_values(theta)
    return rule, theta


def check_savable(rule: Rule) -> None:
    """Refuse a rule that `load` could not build again."""
    if RULES.get(rule_name(rule)) is not type(rule):
        raise ValueError(
            f"{type(rule).__name__} cannot be saved, since a file could not name it. "
            'Make it a dataclass that inherits from torchlopt.learned.Rule and sets its own name = "...".'
        )


def check_values(theta: Theta) -> None:
    """Refuse weights that would turn every parameter into NaN."""
    for name, value in theta.items():
        if value.dtype not in WORKING_DTYPES:
            raise ValueError(f"The weight {name!r} is {value.dtype}, and must be a floating-point tensor.")
        if not value.isfinite().all():
            raise ValueError(f"The weight {name!r} is not finite. Take weights from before meta-training diverged.")


def build_rule(name: str, settings: Mapping[str, Any]) -> Rule:
    """The rule called `name`."""
    if name not in RULES:
        raise ValueError(
            f"The rule {name!r} is unknown; the known ones are {', '.join(sorted(RULES))}. "
            "Import the module that defines it, or upgrade torchlopt."
        )
    known = getattr(RULES[name], "__dataclass_fields__", {})
    try:
        return RULES[name](**settings)
    except TypeError as error:
        unknown = [key for key in settings if key not in known]
        raise ValueError(f"The rule {name!r} has no setting {unknown[0]!r}." if unknown else f"{error}.") from None
