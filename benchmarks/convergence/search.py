"""Tune the peers, and find the shortest run of Auto that matches them. Only validation decides."""

import math
from bisect import bisect_left
from collections.abc import Callable
from statistics import mean
from typing import Any, NamedTuple

from benchmarks.convergence.cases import CASES, Job
from benchmarks.convergence.optimizers import OURS, PEERS
from benchmarks.convergence.runs import Runs

# nn.Linear starts √fan_in times smaller than e3nn's layers, and so do the rates that suit it.
FIRST_GUESS = {"schnet": 1 / 8}
CLIP = 1.0  # of the gradient's norm
FRACTIONS = (16, 12, 10, 8, 7, 6, 5, 4, 3, 2.5, 2, 1.5, 1)  # of the steps


class Result(NamedTuple):
    job: Job
    rows: list[dict[str, Any]]  # one for each seed

    def values(self, key: str) -> list[float]:
        """A run that diverged has an infinite error. The oldest records have no energy."""
        return [row[key] or math.inf for row in self.rows if key in row]

    def mean(self, key: str) -> float:
        return mean(self.values(key) or [math.nan])


def tuned(runs: Runs, case: str, peer: str) -> Job:
    """Walk the rate, and then the momentum, until the best lies between two worse ones. Then try
    clipping. A walk can end in a local minimum, so any better run that is on record wins.
    """

    def error(job: Job) -> float:
        return runs(job)["validation"] or math.inf

    def walk(start: Job, move: Callable[[Job, int], Job]) -> Job:
        """Upwards, or downwards if that does not help."""
        for direction in 1, -1:
            best = start
            while error(moved := move(best, direction)) < error(best):
                best = moved
            if best != start:
                break
        return best

    def next_momentum(job: Job, direction: int) -> Job:
        momenta = PEERS[peer].momenta
        at = momenta.index(job.momentum) + direction
        return job._replace(momentum=momenta[at]) if 0 <= at < len(momenta) else job

    lr = PEERS[peer].first_guess * FIRST_GUESS.get(CASES[case].network, 1)
    # Both neighbours of the guess may beat it, and the walk would then see only the upper one.
    best = min((Job(case, peer, lr * k, CASES[case].steps) for k in (1, 0.5, 2)), key=error)
    best = walk(walk(best, lambda job, k: job._replace(lr=job.lr * 2**k)), next_momentum)
    runs(best._replace(clip=CLIP))
    return runs.tried(case, peer)[best.steps][0]


def lengths(case: str) -> list[int]:
    return [round(CASES[case].steps / fraction) for fraction in FRACTIONS]


def result(runs: Runs, job: Job, seeds: int) -> Result:
    """Of at least `seeds` runs, and of any further ones that are on record."""
    while runs.has(job._replace(seed=seeds)):
        seeds += 1
    marks = lengths(job.case) if CASES[job.case].schedule in ("constant", "plateau") else ()
    return Result(job, [runs(job._replace(seed=seed), marks) for seed in range(seeds)])


def default(case: str, optimizer: str, factor: float = 1) -> Job:
    return Job(case, optimizer, round(OURS[optimizer].lr * factor, 6), CASES[case].steps)


def share_of_steps(runs: Runs, whole: Result, goal: float, seeds: int) -> float:
    """Of the shortest run whose validation error is at most `goal`. Infinite if there is none."""
    job = whole.job
    if CASES[job.case].schedule != "decay":  # a shorter run is the start of the whole one
        curves = [row["curve"] for row in whole.rows]
        errors = {int(k): mean(x[k] or math.inf for x in curves) for k in curves[0]}
        return (
            min((k for k, error in errors.items() if error <= goal), default=math.inf) / job.steps
        )

    def reaches(steps: int) -> bool:
        return result(runs, job._replace(steps=steps), seeds).mean("validation") <= goal

    options = [*lengths(job.case), math.inf]
    return options[bisect_left(options[:-1], True, key=reaches)] / job.steps
