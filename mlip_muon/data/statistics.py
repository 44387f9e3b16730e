"""The constants that a model takes from its training data."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from mlip_muon.data.dataset import Dataset

# An error is an outlier past this many times the median error. Normal errors end at about 5.
OUTLYING = 10
SMALL_ENERGY = 0.01  # eV/atom; no smaller error is an outlier
FEW, LARGE_ENERGY = 8, 1.0  # Fewer frames have no typical error, so there it must be this large.


class Statistics(NamedTuple):
    """The arguments of `Potential` that follow its configuration."""

    elements: list[int]  # atomic numbers
    shifts: list[float]  # eV for each element
    scale: float  # root mean square of the force components, eV/Å
    neighbours: float  # mean number within the cutoff


def statistics(
    dataset: Dataset,
    indices: np.ndarray | None = None,
    elements: Sequence[int] | None = None,
    isolated: Mapping[int, float] | None = None,
    *,
    robust: bool = True,
) -> Statistics:
    """Of the frames at `indices`, or of all. By default, the elements are those of all frames.

    `isolated` has energies of isolated atoms in eV, by atomic number, beside those in the data.
    If `robust`, a few wrong labels change nothing.
    """
    indices = np.arange(len(dataset)) if indices is None else indices
    elements = list(elements or np.flatnonzero(dataset.composition.any(0)).tolist())
    rows = dataset.records[indices]
    counts = dataset.composition[:, elements][indices]
    references = reference_energies(dataset, isolated)
    shifts = np.array([references.get(z, 0.0) for z in elements])
    residuals = rows["energy"] - counts @ shifts
    shifts += fit_shifts(dataset, indices, elements, residuals, references, robust)
    with_forces = rows[np.isfinite(rows["forces_squared"])]
    sizes = np.sqrt(with_forces["forces_squared"] / with_forces["atoms"])
    if robust and len(sizes) and (usual := np.quantile(sizes, 0.9, method="lower")) > 0.01:
        with_forces = with_forces[sizes <= OUTLYING * usual]
    scale = np.sqrt(with_forces["forces_squared"].sum() / max(3 * with_forces["atoms"].sum(), 1))
    neighbours = max(2 * rows["pairs"].sum() / rows["atoms"].sum(), 1.0)
    # Relaxed structures have next to no forces, which says nothing of the energy's scale.
    return Statistics(
        elements, shifts.tolist(), float(scale) if scale > 0.01 else 1.0, float(neighbours)
    )


def is_isolated(dataset: Dataset) -> np.ndarray:
    """[frames]: a single atom with no neighbour, not even an image of itself."""
    return (dataset.records["atoms"] == 1) & (dataset.records["pairs"] == 0)


def reference_energies(
    dataset: Dataset, given: Mapping[int, float] | None = None
) -> dict[int, float]:
    """The energy of each isolated atom in the data, in eV. Those `given` win."""
    lone = is_isolated(dataset) & np.isfinite(dataset.records["energy"])
    numbers, energies = dataset.composition[lone].argmax(1), dataset.records["energy"][lone]
    found = {int(z): float(energies[numbers == z].mean()) for z in np.unique(numbers)}
    return found | dict(given or {})


def fit_shifts(
    dataset: Dataset,
    indices: np.ndarray,
    elements: Sequence[int],
    residuals: np.ndarray,
    fixed: Collection[int],
    robust: bool = True,
) -> np.ndarray:
    """The change of each element's shift that best removes these energy residuals, per atom.

    The `fixed` elements keep theirs. Where compositions do not tell elements apart,
    the change is the smallest. If `robust`, outliers are left out of the least squares.
    """
    free = ~np.isin(elements, list(fixed))
    known = np.isfinite(residuals)
    atoms = dataset.records["atoms"][indices][known]
    fractions = dataset.composition[:, np.array(elements)[free]][indices][known] / atoms[:, None]
    change, roots = np.zeros(len(elements)), np.sqrt(dataset.weights[indices, 0][known])
    if fractions.size:
        system = fractions * roots[:, None], residuals[known] / atoms * roots
        change[free] = robust_fit(*system) if robust else _least_squares(*system)
    return change


def _least_squares(design: np.ndarray, target: np.ndarray) -> np.ndarray:
    return np.linalg.lstsq(design, target, rcond=1e-9)[0]


def robust_fit(design: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Least squares without the outliers, which a fit of least absolute errors shows."""
    found, _, rank, _ = np.linalg.lstsq(design, target, rcond=1e-9)
    if len(target) < rank + 3:  # too few to outvote one
        return found
    start = found
    for _ in range(50):
        errors = target - design @ start
        weighted = design.T / np.maximum(np.abs(errors), SMALL_ENERGY / 100)
        step = np.linalg.lstsq(weighted @ design, weighted @ errors, rcond=1e-13)[0]
        start = start + step
        if np.abs(design @ step).max() < SMALL_ENERGY / 100:
            break
    errors = target - design @ start
    typical = np.median(np.sort(np.abs(errors))[rank:])  # such a fit meets `rank` frames exactly
    small = SMALL_ENERGY if len(target) >= rank + FEW else LARGE_ENERGY
    is_kept = np.abs(errors) <= max(OUTLYING * typical, small)
    return found if is_kept.all() else start + _least_squares(design[is_kept], errors[is_kept])
