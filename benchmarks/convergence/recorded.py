"""Read the runs that are on record, and make none."""

import math

from benchmarks.convergence import search
from benchmarks.convergence.cases import CASES
from benchmarks.convergence.optimizers import RIVALS
from benchmarks.convergence.report import Outcome
from benchmarks.convergence.runs import Runs
from benchmarks.convergence.search import Result


def best(runs: Runs, case: str, optimizer: str) -> Result | None:
    """Of the whole length, with all its seeds."""
    jobs = runs.tried(case, optimizer).get(CASES[case].steps)
    return search.result(runs, jobs[0], 1) if jobs else None


def share_of_steps(runs: Runs, case: str, goal: float) -> float:
    """Of Auto's shortest run whose validation error is at most `goal`."""
    if CASES[case].schedule != "decay":
        return search.share_of_steps(runs, best(runs, case, "auto"), goal, 1)
    found = (search.result(runs, jobs[0], 1) for jobs in runs.tried(case, "auto").values())
    steps = min((x.job.steps for x in found if x.mean("validation") <= goal), default=math.inf)
    return steps / CASES[case].steps


def outcomes(runs: Runs) -> dict[str, Outcome]:
    """Of the cases in which today's Auto and AdamW have run."""
    found = {}
    for case in CASES:
        results = {name: x for name in (*RIVALS, "auto") if (x := best(runs, case, name))}
        if results.keys() >= {"adamw", "auto"}:
            steps = share_of_steps(runs, case, results["adamw"].mean("validation"))
            found[case] = Outcome(results, steps, runs.timed(case))
    return found
