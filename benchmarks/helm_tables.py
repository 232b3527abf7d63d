"""The tables of docs/helm-card.md, from stored results.

python benchmarks/helm_tables.py
"""

import itertools
import statistics
from pathlib import Path

from result_tables import NAMES, loss_cell, markdown, run_seconds

from torchlopt.experiments import stored
from torchlopt.experiments.report.comparison import Comparison, Contest, grouped

RESULTS = Path(__file__).parent / "results"
LABELS = NAMES | {
    "helm": "Helm",
    "helm_start": "Before meta-training",
    "helm_finish": "Told at 80%",
    "helm_open": "Never told",
    "adamw_constant": "AdamW, constant",
}


def tables() -> list[str]:
    """Against the peers, without the length, and against Muon by width."""
    real = [each for each in _contests("real", "helm/variants") if "helm" in each.entries]
    held_out = [each for each in real if each.role == "held_out"]
    return [
        _losses([*held_out, *(each for each in real if each not in held_out)], "adamw", "prodigy", "helm_start"),
        _losses(held_out, "helm_finish", "helm_open", "adamw_constant"),
        _widths(_contests("helm/widths")),
    ]


def _contests(*names: str) -> list[Contest]:
    runs = [run for name in names for run in stored.load(RESULTS / f"{name}.jsonl.gz")]
    return Comparison(runs, "adamw" if any(run.optimizer == "adamw" for run in runs) else None, "valid_loss").contests


def _losses(contests: list[Contest], *peers: str) -> str:
    rows = [["Task", *(LABELS[name] for name in ("helm", *peers))]]
    for each in contests:
        own = each.entries["helm"].cost
        cells = [f"{loss_cell(each, name)} ({each.entries[name].cost / own - 1:+.1%})" for name in peers]
        rows.append([f"`{each.name}`" + "*" * (each.role != "held_out"), loss_cell(each, "helm"), *cells])
    return markdown(rows)


def _widths(contests: list[Contest]) -> str:
    """A run that decays to 0 is at its best only at its end, so each length is a run of its own."""
    rows = [["Width", "Helm", "Muon, tuned", "Lead", "Steps to Muon's loss", "Sooner in steps", "In seconds"]]
    for width, lengths in sorted(grouped(contests, lambda each: _config(each)["task"]["width"]).items()):
        (full,) = [each for each in lengths if "muon" in each.entries]
        helm, muon = full.entries["helm"], full.entries["muon"]
        points = sorted((_config(each)["steps"], each.entries["helm"].cost) for each in lengths)
        cells = [str(width), loss_cell(full, "helm"), loss_cell(full, "muon"), f"{muon.cost - helm.cost:.3f}"]
        if (steps := _steps_to(muon.cost, points)) is None:
            rows.append([*cells, "outside the lengths run", "", ""])
            continue
        sooner = _config(full)["steps"] / steps
        rows.append([*cells, f"{steps:.0f}", f"{sooner:.2f}", f"{sooner * run_seconds(muon) / run_seconds(helm):.2f}"])
    return markdown(rows)


def _steps_to(loss: float, points: list[tuple[int, float]]) -> float | None:
    for pair in itertools.pairwise(points):
        steps, losses = zip(*pair, strict=True)
        if losses[0] > loss >= losses[1]:
            slope, intercept = statistics.linear_regression(losses, steps)
            return slope * loss + intercept
    return None


def _config(contest: Contest) -> dict:
    return contest.entries["helm"].runs[0].config


if __name__ == "__main__":
    print(*tables(), sep="\n\n")
