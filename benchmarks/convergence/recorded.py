"""Read the runs that are on record, for cases in which a whole search takes hours."""

import math

from benchmarks.convergence import search
from benchmarks.convergence.cases import CASES
from benchmarks.convergence.runs import Runs
from benchmarks.convergence.search import Result


def best(runs: Runs, case: str, optimizer: str, steps: int | None = None) -> Result | None:
    """With all its seeds. By default, of the whole length."""
    jobs = runs.tried(case, optimizer).get(steps or CASES[case].steps)
    return search.result(runs, jobs[0], 1) if jobs else None


def share_of_steps(runs: Runs, case: str, goal: float) -> float:
    """Of Auto's shortest run whose validation error is at most `goal`."""
    if CASES[case].schedule != "decay":
        return search.share_of_steps(runs, best(runs, case, "auto"), goal, 1)
    found = (best(runs, case, "auto", n) for n in runs.tried(case, "auto"))
    steps = min((x.job.steps for x in found if x.mean("validation") <= goal), default=math.inf)
    return steps / CASES[case].steps
