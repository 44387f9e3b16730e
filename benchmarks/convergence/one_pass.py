"""What is on record of the runs over the model-labelled crystals."""

from collections.abc import Iterator
from itertools import product
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.convergence import recorded, report
from benchmarks.convergence.cases import ONE_PASS
from benchmarks.convergence.optimizers import PEERS, RIVALS
from benchmarks.convergence.runs import Runs

ERRORS = {"test": "force MAE", "rmse": "RMSE", "rare": "rarest quarter", "energy": "energy MAE"}
PLOTTED = "ours-pass-64"


def rows(runs: Runs) -> Iterator[list[str]]:
    """Each optimizer's best whole run, and the shortest run of Auto that does as well."""
    for case, name in product(ONE_PASS, ("auto", *RIVALS)):
        if not (best := recorded.best(runs, case, name)):
            continue
        if not recorded.best(runs, case, "auto"):
            continue
        steps = recorded.share_of_steps(runs, case, best.mean("validation"))
        count = len(runs.tried(case, name)[best.job.steps])
        label = f"{name} ({report.tuning(best.job)}; best of {count})" if name in PEERS else name
        errors = [report.with_spread(best, key) for key in ERRORS]
        yield [case, label, *errors, "" if name == "auto" else report.times_fewer(steps)]


def table(runs: Runs) -> None:
    report.table(["case", "optimizer", *ERRORS.values(), "fewer steps with Auto"], [*rows(runs)])


def plot(runs: Runs, path: Path) -> None:
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    for name, marker in zip(("auto", *PEERS), "os^v", strict=True):
        found = runs.tried(PLOTTED, name)
        errors = [runs(jobs[0])["test"] for jobs in found.values()]
        axes.loglog([*found], errors, marker=marker, label=name)
    axes.set_xticks(ticks := [200, 400, 800, 1600], ticks)
    axes.set_xticks([], minor=True)
    for set_formatter in axes.yaxis.set_major_formatter, axes.yaxis.set_minor_formatter:
        set_formatter("{x:.0f}")
    axes.set_xlabel("steps of 64 new frames; each point is a whole run")
    axes.set_ylabel("test force MAE, meV/Å")
    axes.legend(frameon=False)
    figure.savefig(path, dpi=100)
