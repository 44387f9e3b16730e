"""The tables and the plot."""

from pathlib import Path
from statistics import geometric_mean, mean

from matplotlib.figure import Figure

from benchmarks.convergence.report import number, table
from benchmarks.finetuning.search import Search
from benchmarks.records import Row

LABELS = {
    "adam": "Adam",
    "replay": "Adam with replay",
    "frozen": "Adam, last layers",
    "auto": "Auto",
    "keep": "Auto with keep",
}


def rise(row: Row) -> float:
    return row["old"] - row["before"]


def _name(search: Search) -> str:
    return search.name + (f" (unseen {search.case.unseen})" if search.case.unseen else "")


def _cells(row: Row) -> list[str]:
    errors = [number(row["forces"]), number(row["energy"]), f"{rise(row):+.1f}"]
    return [
        f"{row['lr']:g}",
        str(row["steps"]),
        *errors,
        number(row["drift"]),
        f"{row['seconds']:.0f}",
    ]


def tables(searches: list[Search]) -> None:
    rows = []
    for search in searches:
        found = [(LABELS[x], search.tuned(x)) for x in search.case.methods]
        if search.case.is_long:
            found.append(("Auto with keep, shorter", search.run("keep", fraction=4)))
        elif (shortest := search.matching("keep", "replay")) not in (None, search.tuned("keep")):
            found.append(("Auto with keep, to replay's error", shortest))
        rows += [[_name(search) * (k == 0), x, *_cells(row)] for k, (x, row) in enumerate(found)]
    head = ["case", "method", "rate", "steps", "forces", "energy", "rise", "drift", "seconds"]
    table(head, rows)

    pairs = [(x.tuned("keep"), x.tuned("adam")) for x in searches]
    ratios = [ours["forces"] / theirs["forces"] for ours, theirs in pairs]
    print(f"Force error over Adam's: mean {geometric_mean(ratios):.2f}, worst {max(ratios):.2f}")
    ours, theirs = (mean(map(rise, side)) for side in zip(*pairs, strict=True))
    worst = max(rise(a) - rise(b) for a, b in pairs)
    print(f"Mean rise: {ours:+.1f} against Adam's {theirs:+.1f}; at worst {worst:+.1f} from Adam's")


def plot(searches: list[Search], path: Path) -> None:
    """A line joins a method's rates, at the case's full steps."""
    figure = Figure(figsize=(3.6 * len(searches), 4), layout="constrained")
    panels = figure.subplots(1, len(searches), squeeze=False)[0]
    for search, axes in zip(searches, panels, strict=True):
        for k, (method, label) in enumerate(LABELS.items()):
            rows = search.on_record(method)
            points = ([x[key] for x in rows] for key in ("forces", "old"))
            axes.plot(*points, marker="os^vD"[k], label=label)
        before = search.tuned("adam")["before"]
        axes.axhline(before, color="grey", linestyle=":", label="before fine-tuning")
        axes.set_ylim(0.9 * before, 2.5 * before)  # a run that diverged lies far above
        axes.set_title(_name(search), fontsize=10)
    figure.supxlabel("new force error, meV/Å")
    figure.supylabel("old force error, meV/Å")
    handles = panels[0].get_legend_handles_labels()
    figure.legend(*handles, loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, dpi=90)
