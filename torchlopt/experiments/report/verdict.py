"""A report's first lines: who wins, and whether the seeds bear it out."""

import math
from collections import Counter

from torchlopt.experiments.report.comparison import Comparison, Contest, Entry

# With three seeds each, two equal optimizers fall apart by chance one time in ten.
_FEWEST_SEEDS = 3


def ranking(contest: Contest) -> list[tuple[str, Entry]]:
    """The entries that have a value, from the best."""
    return sorted((pair for pair in contest.entries.items() if pair[1].cost < math.inf), key=lambda pair: pair[1].cost)


def winners(contest: Contest) -> list[str]:
    """More than one if they tie."""
    ranked = ranking(contest)
    return [name for name, entry in ranked if entry.cost == ranked[0][1].cost]


def is_clear(contest: Contest) -> bool:
    """Whether the winner's worst seed beats every seed of every other entry."""
    ranked = [entry for _, entry in ranking(contest)]
    return len(ranked) > 1 and _has_seeds(contest) and not _overlapping(contest)


def verdict(comparison: Comparison) -> list[str]:
    """Two or three sentences."""
    label = comparison.criterion.label
    decided = [contest for contest in comparison.contests if ranking(contest)]
    if not decided:
        return [f"There is no winner: no run has finished with its {label}."]
    if len(decided) == 1:
        return _on_one_task(decided[0], label)
    wins = Counter(name for contest in decided for name in winners(contest)).most_common()
    leaders = [name for name, count in wins if count == wins[0][1]]
    rest = f" Next: {wins[len(leaders)][0]}, on {wins[len(leaders)][1]}." if len(wins) > len(leaders) else ""
    clear = {name: sum(is_clear(each) for each in decided if winners(each) == [name]) for name in leaders}
    return [
        f"{_title(leaders)} by {label}: {' and '.join(leaders)}, best on {wins[0][1]} of {len(decided)} tasks.{rest}",
        *(
            f"The seeds bear out {count} of the wins of {name}: there its worst seed beats every seed of the others."
            for name, count in clear.items()
        ),
    ]


def _on_one_task(contest: Contest, label: str) -> list[str]:
    ranked, leaders = ranking(contest), winners(contest)
    values = [f"{entry.criterion.sign * entry.cost:.4g}" for _, entry in ranked]
    first = f"{_title(leaders)} by {label}: {' and '.join(leaders)}, with {values[0]}."
    if len(ranked) > len(leaders):
        first += f" Next: {ranked[len(leaders)][0]}, with {values[len(leaders)]}."
    if len(ranked) == 1:
        return [first, "No other optimizer has a value to compare with."]
    if not _has_seeds(contest):
        return [first, f"The seeds cannot bear this out: that takes {_FEWEST_SEEDS} of each. Add seed=0,1,2."]
    if close := _overlapping(contest):
        return [
            first,
            f"The seeds do not bear out a winner: those of {ranked[0][0]} overlap those of {', '.join(close)}.",
        ]
    return [first, f"The seeds bear this out: the worst of {ranked[0][0]} beats every seed of the others."]


def _title(leaders: list[str]) -> str:
    return "Winner" if len(leaders) == 1 else "Tied"


def _has_seeds(contest: Contest) -> bool:
    return all(len(entry.runs) >= _FEWEST_SEEDS for _, entry in ranking(contest))


def _overlapping(contest: Contest) -> list[str]:
    (_, best), *others = ranking(contest)
    return [name for name, entry in others if entry.costs[0] <= best.costs[-1]]
