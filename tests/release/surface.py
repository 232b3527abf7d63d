"""The public surface as plain data, and the changes to it that would break a program."""

import dataclasses
import importlib
import inspect
import re
from itertools import zip_longest

from tests.release import commands

# The packages of the API reference, and three more that users import from.
PACKAGES = [
    "torchlopt",
    *(f"torchlopt.{name}" for name in ("learned", "kfac", "accumulate", "meta", "tasks", "hosts")),
    *(f"torchlopt.{name}" for name in ("transform", "optim", "kfac.blocks")),
]
_POSITIONAL = ("positional_only", "positional_or_keyword")
_VARIADIC = ("var_positional", "var_keyword")


def names_in(package, owners=("torchlopt", "torch")):
    """A class's members are those that it has from the packages `owners`."""
    module = importlib.import_module(package)
    return {name: describe(getattr(module, name), owners) for name in module.__all__}


def describe(value, owners=()):
    if not (inspect.isclass(value) or inspect.isroutine(value)):
        return {}
    found = {} if getattr(value, "_is_protocol", False) else {"arguments": _arguments(value)}
    if inspect.isclass(value):
        bases = [base for base in value.__mro__ if base.__module__.partition(".")[0] in owners]
        fields = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
        names = {name for base in bases for name in vars(base)} | {*fields}
        found["members"] = {name: _member(value, name) for name in sorted(names) if not name.startswith("_")}
        found["abstract"] = sorted(getattr(value, "__abstractmethods__", ()))
    return found


def _member(owner, name):
    value = getattr(owner, name, None)
    return describe(value) if inspect.isroutine(value) else {}


def _arguments(function):
    """Each as "name kind", followed by its default if it has one."""
    found = []
    for name, argument in inspect.signature(function).parameters.items():
        if name != "self" and not name.startswith("_"):
            default = "<function>" if inspect.isroutine(argument.default) else repr(argument.default)
            words = [name, argument.kind.name.lower(), *([] if argument.default is argument.empty else [default])]
            found.append(" ".join(words))
    return found


def breaks(old, new, path):
    """What a program written against the description `old` could no longer do with `new`."""
    if "arguments" in old:
        if "arguments" not in new:
            yield f"{path} can no longer be called"
            return
        yield from (f"{path}: {problem}" for problem in _argument_breaks(old["arguments"], new["arguments"]))
    for name, member in old.get("members", {}).items():
        if name in new.get("members", {}):
            yield from breaks(member, new["members"][name], f"{path}.{name}")
        else:
            yield f"{path}.{name} is gone"
    for name in set(new.get("abstract", ())) - set(old.get("abstract", ())):
        yield f"{path}: subclasses must now define {name}"


def _argument_breaks(old, new):
    old, new = ({name: rest for name, *rest in (line.split(" ", 2) for line in lines)} for lines in (old, new))
    old_order, new_order = ([name for name, (kind, *_) in each.items() if kind in _POSITIONAL] for each in (old, new))
    takes_more = any(kind == "var_positional" for kind, *_ in old.values())
    for was, now in zip_longest(old_order, new_order):
        if was != now and (was or takes_more):
            yield f"the position of {was or '*args'} now holds {now}"
    for name, (kind, *default) in old.items():
        if kind in _VARIADIC:
            if kind not in (now for now, *_ in new.values()):
                yield f"{name} is gone"
        elif name not in new or new[name][0] not in (kind, "positional_or_keyword"):
            yield f"{name} is gone, or is passed in another way"
        elif default and default != new[name][1:]:
            yield f"the default of {name} was {default[0]}"
    for name, (kind, *default) in new.items():
        if name not in old and kind not in _VARIADIC and not default:
            yield f"{name} is new, and required"


def command_names():
    return re.findall(r"^  ([a-z-]+)  ", commands.run(".", "--help"), re.MULTILINE)


def flags_of(command):
    options = commands.run(".", f"{command} --help").partition("\noptions:\n")[2].partition("\n\n")[0]
    return re.findall(r"^  (?:-\w, )?(--[a-z-]+)", options, re.MULTILINE)


def config_keys(path):
    """A config's dotted keys, with the groups that it chooses from and the keys of the configs that it extends."""
    values = _yaml(path)
    keys = {key for key, _ in _items(values) if key.partition(".")[0] not in ("defaults", "hydra")}
    for entry in values.get("defaults", ()):
        if isinstance(entry, dict):
            keys |= {group.removeprefix("override ") for group in entry if "hydra/" not in group}
        elif entry != "_self_":
            keys |= set(config_keys(path.with_name(f"{entry}.yaml")))
    return sorted(keys)


def targets_in(folder):
    found = (item for path in folder.rglob("*.yaml") for item in _items(_yaml(path)))
    return sorted({value for key, value in found if key.endswith("_target_")})


def _yaml(path):
    import yaml

    return yaml.safe_load(path.read_text("utf-8"))


def _items(values, prefix=""):
    for key, value in values.items() if isinstance(values, dict) else enumerate(values):
        if isinstance(key, str):
            yield f"{prefix}{key}", value
        if isinstance(value, dict | list):
            yield from _items(value, f"{prefix}{key}.")
