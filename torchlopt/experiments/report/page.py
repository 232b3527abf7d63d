"""A comparison as one HTML page, which needs no other file and runs no script."""

import base64
import json
from html import escape

from matplotlib.figure import Figure

from torchlopt.experiments.report import plots, tables
from torchlopt.experiments.report.comparison import Comparison
from torchlopt.experiments.report.verdict import verdict

_STYLE = """
body { font: 15px system-ui, sans-serif; margin: 2em auto; max-width: 1250px; padding: 0 1em; color: #222 }
table { display: block; overflow-x: auto; border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .2em .6em; text-align: left; border-bottom: 1px solid #ddd }
img { max-width: 100% }
"""
_CAPTIONS = {
    "profiles": (
        "Performance profiles",
        "On what share of the tasks an optimizer reaches the target within a multiple of the fastest one's cost. "
        "Higher and further left is better.",
    ),
    "speed_up": (
        "Speed-up",
        "How much sooner each optimizer reaches the best value of the tuned baseline. With no dot, it never does.",
    ),
    "validation_steps": ("Validation against steps", "The median and the range over the seeds."),
    "validation_seconds": (
        "Validation against seconds",
        "The same runs, on the clock, which stops while they validate.",
    ),
    "steps": ("Training loss against steps", "The median and the range over the seeds. The dotted line is the target."),
    "seconds": ("Training loss against seconds", "The same runs, on the clock."),
    "sensitivity": (
        "Sensitivity to the learning rate",
        "The value of each trial. A cross marks one that diverged or crashed.",
    ),
}


def page(comparison: Comparison, figures: dict[str, Figure], warnings: list[str]) -> bytes:
    """The page's bytes."""
    method = (
        f"{len(comparison.results)} runs. Each optimizer is shown at the rates that are best by "
        f"{comparison.criterion.label}, as the median over its seeds. Speed-ups are over {comparison.baseline}, and 0 "
        "means never reaching its best. Tuning seconds are those of the trials that lost."
    )
    headline, *rest = (escape(tables.printable(line)) for line in verdict(comparison))
    parts = [f"<p><strong>{headline}</strong>", *(f"<br>{line}" for line in rest), "</p>"]
    is_one = len(comparison.contests) == 1
    parts += [table((tables.brief if is_one else tables.overall)(comparison)), f"<p>{escape(method)}</p>"]
    parts += listed("Warnings", warnings)
    parts += [picture(*_CAPTIONS[name], figure) for name, figure in figures.items()]
    parts += ["<h2>By task</h2>", table(tables.by_task(comparison))]
    parts += listed("Run on", sorted({json.dumps(run.environment) for run in comparison.results if run.environment}))
    return document("Optimizers compared", parts)


def document(title: str, parts: list[str]) -> bytes:
    """A page of these parts, which are HTML."""
    head = f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{title}</title>'
    return "\n".join([head, f"<style>{_STYLE}</style>", f"<h1>{title}</h1>", *parts, "</html>"]).encode()


def picture(title: str, caption: str, figure: Figure) -> str:
    """A section with one plot."""
    title, caption = (escape(tables.printable(text)) for text in (title, caption))
    encoded = base64.b64encode(plots.rendered(figure, "svg")).decode()
    return f'<h2>{title}</h2><p>{caption}</p><img alt="{title}" src="data:image/svg+xml;base64,{encoded}">'


def table(rows: tables.Table) -> str:
    def row(cells: list[object], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(tables.shown(cell))}</{tag}>" for cell in cells) + "</tr>"

    return "\n".join(["<table>", row(rows[0], "th"), *(row(cells, "td") for cells in rows[1:]), "</table>"])


def listed(title: str, items: list[str]) -> list[str]:
    lines = [f"<li>{escape(tables.printable(item))}</li>" for item in items]
    return [f"<h2>{title}</h2>", "<ul>", *lines, "</ul>"] if items else []
