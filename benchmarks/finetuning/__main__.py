"""`Auto(model, pretrained=True)` against tuned Adam. It makes the runs that are not on record."""

import argparse
import math
from functools import cache, partial
from itertools import product
from pathlib import Path
from statistics import geometric_mean, mean

import torch

from benchmarks.convergence.report import number, share, table
from benchmarks.finetuning.models import MODELS
from benchmarks.finetuning.task import Task
from benchmarks.records import Records, Row, recipe
from benchmarks.timing import set_up
from mlip_muon import Auto

STEPS = {30: 120, 150: 150}  # for so many frames
CASES = ["-".join(x) for x in product(MODELS, ("acac", "alloy", "si"), map(str, STEPS))]
FRACTIONS = (3, 2, 1.5, 1)  # of the steps
NO_FORGETTING = 0.02


def adam(model: torch.nn.Module, lr: float) -> torch.optim.Optimizer:
    return torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr)


class Case:
    def __init__(self, name: str, records: Records, tasks: partial) -> None:
        self.name, self.records = name, records
        self.model, data, frames = name.split("-")
        self.frames, self.steps = int(frames), STEPS[int(frames)]
        self.task = partial(tasks, self.model, data)

    def run(self, lr: float | None, steps: int, seed: int = 0) -> Row:
        """Of Adam at this rate, or without one of Auto."""
        make = partial(adam, lr=lr) if lr else partial(Auto, pretrained=True)
        key = {"case": self.name, "lr": lr, "steps": steps, "seed": seed}
        return self.records.get(
            key if lr else key | {"recipe": recipe(pretrained=True)},
            lambda: self.task().train(make, self.frames, steps, seed) | self.task().tested(),
        )

    def tuned_rate(self) -> float:
        """Double and halve it until the best lies between two worse ones."""
        best = MODELS[self.model].first_guess
        while True:
            rates = best, best / 2, best * 2
            better = min(rates, key=lambda lr: self.run(lr, self.steps)["validation"])
            if better == best:
                return best
            best = better

    def compare(self, seeds: int) -> Row:
        def result(lr: float | None, steps: int) -> Row:
            rows = [self.run(lr, steps, seed) for seed in range(seeds)]
            return {k: mean(x[k] for x in rows) for k in ("validation", "forces", "energy", "old")}

        lr = self.tuned_rate()
        theirs, ours = result(lr, self.steps), result(None, self.steps)
        shorter = ((k, result(None, round(self.steps / k))) for k in FRACTIONS)
        fraction, matching = next(
            (x for x in shorter if x[1]["validation"] <= theirs["validation"]), (0, ours)
        )
        start = self.records.get({"untouched": self.model}, lambda: self.task().untouched())["old"]
        rises = [x["old"] - start for x in (theirs, matching)]
        rises = [x if x > NO_FORGETTING * start else 0.0 for x in rises]
        steps = 1 / fraction if fraction else math.inf
        return {"lr": lr, "adam": theirs, "auto": ours, "steps": steps, "rises": rises}


def report(results: dict[str, Row]) -> None:
    def pair(x: Row, key: str) -> str:
        return f"{number(x['adam'][key])}; {number(x['auto'][key])}"

    def ratios(key: str) -> list[float]:
        return [x["auto"][key] / x["adam"][key] for x in results.values()]

    rows = [
        [
            name,
            f"{x['lr']:g}",
            pair(x, "forces"),
            pair(x, "energy"),
            share(x["steps"]),
            "{:.1f}; {:.1f}".format(*x["rises"]),
        ]
        for name, x in results.items()
    ]
    steps = [x["steps"] for x in results.values()]
    rises = [mean(x["rises"][k] for x in results.values()) for k in (0, 1)]
    means = [f"× {geometric_mean(ratios(key)):.2f}" for key in ("forces", "energy")]
    mean_steps = share(geometric_mean(min(x, 2) for x in steps))
    rows.append(["mean", "", *means, mean_steps, "{:.1f}; {:.1f}".format(*rises)])
    worst = [f"× {max(ratios(key)):.2f}" for key in ("forces", "energy")]
    excess = max(x["rises"][1] - x["rises"][0] for x in results.values())
    rows.append(["worst", "", *worst, share(max(steps)), f"{excess:+.1f}"])
    table(["case", "Adam's rate", "forces", "energy", "steps to Adam's", "forgetting"], rows)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.finetuning", description=__doc__)
    parser.add_argument("data", type=Path, help="A folder of data sets; see docs/benchmarks.md.")
    parser.add_argument("--records", type=Path, default=Path(__file__).with_name("runs.jsonl"))
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--seeds", type=int, default=1, help="For the chosen rates.")
    options = set_up(parser)
    records, tasks = Records(options.records), cache(partial(Task, folder=options.data))
    report({name: Case(name, records, tasks).compare(options.seeds) for name in options.cases})


if __name__ == "__main__":
    main()
