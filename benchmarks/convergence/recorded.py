"""Read the runs that are on record, for cases in which a whole search takes hours."""

import math

from benchmarks.convergence import search
from benchmarks.convergence.cases import CASES, Job
from benchmarks.convergence.optimizers import OURS
from benchmarks.convergence.runs import Runs
from benchmarks.convergence.search import Result
from benchmarks.records import Row


def tried(runs: Runs, case: str, optimizer: str) -> dict[int, list[Row]]:
    """The first seed's runs by their steps, the shortest first, and then by validation error."""
    rows = [x for x in runs.on_record(case, optimizer) if not x["seed"]]
    if optimizer in OURS:  # ours are never tuned
        rows = [x for x in rows if x["lr"] == OURS[optimizer].lr]
    rows.sort(key=lambda x: x["validation"] or math.inf)
    return {n: [x for x in rows if x["steps"] == n] for n in sorted({x["steps"] for x in rows})}


def best(runs: Runs, case: str, optimizer: str, steps: int | None = None) -> Result | None:
    """With all its seeds. By default, of the whole length."""
    rows = tried(runs, case, optimizer).get(steps or CASES[case].steps)
    return search.result(runs, Job(*(rows[0][k] for k in Job._fields)), 1) if rows else None


def share_of_steps(runs: Runs, case: str, goal: float) -> float:
    """Of Auto's shortest run whose validation error is at most `goal`."""
    if CASES[case].schedule != "decay":
        return search.share_of_steps(runs, best(runs, case, "auto"), goal, 1)
    found = (best(runs, case, "auto", n) for n in tried(runs, case, "auto"))
    steps = min((x.job.steps for x in found if x.mean("validation") <= goal), default=math.inf)
    return steps / CASES[case].steps
