"""The time to the stock trainer's error, on aspirin. It prints all that is on record."""

import argparse
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.acceleration.trainers import BATCH, Job, train
from benchmarks.convergence.report import number, table
from benchmarks.records import Records, Row
from benchmarks.timing import set_up

RECORDS = Path(__file__).with_name("runs.jsonl")
NAMES = {"mace": "MACE", "nequip": "NequIP", "adam": "Adam", "soap": "SOAP", "auto": "Auto"}
COLOURS = {"adam": "C0", "auto": "C1", "soap": "C2"}
EPOCHS = 106  # of 190 steps
DEFAULT = 0.01  # Adam's rate in both trainers


def stock_job(trainer: str) -> Job:
    """A few steps tell their cost. The errors are those of the accelerated run, to rounding."""
    return Job(trainer, "adam", DEFAULT, epochs=3, frames=50, accelerated=False)


def runs_of(records: Records, trainer: str) -> dict[str, Row]:
    """By label. The stock trainer comes first, if both of its runs are on record."""
    rows = records.find_all({"trainer": trainer, "accelerated": True, "epochs": EPOCHS})
    adam = records.find(Job(trainer, "adam", DEFAULT, EPOCHS)._asdict())
    if not (adam and (stock := records.find(stock_job(trainer)._asdict()))):
        return {}
    # After the first epoch, in which TorchScript warms up.
    epoch = (stock["seconds"][-1] - stock["seconds"][0]) / (stock["epochs"] - 1)
    epoch *= adam["frames"] / stock["frames"]
    found = {"stock trainer": adam | {"seconds": [epoch * (k + 1) for k in range(EPOCHS)]}}
    for row in sorted(rows, key=lambda x: (x["optimizer"], x["lr"])):
        rate = f" at {row['lr']:g}" * (row["optimizer"] != "auto")
        found[f"accelerated, {NAMES[row['optimizer']]}{rate}"] = row
    return found


def cells(row: Row, stock: Row) -> list[str]:
    """Neither schedule looks ahead, so a shorter run is the start of a longer one."""
    goal, per_epoch = min(stock["forces"]), row["frames"] // BATCH
    epoch = next((k for k, error in enumerate(row["forces"]) if error <= goal), None)
    reached = ["not reached", "-", "-"]
    if epoch is not None:
        seconds, theirs = row["seconds"][epoch], stock["seconds"][stock["forces"].index(goal)]
        reached = [f"{per_epoch * (epoch + 1):,}", number(seconds / 60), f"{theirs / seconds:.0f}×"]
    whole = [f"{per_epoch * row['epochs']:,}", *(number(row[x]) for x in ("test", "test energy"))]
    return [*whole, *reached]


def plot(runs: dict[str, dict[str, Row]], path: Path) -> None:
    figure = Figure(figsize=(4.5 * len(runs), 6), layout="constrained")
    panels = figure.subplots(2, len(runs), sharex="col", squeeze=False)
    for (trainer, its), column in zip(runs.items(), panels.T, strict=True):
        labels = {"forces": "force MAE, meV/Å", "energies": "energy MAE, meV"}
        for axes, (key, label) in zip(column, labels.items(), strict=True):
            for name, row in its.items():
                style = "grey" if name == "stock trainer" else COLOURS[row["optimizer"]]
                style += "--" * (row["optimizer"] == "adam" and row["lr"] != DEFAULT)
                axes.loglog([x / 60 for x in row["seconds"]], row[key], style, label=name)
            axes.set_ylabel(f"validation {label}")
        column[0].set_title(f"{NAMES[trainer]} on aspirin")
        column[0].legend(frameon=False, loc="upper right", fontsize=7)
        column[1].set_xlabel("minutes of one CPU core")
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.acceleration.convergence")
    parser.description = __doc__
    parser.add_argument("data", type=Path, help="A folder of data sets; see docs/benchmarks.md.")
    parser.add_argument("--records", type=Path, default=RECORDS)
    parser.add_argument("--trainer", choices=["mace", "nequip"], help="Make runs in this one.")
    parser.add_argument("--optimizer", choices=["stock", "adam", "soap", "auto"], default="auto")
    parser.add_argument("--rates", nargs="+", type=float, default=[DEFAULT], help="Not Auto's.")
    parser.add_argument("--epochs", type=int, default=EPOCHS)
    parser.add_argument("--plot", type=Path)
    options = set_up(parser)
    records, data = Records(options.records.resolve()), options.data.resolve()
    rates = [1.0] if options.optimizer == "auto" else options.rates
    jobs = [Job(options.trainer, options.optimizer, lr, options.epochs) for lr in rates]
    jobs = [stock_job(options.trainer)] if options.optimizer == "stock" else jobs
    for job in jobs if options.trainer else ():
        records.get(job._asdict(), lambda job=job: train(job, data))
    runs = {x: its for x in ("mace", "nequip") if (its := runs_of(records, x))}
    head = ["model", "run", "steps", "forces", "energy", "steps to match", "minutes", "sooner"]
    rows = [
        [NAMES[trainer], name, *cells(row, its["stock trainer"])]
        for trainer, its in runs.items()
        for name, row in its.items()
    ]
    table(head, rows)
    if options.plot:
        plot(runs, options.plot)


if __name__ == "__main__":
    main()
