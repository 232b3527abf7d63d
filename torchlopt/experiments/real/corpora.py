"""Texts that need no download: Python's own library, two of the system's packages, or the user's file."""

import ast
import itertools
import sysconfig
from pathlib import Path
from typing import Any, NamedTuple

from torchlopt._files import existing_file, naming
from torchlopt.tasks.data.files import text_lines

_PACKAGES = ("asyncio", "email", "importlib", "logging", "multiprocessing", "unittest", "urllib", "xml")
_MAX_TEXT_BYTES, _LINES_IN_A_DOCUMENT = 2**32, 256
_WORDNET, _FORTUNES = Path("/usr/share/wordnet"), Path("/usr/share/games/fortunes")
_SUBJECTS = "art computers definitions law linux men-women people politics science songs-poems wisdom work"


class Corpus(NamedTuple):
    """Documents, and what else is known of each.

    Attributes:
        labels: Its class, from 0.
        titles: A few words that it explains.
        links: Rows of (document, kind of link, document).
    """

    name: str
    texts: list[str]
    labels: list[int] | None = None
    titles: list[str] | None = None
    links: list[tuple[int, int, int]] | None = None

    def get_required(self, field: str) -> Any:
        """The labels, the titles or the links, for a task that cannot do without."""
        if (values := getattr(self, field)) is None:
            raise ValueError(f"This task needs {field}, and the corpus {self.name} has none.")
        return values


def python_source() -> Corpus:
    """Python's library, without its tests: about 11 MB (PSF licence). It changes from version to version."""
    library = Path(sysconfig.get_path("stdlib"))
    left_out = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings"}
    paths = (path for path in sorted(library.rglob("*.py")) if not left_out & set(path.relative_to(library).parts))
    # These are written when Python is built.
    own = (path for path in paths if "sysconfigdata" not in path.name and not path.parent.name.startswith("config-"))
    return Corpus("python_source", [path.read_text("utf-8", "replace") for path in own])


def python_docstrings() -> Corpus:
    """Those of eight packages of Python's library, labelled by their package."""
    library, documented = Path(sysconfig.get_path("stdlib")), (ast.Module, ast.ClassDef, ast.FunctionDef)
    labels = {
        docstring: label
        for label, package in enumerate(_PACKAGES)
        for path in sorted((library / package).rglob("*.py"))
        if "test" not in path.relative_to(library).parts
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, documented) and (docstring := ast.get_docstring(node))
    }
    return Corpus("python_docstrings", list(labels), list(labels.values()))


def text_file(path: str, encoding: str | None = None) -> Corpus:
    """A file of up to 4 GiB, read as `load_text` reads it, in documents of whole lines."""
    with naming(file := existing_file(path, "Set task.data.path to a text file.")):
        lines = text_lines(file, encoding, _MAX_TEXT_BYTES)
        return Corpus(file.stem, list(iter(lambda: "".join(itertools.islice(lines, _LINES_IN_A_DOCUMENT)), "")))


def fortunes(folder: str | None = None) -> Corpus:
    """The sayings and jokes of twelve of fortune-mod's files (BSD licence), labelled by their file."""
    home = _FORTUNES if folder is None else Path(folder).expanduser()
    cure = "Install the fortunes (apt-get install fortunes), or set task.data.folder to their folder."
    labels = {
        " ".join(saying.split()): label
        for label, subject in enumerate(_SUBJECTS.split())
        for saying in existing_file(home / subject, cure).read_text("utf-8", "replace").split("\n%\n")
        if saying.strip()
    }
    return Corpus("fortunes", list(labels), list(labels.values()))


def wordnet(folder: str | None = None, links: bool = True) -> Corpus:
    """The 117,659 glosses of WordNet 3.0 (Princeton University), with their words, categories and relations.

    Args:
        links: Read the relations, which takes most of the time.
    """
    home = _WORDNET if folder is None else Path(folder).expanduser()
    paths = {kind: home / f"data.{name}" for kind, name in zip("nvar", ("noun", "verb", "adj", "adv"), strict=True)}
    if not all(path.is_file() for path in paths.values()):
        raise FileNotFoundError(
            f"WordNet is not in {home}. Install it (apt-get install wordnet-base), "
            "or set task.data.folder to the folder dict of WordNet 3.0."
        )
    texts, labels, titles, numbers, pointers = list[str](), [], [], {}, list[Any]()
    for kind, path in paths.items():
        with naming(path):
            # The licence comes first, in indented lines.
            for line in (line for line in path.read_text("utf-8").splitlines() if not line.startswith(" ")):
                head, _, gloss = line.partition(" | ")
                offset, category, _, count, *rest = head.split()
                words, (pointed, *fields) = rest[: 2 * int(count, 16) : 2], rest[2 * int(count, 16) :]
                numbers[kind, offset] = len(texts)
                pointers += [(len(texts), *fields[4 * link : 4 * link + 3]) for link in range(int(pointed) * links)]
                texts.append(gloss.strip())
                labels.append(int(category))
                titles.append(words[0].partition("(")[0].replace("_", " "))
    # Most relations are listed from both ends. One direction is kept, or a held-out link would be its twin's.
    symbols = {
        symbol: number for number, symbol in enumerate(("@", "@i", "#m", "#p", "#s", ";c", ";r", ";u", "+", "&"))
    }
    found = (
        (source, symbols[symbol], numbers[kind, offset])
        for source, symbol, offset, kind in pointers
        if symbol in symbols
    )
    graph = sorted({link for link in found if link[1] < symbols["+"] or link[0] < link[2]})
    return Corpus("wordnet", texts, labels, titles, graph or None)
