"""Two zeros of energy in one data set, as two programs or two sets of settings give."""

from collections.abc import Iterator

import numpy as np

from mlip_muon.data.dataset import Dataset
from mlip_muon.data.doubts import Doubt
from mlip_muon.data.sample import Sample
from mlip_muon.data.statistics import OUTLYING, robust_fit

SMALLEST = 0.02  # eV/atom. Other k-points alone can shift a cell by nearly as much.
GROSS = 10.0  # eV/atom, more than any binding energy
ALIKE = 1.5  # times the distance at which frames of one side find their nearest
FEWEST, SHARE = 4, 0.1  # frames on each side of a step within a file. Fewer are outliers.
SUSPECTS = 20  # files of each formula that are held against the rest
REMEDY = (
    "These are two zeros of energy, as other programs, settings or charges give, and no potential "
    "can fit both. Train on one of the sets, shift one's energies, or give one's frames "
    "config_energy_weight=0, so that only their forces count."
)


def check_zeros(dataset: Dataset, sample: Sample, doubt: Doubt) -> None:
    if found := next(_steps(sample), None) or next(_gross_steps(dataset), None):
        doubt("energies", f"{found} {REMEDY}")


def _steps(sample: Sample) -> Iterator[str]:
    """Between like frames, the energy may change only as the forces say."""
    if len(sample) < 2 * FEWEST:
        return
    coefficients, rows, origins = sample.fit().coefficients, sample.records, sample.origins
    predicted = np.array([x.energy @ coefficients for x in sample.terms])
    left, densities = rows["energy"] / rows["atoms"] - predicted, rows["atoms"] / rows["volume"]
    for places in sample.formulas(reduced=True):
        places = places[np.isfinite(left[places])]
        if len(places) < 2 * FEWEST:
            continue
        values, files, distances = left[places], origins[places], sample.distances(places)
        trends = np.column_stack([predicted, densities, densities**2])[places]
        for name in _suspects(files, values):
            side = files == name
            if step := _step(values, trends, distances, side, OUTLYING / 2):
                other = files[~side][distances[side][:, ~side].min(0).argmin()]
                yield _said(f"the frames of {name}", step, f"like frames of {other}")
        fewest = max(FEWEST, int(SHARE * len(places)))
        ordered = np.sort(values)[fewest - 1 : len(values) - fewest + 1]
        is_high = values > ordered[np.diff(ordered).argmax()]
        side = is_high if is_high.mean() < 0.5 else ~is_high
        if step := _step(values, trends, distances, side, OUTLYING):  # this side was sought
            indices = sample.indices[places]
            one, other = (sample.dataset.places[indices[x][0]] for x in (side, ~side))
            yield _said(f"many frames, such as {one},", step, f"like frames, such as {other}")


def _suspects(files: np.ndarray, values: np.ndarray) -> list[str]:
    """The files that lie furthest from the rest. Of two, the smaller is called the odd one."""
    names, counts = np.unique(files, return_counts=True)
    middle, sizes = np.median(values), dict(zip(names.tolist(), counts.tolist(), strict=True))
    gaps = {
        x: abs(np.median(values[files == x]) - middle) for x in sizes if 1 < sizes[x] < len(files)
    }
    return sorted(sorted(gaps, key=gaps.__getitem__)[-SUSPECTS:], key=sizes.__getitem__)


def _step(
    values: np.ndarray, trends: np.ndarray, distances: np.ndarray, side: np.ndarray, margin: float
) -> float | None:
    """In eV/atom: by how much one side lies above the other where they meet, if beyond doubt.

    What follows the `trends` [frames, terms] within each side is no step.
    """
    is_across = side[:, None] != side
    (own, own_gaps), (other, gaps) = (
        (masked.argmin(1), masked.min(1))
        for masked in (np.where(x, np.inf, distances) for x in (is_across, ~is_across))
    )
    if not np.isfinite(own_gaps).any():
        return None
    meets = np.isfinite(own_gaps) & (gaps <= ALIKE * own_gaps)
    if (meets & side).sum() < 2 or (meets & ~side).sum() < 2 or meets.sum() < FEWEST + 2:
        return None
    design = np.column_stack([side, ~side, trends])
    values = values - trends @ robust_fit(design, values)[2:]
    steps = ((values - values[other]) * np.where(side, 1, -1))[meets]
    step = np.median(steps)
    noise = max(np.median(np.abs(x)) for x in ((values - values[own])[meets], steps - step))
    return float(step) if abs(step) > max(margin * noise, SMALLEST) else None


def _gross_steps(dataset: Dataset) -> Iterator[str]:
    """Of any formulas, with forces or without: no sum of atoms' energies fits two files."""
    rows = dataset.records
    is_pressed = rows["forces_squared"] > 3 * GROSS**2 * rows["atoms"]
    chosen = np.flatnonzero(np.isfinite(rows["energy"]) & (rows["atoms"] > 2) & ~is_pressed)
    files = np.array(dataset.origins, object)[chosen]
    names, which, counts = np.unique(files, return_inverse=True, return_counts=True)
    if len(names) < 2:
        return
    atoms, present = rows["atoms"][chosen], np.flatnonzero(dataset.composition.any(0))
    fractions = dataset.composition[:, present][chosen] / atoms[:, None]
    energies = rows["energy"][chosen] / atoms
    errors = energies - fractions @ robust_fit(fractions, energies)
    by_file = np.split(errors[np.argsort(which, kind="stable")], counts.cumsum()[:-1])
    for name, its in zip(names, by_file, strict=True):
        if len(its) >= FEWEST and abs(step := float(np.median(its))) > GROSS:
            yield _said(f"the frames of {name}", step, "what the other files give for their atoms")


def _said(these: str, step: float, those: str) -> str:
    return f"{these} lie {abs(step):.3g} eV/atom {'above' if step > 0 else 'below'} {those}."
