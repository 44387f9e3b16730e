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


def _errors(row: Row) -> list[str]:
    return [number(row["forces"]), f"{rise(row):+.1f}"]


def equal_steps(searches: list[Search]) -> None:
    rows = []
    for search in searches:
        for k, method in enumerate(search.case.methods):
            row, name = search.tuned(method), _name(search) * (k == 0)
            cells = [*_errors(row), number(row["drift"]), number(row["energy"])]
            rows.append([name, LABELS[method], f"{row['lr']:g}", *cells])
    table(["case", "method", "rate", "forces", "rise", "drift", "energy"], rows)

    pairs = [(x.tuned("keep"), x.tuned("adam")) for x in searches]
    ratios = [ours["forces"] / theirs["forces"] for ours, theirs in pairs]
    print(f"Force error over Adam's: mean {geometric_mean(ratios):.2f}, worst {max(ratios):.2f}")
    ours, theirs = (mean(map(rise, side)) for side in zip(*pairs, strict=True))
    worst = max(rise(a) - rise(b) for a, b in pairs)
    print(f"Mean rise: {ours:+.1f} against Adam's {theirs:+.1f}; at worst {worst:+.1f} from it\n")


def to_a_peers_error(searches: list[Search], method: str, peer: str, is_timed: bool) -> None:
    """The shortest run that reaches it on the validation frames; or else the whole run."""
    rows = []
    for search in (x for x in searches if peer in x.case.methods):
        found, theirs = search.matching(method, peer), search.tuned(peer)
        ours = found or search.tuned(method)
        steps = f"{ours['steps']} / {theirs['steps']}" if found else "not reached"
        errors = map(" / ".join, zip(_errors(ours), _errors(theirs), strict=True))
        times = [f"{ours['seconds']:.0f} / {theirs['seconds']:.0f}"] if is_timed else []
        rows.append([_name(search), steps, *errors, *times])
    print(f"{LABELS[method]} / {LABELS[peer]}\n")
    table(["case", "steps", "forces", "rise", *["seconds"] * is_timed], rows)


def fresh_head(search: Search) -> None:
    rows = [(LABELS[x], search.tuned(x)) for x in search.case.methods]
    cells = [[x, f"{y['lr']:g}", number(y["forces"]), number(y["energy"])] for x, y in rows]
    table([search.name, "rate", "forces", "energy"], cells)


def tables(searches: list[Search], are_shortened: bool) -> None:
    if whole := [x for x in searches if not x.case.has_fresh_head]:
        equal_steps(whole)
    if whole and are_shortened:
        to_a_peers_error(whole, "keep", "replay", is_timed=True)
        to_a_peers_error(whole, "auto", "adam", is_timed=False)
    for search in searches:
        if search.case.has_fresh_head:
            fresh_head(search)


def plot(searches: list[Search], path: Path) -> None:
    """A line joins a method's rates, at the case's full steps."""
    searches = [x for x in searches if not x.case.has_fresh_head]
    figure = Figure(figsize=(3 * len(searches), 4), layout="constrained")
    panels = figure.subplots(1, len(searches), squeeze=False)[0]
    for search, axes in zip(searches, panels, strict=True):
        for method, marker in zip(LABELS, "os^vD", strict=True):
            rows = search.on_record(method)
            points = ([x[key] for x in rows] for key in ("forces", "old"))
            axes.plot(*points, marker=marker, label=LABELS[method])
        before = search.tuned("adam")["before"]
        axes.axhline(before, color="grey", linestyle=":", label="before fine-tuning")
        axes.set_ylim(0.9 * before, 3 * before)  # a run that diverged lies far above
        axes.set_title(_name(search), fontsize=10)
    figure.supxlabel("new force error, meV/Å")
    figure.supylabel("old force error, meV/Å")
    handles = panels[0].get_legend_handles_labels()
    figure.legend(*handles, loc="outside upper center", ncols=6, frameon=False)
    figure.savefig(path, dpi=90)
