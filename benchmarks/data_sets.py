"""Reference data that are not in extended XYZ."""

from pathlib import Path

import numpy as np
from ase import Atoms, units
from ase.calculators.singlepoint import SinglePointCalculator


def rmd17(data: Path, molecule: str, split: str) -> list[Atoms]:
    """In eV and Å."""
    arrays, unit = dict(np.load(data / f"rmd17/{molecule}_{split}.npz")), units.kcal / units.mol
    frames = [Atoms(arrays["nuclear_charges"], x) for x in arrays["coords"]]
    for atoms, energy, forces in zip(frames, arrays["energies"], arrays["forces"], strict=True):
        atoms.calc = SinglePointCalculator(atoms, energy=energy * unit, forces=forces * unit)
    return frames
