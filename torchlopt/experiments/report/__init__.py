"""`torchlopt report`: finished runs as a table, a CSV file and one HTML page."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from torchlopt._files import write_atomically
from torchlopt.experiments.errors import RunError
from torchlopt.experiments.report import meta_training, page, plots, tables
from torchlopt.experiments.report.comparison import Comparison
from torchlopt.experiments.results import FILE_NAME, Result

MAX_RUNS = 100_000
_EXAMPLES = """examples:
  torchlopt report outputs/small
  torchlopt report outputs/first outputs/second --baseline adamw --out outputs/both"""


def main() -> None:
    """Run the command."""
    parser = argparse.ArgumentParser(
        sys.argv[0], description=__doc__, epilog=_EXAMPLES, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folders", nargs="+", type=Path, help="folders of runs, of sweeps or of meta-training")
    parser.add_argument("--out", type=Path, help="where report.html and report.csv go; by default the first folder")
    parser.add_argument("--baseline", help="the optimizer that speed-ups are measured against; by default adam")
    parser.add_argument("--png", action="store_true", help="also write each plot as a PNG file")
    arguments = parser.parse_intermixed_args()
    write_report(arguments.folders, arguments.out or arguments.folders[0], arguments.baseline, arguments.png)


def write_report(folders: Sequence[Path], out: Path, baseline: str | None = None, png: bool = False) -> None:
    """Print the tables and the warnings, and write the files."""
    try:
        meta_runs = [folder for folder in dict.fromkeys(folders) if meta_training.is_run(folder)]
        results, reports = _results_in(folders), []
        if results:
            reports.append(_compare(results, baseline, png))
        if meta_runs:
            reports.append(meta_training.report(meta_runs, "meta-training" if results else "report", png))
        for files, _ in reports:
            for name, content in files.items():
                write_atomically(out / name, content)
    except (ValueError, OSError) as error:
        raise RunError(str(error)) from None
    for files, text in reports:
        html, csv, *_ = files
        print(text, f"Wrote {out / html} and {out / csv}", sep="\n")


def _compare(results: list[Result], baseline: str | None, png: bool) -> tuple[dict[str, bytes], str]:
    comparison = Comparison(results, baseline)
    figures, by_task = plots.figures(comparison), tables.by_task(comparison)
    files = {"report.html": page.page(comparison, figures), "report.csv": tables.as_csv(by_task)}
    files |= {f"{name}.png": plots.rendered(figure, "png") for name, figure in figures.items() if png}
    warnings = (f"Warning: {tables.printable(warning)}" for warning in comparison.warnings)
    return files, "\n".join([tables.as_text(by_task), "", tables.as_text(tables.overall(comparison)), *warnings])


def _results_in(folders: Sequence[Path]) -> list[Result]:
    paths: dict[Path, None] = {}
    for folder in folders:
        if not (found := sorted(folder.rglob(FILE_NAME))) and not meta_training.is_run(folder):
            raise ValueError(f"There is no {FILE_NAME} in or under {folder}. Name the out= folder of a run or a sweep.")
        paths |= dict.fromkeys(path.resolve() for path in found)
    if len(paths) > MAX_RUNS:
        raise ValueError(f"There are {len(paths):,} runs, and the limit is {MAX_RUNS:,}. Name fewer folders.")
    return list(map(Result.load, paths))
