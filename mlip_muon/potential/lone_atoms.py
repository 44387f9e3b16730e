"""An atom with no neighbour has its element's shift, which is often only a fitted constant."""

from collections.abc import Collection

import numpy as np
from ase.data import chemical_symbols

from mlip_muon.errors import InputError


def lone_atoms_remark(lone: np.ndarray, guessed: Collection[int]) -> str | None:
    """Of the atomic numbers of lone atoms, and those whose isolated atom the model never saw."""
    if symbols := [chemical_symbols[z] for z in np.unique(lone).tolist() if z in guessed]:
        return (
            f"an atom of {' and '.join(symbols)} has no neighbour, and the model has no record of "
            "an isolated atom's energy, so cohesive and dissociation energies would be off by "
            "several eV. Take that energy from the program that labelled the data, or train with "
            "--isolated-atoms."
        )
    return None


def check_lone_atoms(lone: np.ndarray, guessed: Collection[int]) -> None:
    """For the atoms of structures that have no pair at all."""
    if remark := lone_atoms_remark(lone, guessed):
        raise InputError(remark)
