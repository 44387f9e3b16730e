"""Frames with a quantum chemist's zero of energy, and a check of a run's last lines."""

import re

import numpy as np
from ase.build import molecule
from ase.calculators.emt import EMT

from tests.structures import labelled

ZEROS = {1: -13.6, 6: -1029.4, 8: -2041.8}  # eV


def molecules(count, zeros=None, names=("CH3OH", "CH4", "H2O"), teacher=None):
    """Labelled by the calculator `teacher`, or by EMT, with `zeros` added for each atom."""
    frames = []
    for seed in range(count):
        atoms = molecule(names[seed % len(names)])
        atoms.rattle(0.05, seed=seed)
        atoms.calc = teacher or EMT()
        energy = atoms.get_potential_energy() + sum((zeros or {}).get(z, 0) for z in atoms.numbers)
        frames.append(labelled(atoms, energy=energy, forces=atoms.get_forces()))
    return frames


def errors(calculator, frames):
    """Mean absolute, of the forces in meV/Å and of the energies in meV/atom."""
    forces = [calculator.get_forces(x) - x.get_forces() for x in frames]
    energies = [
        (calculator.get_potential_energy(x) - x.get_potential_energy()) / len(x) for x in frames
    ]
    return 1e3 * abs(np.concatenate(forces)).mean(), 1e3 * np.abs(energies).mean()


def closing(printed, frames):
    """The errors before and after, and the calculator of the last line, which must have those."""
    rows = (re.findall(rf"{x}: (\S+) -> (\S+) meV", printed)[-1] for x in ("forces", "energy"))
    before, after = np.array(list(rows), float).T
    exec(re.findall(r"To load the result in ASE:\n +(.*)", printed)[-1], names := {})
    np.testing.assert_allclose(errors(names["calc"], frames), after, rtol=1e-3, atol=0.3)
    return before, after, names["calc"]
