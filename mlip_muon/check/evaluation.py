"""Any calculator's results, with its failures as one kind of error."""

import numpy as np
from ase import Atoms
from ase.calculators.calculator import BaseCalculator

from mlip_muon.errors import InputError


def evaluate(atoms: Atoms, calculator: BaseCalculator) -> tuple[float, np.ndarray, np.ndarray]:
    """The energy in eV, forces [atoms, 3] in eV/Å, and stress [6] in eV/Å³, 0 for a molecule.

    It leaves the calculator on the atoms.
    """
    atoms.calc = calculator
    try:
        stress = atoms.get_stress() if atoms.pbc.any() else np.zeros(6)
        forces, energy = atoms.get_forces(), float(atoms.get_potential_energy())
    except InputError:
        raise
    except Exception as error:  # each calculator has its own way to refuse an element
        raise InputError(
            f"the calculator failed on {atoms.get_chemical_formula()} "
            f"({type(error).__name__}: {error}). It must know each element, and give the energy, "
            "the forces and a crystal's stress."
        ) from error
    if not np.isfinite([energy, forces.sum(), stress.sum()]).all():
        raise InputError("the calculator's energy, forces or stress are not finite.")
    return energy, forces, stress
