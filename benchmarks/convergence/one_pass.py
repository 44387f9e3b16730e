"""What is on record of the runs over the model-labelled crystals."""

import math
from collections.abc import Iterator
from itertools import product
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.convergence import report
from benchmarks.convergence.cases import CASES, ONE_PASS
from benchmarks.convergence.optimizers import PEERS, RIVALS
from benchmarks.convergence.runs import Runs
from benchmarks.records import Row

ERRORS = {"test": "force MAE", "rmse": "RMSE", "rare": "rarest quarter", "energy": "energy MAE"}
PLOTTED = "ours-pass-64"


def by_length(runs: Runs, case: str, optimizer: str) -> dict[int, list[Row]]:
    """The shortest first. Each length's runs are in the order of their validation errors."""
    rows = [x for x in runs.on_record(case, optimizer) if not x["seed"]]
    rows.sort(key=lambda x: x["validation"] or math.inf)
    return {n: [x for x in rows if x["steps"] == n] for n in sorted({x["steps"] for x in rows})}


def rows(runs: Runs) -> Iterator[list[str]]:
    """Each optimizer's best whole run, and the shortest run of Auto that does as well."""
    for case, name in product(ONE_PASS, ("auto", "auto-2", *RIVALS)):
        if not (tried := by_length(runs, case, name).get(CASES[case].steps)):
            continue
        best, ours = tried[0], by_length(runs, case, "auto")
        goal = best["validation"] or math.inf
        steps = min((n for n, (x, *_) in ours.items() if x["validation"] <= goal), default=math.inf)
        tuning = ", ".join(f"{best[k]:g}" for k in ("lr", "momentum", "clip") if best[k])
        label = f"{name} ({tuning}; best of {len(tried)})" if name in PEERS else name
        errors = [report.number(best.get(k) or math.inf) for k in ERRORS]
        yield [case, label, *errors, "" if name == "auto" else report.share(steps / best["steps"])]


def table(runs: Runs) -> None:
    report.table(["case", "optimizer", *ERRORS.values(), "Auto's steps to match it"], [*rows(runs)])


def plot(runs: Runs, path: Path) -> None:
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    for name, marker in zip(("auto", *PEERS), "os^v", strict=True):
        found = by_length(runs, PLOTTED, name)
        axes.loglog([*found], [x[0]["test"] for x in found.values()], marker=marker, label=name)
    axes.set_xticks(ticks := [200, 400, 800, 1600], ticks)
    axes.set_xticks([], minor=True)
    for set_formatter in axes.yaxis.set_major_formatter, axes.yaxis.set_minor_formatter:
        set_formatter("{x:.0f}")
    axes.set_xlabel("steps of 64 new frames; each point is a whole run")
    axes.set_ylabel("test force MAE, meV/Å")
    axes.legend(frameon=False)
    figure.savefig(path, dpi=100)
