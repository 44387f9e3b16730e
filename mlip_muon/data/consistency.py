"""Labels that no potential can fit, since they contradict each other or the way atoms bind.

The yardstick is a pair potential, fitted to the forces. It is crude, so each check speaks only
where it fits well and the contradiction is gross.
"""

from typing import NamedTuple

import numpy as np

from mlip_muon.data.dataset import Dataset
from mlip_muon.data.doubts import NOBLE, RELAXED, Doubt
from mlip_muon.data.sample import FEWEST, NEIGHBOURS, Sample, sample_of
from mlip_muon.data.zeros import check_zeros

FITS, FITS_WELL, FITS_CLOSELY = 0.5, 0.7, 0.95  # shares of the forces' variance
# A bond's force constant times its length⁴, in eV Å², varies little (Badger's rule): H₂ has 11,
# organic molecules and salts 40 to 100, silicon and metals about 200, and W₂ 700.
SOFTEST, STIFFEST = 10.0, 800.0
AT_REST, WEAK = 0.1, 0.5  # eV/Å, as a root mean square. No forces in Hartree exceed the second.
SIGNIFICANT = 4.0  # standard deviations
# The most by which changes of a label may exceed the pair potential's, or fall short of them.
FACTOR, CLOSE_FACTOR = 8.0, 1.6


def check_consistency(dataset: Dataset, doubt: Doubt) -> None:
    """Each file by itself, the smallest together, and then their zeros of energy."""
    sample = sample_of(dataset)
    origins = sample.origins
    names, counts = np.unique(origins, return_counts=True)
    small = names[counts < FEWEST]
    groups = {name: origins == name for name in names[counts >= FEWEST]}
    if len(small):
        groups[small[0] + " and the other small files" * (len(small) > 1)] = np.isin(origins, small)
    found = [(name, _contradiction(sample.part(chosen))) for name, chosen in groups.items()]
    for name, (kind, text) in ((name, x) for name, x in found if x):
        doubt(kind, f"in {name}, {text}")
    if not any(x for _, x in found):
        check_zeros(dataset, sample, doubt)


class Agreement(NamedTuple):
    """Of the changes of a label between like frames with those of the pair potential."""

    correlation: float = 0.0  # of ranks; 0 if it may be chance
    slope: float = 1.0


def _contradiction(sample: Sample) -> tuple[str, str] | None:
    """The kind of doubt, and what is said."""
    if len(sample) < 4:
        return None
    coefficients, quality, stiffness, error = sample.fit()
    overlaps = _overlaps(sample)
    if quality < FITS_CLOSELY and _is_turned(overlaps):
        return "turned", (
            "the forces would push close atoms apart only if they were turned, so they are in "
            "other axes than the positions. Write the cell, the positions and the forces in the "
            "same axes, or train on the energies alone with --forces-weight 0."
        )
    rows = sample.records
    predicted = np.array([np.vstack([x.energy, x.stress]) for x in sample.terms]) @ coefficients
    energy = _agreement(sample, (rows["energy"] / rows["atoms"])[:, None], predicted[:, :1])
    stress = _agreement(sample, rows["stress"], predicted[:, 1:])
    # Frames that are relaxed, or on an ideal lattice, say little of any curvature, however many.
    margin = error * max(SIGNIFICANT, 1.5 * len(sample) ** 0.5)
    soft, stiff = stiffness - margin, stiffness + margin
    size = np.sqrt(np.median(rows["forces_squared"] / rows["atoms"]) / 3)
    is_opposed = energy.correlation < -0.5
    is_flipped = quality > FITS and stiff < 0 and (is_opposed or size > AT_REST)
    is_unsure = quality < FITS_WELL or soft <= 0
    if is_unsure and len(overlaps) >= FEWEST:  # the closest atoms still push each other apart
        is_flipped |= np.quantile([np.trace(overlap) for overlap, _ in overlaps], 0.75) < -0.3
    if is_flipped and energy.correlation <= 0:
        return "sign", (
            "the forces have the wrong sign: they "
            + ("point to where the energy rises" if is_opposed else "drive atoms from their places")
            + ". If they are the energy's gradient, give --forces-sign gradient. If only this "
            "file's are, rename its column to gradient."
        )
    if is_unsure:
        return None
    if energy.correlation < -0.9:
        return "energies", (
            "the energy rises along the forces, so one of them has the wrong sign. If these are "
            "binding energies, change their sign. For gradients, give --forces-sign gradient."
        )
    is_close = quality > FITS_CLOSELY and energy.correlation > 0.9
    if _is_off(energy, CLOSE_FACTOR if is_close else FACTOR):
        return "energies", (
            f"the energy changes about {energy.slope:.2g} times as much as the forces say, so "
            "their units do not match, or the energy is per atom. Give --energy-unit, "
            "--forces-unit and --length-unit, such as Hartree, Hartree/Bohr and Angstrom."
        )
    if stress.correlation < -0.7 or _is_off(stress, FACTOR):
        return "stress", (
            f"the stress changes about {stress.slope:.2g} times as much as the forces say, so its "
            "unit or sign is another. Give --stress-unit, such as GPa or kbar, and --stress-sign "
            "vasp if a compressed cell's is positive. If it is a virial, give --virial-key."
        )
    if sample.dataset.assumed.isdisjoint(sample.origins):
        return None
    has_noble = sample.dataset.composition[sample.indices][:, NOBLE].any()
    is_weak = stiffness < SOFTEST and size < WEAK and not has_noble
    if is_weak or (
        stiffness > STIFFEST and np.median([x.closeness for x in sample.terms]) > RELAXED
    ):
        how, units = ("softer", "Hartree or Ry") if is_weak else ("stiffer", "kcal/mol or kJ/mol")
        return "forces", (
            f"the forces make the bonds far {how} than any of their length. If they are in "
            f"{units}, give --energy-unit, and --forces-unit if that is not per Angstrom. If they "
            "are right, give --energy-unit eV."
        )
    return None


def _is_off(agreement: Agreement, factor: float) -> bool:
    return abs(agreement.correlation) > 0.5 and not 1 / factor < abs(agreement.slope) < factor


def _agreement(sample: Sample, labels: np.ndarray, predicted: np.ndarray) -> Agreement:
    """Both are [frames, components]. Forces say nothing of what the cell alone does to them."""
    from scipy.stats import spearmanr  # slow to import

    changes, frames = [], 0
    for places in sample.formulas():
        places = places[np.isfinite(labels[places, 0])]
        if len(places) < 4:
            continue
        both = np.stack([labels[places], predicted[places]], -1)
        if labels.shape[1] == 1:
            both[:, 0], used = _at_one_cell(sample.part(places), both[:, 0])
            frames -= used
        distances = sample.distances(places)
        nearest = np.argsort(distances, axis=1)[:, :NEIGHBOURS]
        is_new = np.isfinite(np.take_along_axis(distances, nearest, 1))
        changes.append((both[:, None] - both[nearest])[is_new].reshape(-1, 2))
        frames += len(np.unique(predicted[places], axis=0))
    if frames < 5 or not np.ptp(found := np.concatenate(changes), axis=0).all():
        return Agreement()
    found = np.concatenate([found, -found])  # a pair has no first frame
    correlation = float(spearmanr(*found.T).statistic)
    if np.arctanh(min(abs(correlation), 0.9999)) * np.sqrt(frames - 3) < SIGNIFICANT:
        return Agreement()
    large = found[found[:, 1] >= np.quantile(found[found[:, 1] > 0, 1], 0.5)]
    return Agreement(correlation, float(np.median(large[:, 0] / large[:, 1])))


def _at_one_cell(sample: Sample, values: np.ndarray) -> tuple[np.ndarray, int]:
    """[frames, 2] without what follows the cell's size and shape, and how many terms that took."""
    volumes = np.nan_to_num(1 / sample.records["volume"])
    volumes = volumes / (volumes.mean() or 1)
    shapes = [sample.dataset.structure(k).cell.cellpar() for k in sample.indices]
    design = np.column_stack([np.vander(volumes, 3, True), volumes[:, None].astype(bool) * shapes])
    fitted, _, rank, _ = np.linalg.lstsq(design, values, rcond=1e-9)
    return (values - design @ fitted) * (rank < len(values)), int(rank)


def _overlaps(sample: Sample) -> list[tuple[np.ndarray, int]]:
    """[3, 3] of each frame's forces with a plain repulsion's, both of length 1, and their size."""
    found = []
    for terms, forces in zip(sample.terms, sample.forces, strict=True):
        sizes, size = np.linalg.norm(forces, axis=1), np.sqrt(np.square(forces).mean())
        distinct = len(np.unique(sizes.round(3)))
        # Rattled, and not an ideal slab or cluster, whose outer atoms are drawn inwards.
        if distinct >= max(4, 0.75 * len(sizes)) and np.median(sizes) > max(size, AT_REST):
            norms = np.linalg.norm(forces) * np.linalg.norm(terms.repulsion) + 1e-300
            found.append((forces.T @ terms.repulsion / norms, forces.size))
    return found


def _is_turned(overlaps: list[tuple[np.ndarray, int]]) -> bool:
    """Whether most frames' forces follow the repulsion far better in other axes."""
    verdicts = []
    for overlap, size in overlaps:
        plain, best = np.trace(overlap) ** 2, np.linalg.norm(overlap, "nuc") ** 2
        # An F-test, with three angles against the components that are left.
        verdicts.append(best - plain > max(0.1, 15 * (1 - best) / (size - 7)))
    return len(verdicts) >= 4 and bool(np.mean(verdicts) > 0.6)
