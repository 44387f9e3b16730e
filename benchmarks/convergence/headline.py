"""One table of all cases, from what is on record."""

from benchmarks.convergence import recorded, report
from benchmarks.convergence.cases import CASES, WIDTHS
from benchmarks.convergence.optimizers import RIVALS
from benchmarks.convergence.runs import Runs

COLUMNS = {
    "steps to AdamW's": report.share,
    "error / AdamW's": "{:.2f}".format,
    "error / best peer's": "{:.2f}".format,
}


def figures(runs: Runs, case: str) -> tuple[float, float, float]:
    """Those of `COLUMNS`. The errors are the test frames' forces."""
    peers = {name: x for name in RIVALS if (x := recorded.best(runs, case, name))}
    error = recorded.best(runs, case, "auto").mean("test")
    return (
        recorded.share_of_steps(runs, case, peers["adamw"].mean("validation")),
        error / peers["adamw"].mean("test"),
        error / min(x.mean("test") for x in peers.values()),
    )


def table(runs: Runs) -> None:
    found = {case: figures(runs, case) for case in CASES if case not in WIDTHS}
    unseen = [x for case, x in found.items() if CASES[case].unseen]
    rows = []
    for name, cases in ("all", [*found.values()]), ("unseen", unseen):
        columns = zip(COLUMNS.values(), zip(*cases, strict=True), strict=True)
        cells = [f"{show(report.mean(x))}; {show(max(x))}" for show, x in columns]
        rows.append([f"{name} ({len(cases)})", *cells])
    report.table(["cases: mean; worst", *COLUMNS], rows)
