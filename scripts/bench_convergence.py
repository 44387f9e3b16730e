"""Force error against steps and time: our rules at their defaults, the others at their best rates.

Each point is a whole run, with its own warm-up and decay. Run it again to resume.
"""

import argparse
import math
from itertools import product
from pathlib import Path
from statistics import mean, stdev

from bench.runs import DEFAULTS, FILES, MODELS, Job, Runs
from bench.timing import print_row, set_up
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator

OURS = {name: options["lr"] for name, options in DEFAULTS.items()}
FIRST_GUESSES = {"adamw": 0.04, "nequip-muon": 0.08, "heavyball-soap": 0.04}
FRACTIONS = (12, 8, 7, 6, 5, 4, 3, 2)  # of the schedule, for the search of the shortest
HOPELESS = 1.15  # times the goal: a first seed this far off ends the trial of a schedule
SCHEDULES = {  # epochs
    ("ours", "acac"): [12, 48],
    ("ours", "si"): [6, 24],
    ("nequip", "acac"): [12, 48],
    ("nequip", "si"): [6, 24],
}


def tuned(runs: Runs, job: Job) -> Job:
    """Double and halve the rate until the best on validation data has a worse one on each side."""

    def error(power: int) -> float:
        return runs[job._replace(lr=job.lr * 2**power)]["validation"] or math.inf

    best = 0
    while (better := min((best, best - 1, best + 1), key=error)) != best:
        best = better
    return job._replace(lr=job.lr * 2**best)


def summary(runs: Runs, job: Job, seeds: int) -> dict[str, float]:
    rows = [runs[job._replace(seed=seed)] for seed in range(seeds)]
    errors = [row["test"] or math.inf for row in rows]
    spread = stdev(errors) if seeds > 1 and math.isfinite(sum(errors)) else math.nan
    return {"error": mean(errors), "spread": spread, "steps": rows[0]["steps"], "lr": job.lr}


def compare(
    runs: Runs, base: Job, options: argparse.Namespace
) -> dict[str, list[dict[str, float]]]:
    """For each optimizer, the runs that were needed: the whole schedule comes last."""
    points = {}
    for name in options.peers:
        job = tuned(runs, base._replace(optimizer=name, lr=FIRST_GUESSES[name]))
        points[name] = [summary(runs, job, options.seeds)]
    for name in options.rules:
        job, points[name] = base._replace(optimizer=name, lr=OURS[name]), []
        goal = points["adamw"][0]["error"]
        for epochs in sorted({max(1, round(base.epochs / n)) for n in FRACTIONS} - {base.epochs}):
            short = job._replace(epochs=epochs)
            if (runs[short]["test"] or math.inf) <= HOPELESS * goal:
                points[name].append(summary(runs, short, options.seeds))
                if points[name][-1]["error"] <= goal:
                    break
        points[name].append(summary(runs, job, options.seeds))
    paces = runs.paces([base._replace(optimizer=name) for name in points])
    return {
        name: [x | {"seconds": x["steps"] * paces[name]} for x in found]
        for name, found in points.items()
    }


def sensitivity(runs: Runs, base: Job, rules: list[str]) -> None:
    """Validation errors of one seed around the default rate, at other batches and widths too."""
    print_row("optimizer", "batch", "width", "a third of the rate", "default", "three times")
    changes = [{}, {"batch_size": 32}, {"width": 16}, {"width": 128}]
    for name, change in product(rules, changes):
        job = base._replace(optimizer=name, **change)
        rates = [round(OURS[name] * factor, 6) for factor in (1 / 3, 1, 3)]
        errors = [runs[job._replace(lr=lr)]["validation"] for lr in rates]
        print_row(name, job.batch_size, job.width, *errors)


def report(title: str, points: dict[str, list[dict[str, float]]]) -> None:
    goal = points["adamw"][0]
    for name, found in points.items():
        whole, gain = found[-1], "-"
        if name in OURS:
            first = next((x for x in found if x["error"] <= goal["error"]), None)
            ratios = (
                [f"1/{goal[key] / first[key]:.1f}" for key in ("steps", "seconds")]
                if first
                else ["never"]
            )
            gain = ", ".join(ratios)
        print_row(
            title,
            name,
            whole["lr"],
            f"{whole['error']:.1f} ± {whole['spread']:.1f}",
            f"{whole['seconds']:.0f}",
            gain,
        )


def plot(results: dict[Job, dict[str, list[dict[str, float]]]], key: str, path: Path) -> None:
    cases = list(dict.fromkeys(job[:2] for job in results))
    shape = len({model for model, _ in cases}), len({data for _, data in cases})
    figure = Figure(figsize=(4.6 * shape[1], 3.4 * shape[0]), layout="constrained")
    for axes, case in zip(figure.subplots(*shape, squeeze=False).flat, cases, strict=True):
        schedules = [points for job, points in results.items() if job[:2] == case]
        for name in schedules[0]:
            rows = sorted(
                {(x[key], x["error"], x["spread"]) for points in schedules for x in points[name]}
            )
            axes.errorbar(
                *zip(*rows, strict=True),
                marker="o",
                label=f"{name}, {'default' if name in OURS else 'tuned'}",
            )
        axes.set(
            xscale="log",
            yscale="log",
            xlabel=f"{key} of a whole run",
            ylabel="test force RMSE (meV/Å)",
        )
        axes.set_title("model: {}, data: {}".format(*case))
        # Errors span too little for ticks at powers of ten.
        for axis, ticks in (axes.xaxis, LogLocator(subs=(1, 2, 5))), (axes.yaxis, MaxNLocator(6)):
            axis.set(major_locator=ticks, major_formatter="{x:g}", minor_formatter="")
        axes.legend()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="Holds acac/ and si/; see docs/benchmarks.md.")
    parser.add_argument("--out", type=Path, default=Path("run-convergence"))
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--data", nargs="+", choices=FILES, default=list(FILES))
    parser.add_argument("--peers", nargs="+", choices=FIRST_GUESSES, default=list(FIRST_GUESSES))
    parser.add_argument("--rules", nargs="+", choices=OURS, default=list(OURS))
    parser.add_argument("--epochs", nargs="+", type=int, help="The schedules.")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--width", type=int)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument(
        "--sensitivity", action="store_true", help="Vary the rate, batch and width instead."
    )
    parser.add_argument("--quick", action="store_true", help="Our model, acetylacetone, one seed.")
    options = set_up(parser)
    if options.quick:
        vars(options).update(models=["ours"], data=["acac"], peers=["adamw"], seeds=1, epochs=[12])
    options.peers = list(dict.fromkeys(["adamw", *options.peers]))
    options.out.mkdir(parents=True, exist_ok=True)
    runs, results = Runs(options.out / "runs.jsonl", options.folder, options.device), {}
    for model, data in product(options.models, options.data):
        width = options.width or MODELS[model][1].width
        for epochs in options.epochs or SCHEDULES[model, data]:
            base = Job(model, data, width, options.batch_size, epochs, "", 0.0, 0)
            if options.sensitivity:
                sensitivity(runs, base, options.rules)
            else:
                results[base] = compare(runs, base, options)
    if not results:
        return
    print_row(
        "case", "optimizer", "rate", "test force RMSE, meV/Å", "seconds", "steps, time to AdamW's"
    )
    for job, points in results.items():
        report(f"{job.model}, {job.data}, {job.epochs} epochs", points)
    for key in "steps", "seconds":
        plot(results, key, options.out / f"error_by_{key}.png")


if __name__ == "__main__":
    main()
