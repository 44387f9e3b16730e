"""The tables and the plot."""

import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import geometric_mean, stdev
from typing import NamedTuple

from matplotlib.figure import Figure

from benchmarks.convergence.cases import CASES, Job
from benchmarks.convergence.optimizers import PEERS, RIVALS
from benchmarks.convergence.search import Result


class Outcome(NamedTuple):
    results: dict[str, Result]
    steps: dict[str, float]  # Auto's share of them, to match "adamw" and the "best" peer
    timing: dict[str, float]  # seconds: a training step under each optimizer, and "compile"

    def time(self) -> float:
        """Auto's share of AdamW's. It is not measured in other projects' trainers."""
        return self.steps["adamw"] * self.timing.get("auto", math.nan) / self.timing.get("adamw", 1)

    def against(self, *names: str) -> float:
        """Auto's test force error over the lowest of theirs."""
        return self.results["auto"].mean("test") / min(self.results[x].mean("test") for x in names)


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


def share(value: float) -> str:
    return "-" if math.isnan(value) else "never" if math.isinf(value) else f"1/{1 / value:.1f}"


def _name(case: str) -> str:
    return case + " (unseen)" * CASES[case].unseen


def tables(outcomes: dict[str, Outcome]) -> None:
    names = list(next(iter(outcomes.values())).results)
    print("Test force RMSE, meV/Å, with a peer's rate and momentum\n")
    rows = [[_name(k), *map(error, x.results.values())] for k, x in outcomes.items()]
    table(["case", *names], rows)
    print("Test energy RMSE, meV/atom\n")
    rows = [
        [_name(k), *(number(result.mean("energy")) for result in x.results.values())]
        for k, x in outcomes.items()
    ]
    table(["case", *names], rows)

    columns = {
        "steps to AdamW's": (lambda x: x.steps["adamw"], share),
        "time to AdamW's": (Outcome.time, share),
        "steps to the best peer's": (lambda x: x.steps["best"], share),
        "error / AdamW's": (lambda x: x.against("adamw"), "{:.2f}".format),
        "error / best peer's": (lambda x: x.against(*RIVALS), "{:.2f}".format),
        "compiling, s": (lambda x: x.timing.get("compile", math.nan), number),
    }
    rows = [
        [_name(k), *(show(get(x)) for get, show in columns.values())] for k, x in outcomes.items()
    ]

    def summary(combine: Callable[[list[float]], float], cases: list[str]) -> Iterator[str]:
        for get, show in columns.values():
            values = [v for case in cases if not math.isnan(v := get(outcomes[case]))]
            yield show(combine(values or [math.nan])) + f" (of {len(values)})" * (
                len(values) < len(cases)
            )

    rows.append(["geometric mean", *summary(mean, [*outcomes])])
    if unseen := [case for case in outcomes if CASES[case].unseen]:
        rows.append(["the same, of the unseen", *summary(mean, unseen)])
    rows.append(["worst", *summary(max, [*outcomes])])
    table(["case", *columns], rows)


def plot(outcomes: dict[str, Outcome], path: Path) -> None:
    figure = Figure(figsize=(8, 0.42 * len(outcomes) + 1.3), layout="constrained")
    axes = figure.subplots()
    labels = {"adamw": "than tuned AdamW", "best": "than the best other, our SOAP included"}
    for shift, (key, label) in zip((-0.2, 0.2), labels.items(), strict=True):
        gains = [1 / x.steps[key] for x in outcomes.values()]
        bars = axes.barh([k + shift for k in range(len(gains))], gains, 0.4, label=label)
        axes.bar_label(bars, [f"{x:.1f}×" if x else "not reached" for x in gains], padding=3)
    axes.set_yticks(range(len(outcomes)), [CASES[case].describe() for case in outcomes])
    axes.set_xlabel("how many times fewer steps Auto needs for the same force error")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.margins(x=0.1)
    axes.invert_yaxis()
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(path, dpi=110)
