"""The tables and the plot."""

import math
from collections.abc import Sequence
from pathlib import Path
from statistics import geometric_mean, stdev
from typing import NamedTuple

from matplotlib.figure import Figure

from benchmarks.convergence.cases import CASES, Job
from benchmarks.convergence.optimizers import PEERS, RIVALS
from benchmarks.convergence.search import Result


class Outcome(NamedTuple):
    results: dict[str, Result]
    steps: float  # Auto's share of AdamW's, for the same validation error
    timing: dict[str, float]  # seconds for a training step under each of the two, if measured

    def time(self) -> float:
        """Auto's share of AdamW's."""
        return self.steps * self.timing.get("auto", math.nan) / self.timing.get("adamw", 1)

    def against(self, *names: str, key: str = "test") -> float:
        """Auto's test error over the lowest of theirs that are on record."""
        theirs = [self.results[x].mean(key) for x in names if x in self.results]
        known = [x for x in theirs if not math.isnan(x)]
        return self.results["auto"].mean(key) / min(known, default=math.nan)


def table(head: list[str], rows: list[list[str]]) -> None:
    for row in head, ["---"] * len(head), *rows:
        print("| " + " | ".join(row) + " |")
    print()


def number(value: float) -> str:
    if not value < 1e5:
        return "-" if math.isnan(value) else "diverged"
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"


def with_spread(result: Result, key: str) -> str:
    values = result.values(key)
    spread = f" ± {stdev(values):.1f}" if len(values) > 1 and math.isfinite(sum(values)) else ""
    return number(result.mean(key)) + spread


def tuning(job: Job) -> str:
    return ", ".join([f"{x:g}" for x in (job.lr, job.momentum) if x] + ["clip"] * bool(job.clip))


def error(result: Result) -> str:
    job = result.job
    return with_spread(result, "test") + (f" ({tuning(job)})" if job.optimizer in PEERS else "")


def mean(values: Sequence[float]) -> float:
    """A case in which Auto never gets there counts as twice the steps."""
    return geometric_mean(2 if math.isinf(v) else v for v in values)


def times_fewer(share: float) -> str:
    return "-" if math.isnan(share) else "not reached" if math.isinf(share) else f"{1 / share:.1f}×"


def _ratio(value: float) -> str:
    return "-" if math.isnan(value) else f"{value:.2f}"


COLUMNS = {
    "fewer steps than AdamW": (lambda x: x.steps, times_fewer),
    "less time": (Outcome.time, times_fewer),
    "forces / AdamW's": (lambda x: x.against("adamw"), _ratio),
    "forces / best other's": (lambda x: x.against(*RIVALS), _ratio),
    "energy / AdamW's": (lambda x: x.against("adamw", key="energy"), _ratio),
    "energy / best other's": (lambda x: x.against(*RIVALS, key="energy"), _ratio),
}


def tables(outcomes: dict[str, Outcome]) -> None:
    names = [x for x in (*RIVALS, "auto") if any(x in y.results for y in outcomes.values())]
    for title, show in (
        ("Test force error, meV/Å, with a baseline's rate, momentum and clipping", error),
        ("Test energy error, meV/atom", lambda x: number(x.mean("energy"))),
    ):
        print(f"{title}\n")
        rows = [
            [case, *(show(x.results[name]) if name in x.results else "-" for name in names)]
            for case, x in outcomes.items()
        ]
        table(["case", *names], rows)

    columns = [["case", *map(_name, outcomes), "geometric mean", "worst"]]
    for title, (get, show) in COLUMNS.items():
        values = [get(x) for x in outcomes.values()]
        if known := [x for x in values if not math.isnan(x)]:
            columns.append([title, *map(show, [*values, mean(known), max(known)])])
    head, *rows = map(list, zip(*columns, strict=True))
    table(head, rows)


def _name(case: str) -> str:
    return case + " (unseen)" * CASES[case].unseen


def plot(outcomes: dict[str, Outcome], path: Path) -> None:
    figure = Figure(figsize=(8, 0.3 * len(outcomes) + 0.9), layout="constrained")
    axes, shares = figure.subplots(), [x.steps for x in outcomes.values()]
    bars = axes.barh([CASES[case].describe() for case in outcomes], [1 / x for x in shares])
    axes.bar_label(bars, [*map(times_fewer, shares)], padding=3)
    axes.set_xlabel("how many times fewer steps than tuned AdamW")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.margins(x=0.1)
    axes.invert_yaxis()
    figure.savefig(path, dpi=110)
