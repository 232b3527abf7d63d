"""Writes the API reference from the docstrings: python docs/api/generate.py"""

import importlib
import inspect
import re
import textwrap
from pathlib import Path
from typing import Any

PACKAGES = [
    "torchlopt",
    *(f"torchlopt.{name}" for name in ("learned", "kfac", "accumulate", "meta", "tasks", "hosts")),
]
_SECTION = re.compile(r"^(?:Args|Attributes):\n((?:    .*(?:\n|$))+)", re.MULTILINE)


def page(package: str) -> str:
    """One package's public names."""
    module = importlib.import_module(package)
    members = {name: getattr(module, name) for name in sorted(module.__all__, key=str.lower)}
    entries = [_entry(name, value) for name, value in members.items() if not inspect.ismodule(value)]
    note = "<!-- Written by generate.py from the docstrings. -->"
    return "\n\n".join([f"# `{package}`", note, _prose(module), *entries]) + "\n"


def _entry(name: str, value: Any) -> str:
    if not _is_ours(value):
        return f"## {name}\n\nA type alias, for annotations."
    if value.__name__ != name:
        return f"## {name}\n\nAnother name for `{value.__name__}`."
    call = "\n".join(textwrap.wrap(name + _signature(value), 110, subsequent_indent="    "))
    return "\n\n".join(filter(None, [f"## {name}", f"```text\n{call}\n```", _prose(value), _methods(value)]))


def _methods(value: Any) -> str:
    """Those that the class defines, or inherits from a class that has no entry."""
    public = {name for package in PACKAGES for name in importlib.import_module(package).__all__}
    found: dict[str, Any] = {}
    for owner in filter(_is_ours, getattr(value, "__mro__", ())):
        if owner is not value and owner.__name__ in public:
            break
        # torch copies an inherited `step` into an optimizer's class when the first one is built.
        own = f"{owner.__name__}."
        found = {k: v for k, v in vars(owner).items() if getattr(v, "__qualname__", own).startswith(own)} | found
    rows = [
        f"| `{name}{'' if isinstance(member, property) else _signature(member)}` | {summary} |"
        for name, member in sorted(found.items())
        if not name.startswith("_") and (inspect.isfunction(member) or isinstance(member, property))
        if (summary := " ".join((member.__doc__ or "").partition("\n\n")[0].split()).replace("|", r"\|"))
    ]
    return "\n".join(["| Member | Meaning |", "|---|---|", *rows]) if rows else ""


def _is_ours(value: Any) -> bool:
    return getattr(value, "__module__", "").startswith("torchlopt")


def _signature(value: Any) -> str:
    if inspect.isclass(value) and getattr(value, "_is_protocol", False):
        return ""
    bare = [
        part.replace(annotation=part.empty)
        for name, part in inspect.signature(value).parameters.items()
        if name != "self" and not name.startswith("_")
    ]
    return re.sub(r"<(?:function|class) '?([\w.]+)[^>]*>", r"\1", str(inspect.Signature(bare)))


def _prose(value: Any) -> str:
    def bullets(section: re.Match[str]) -> str:
        items = re.sub(r"\n {8,}", " ", section[1])
        return re.sub(r"^    (.+?): ", r"- `\1`: ", items, flags=re.MULTILINE)

    return _SECTION.sub(bullets, inspect.cleandoc(value.__doc__ or ""))


if __name__ == "__main__":
    for name in PACKAGES:
        Path(__file__).with_name(f"{name}.md").write_text(page(name), "utf-8")
