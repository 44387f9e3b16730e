"""Elastic constants from finite differences of stress, with the atoms relaxed."""

from dataclasses import dataclass

import numpy as np
from ase import Atoms, units
from ase.calculators.calculator import BaseCalculator
from ase.stress import voigt_6_to_full_3x3_strain
from scipy.linalg import pinvh

from mlip_muon.check.evaluation import evaluate

STRAIN = 0.002
SOFTEST = 0.01  # GPa; less cannot be told from zero
# In the standard axes. Symmetry fixes the others.
INDEPENDENT = {
    "cubic": "11 12 44",
    "hexagonal": "11 12 13 33 44",
    "trigonal": "11 12 13 14 15 33 44",
    "tetragonal": "11 12 13 16 33 44 66",
    "orthorhombic": "11 12 13 22 23 33 44 55 66",
    "monoclinic": "11 12 13 15 22 23 25 33 35 44 46 55 66",
    "triclinic": "11 12 13 14 15 16 22 23 24 25 26 33 34 35 36 44 45 46 55 56 66",
}


@dataclass(frozen=True)
class Elasticity:
    constants: np.ndarray  # [6, 6] in GPa, in Voigt's order and the conventional cell's axes
    system: str

    @property
    def bulk_modulus(self) -> float:
        """In GPa, under hydrostatic pressure with the shape free, which is Reuss's average."""
        compressibility = pinvh(self.constants)[:3, :3].sum()
        return float(1 / compressibility) if compressibility else 0.0

    @property
    def least_eigenvalue(self) -> float:
        """In GPa, of the tensor itself, so that it does not depend on the axes."""
        scales = np.sqrt([1, 1, 1, 2, 2, 2])
        return float(np.linalg.eigvalsh(self.constants * np.outer(scales, scales))[0])

    @property
    def is_stable(self) -> bool:
        """Born's criterion for any crystal system: every strain costs energy."""
        return self.least_eigenvalue > SOFTEST

    @property
    def independent(self) -> dict[str, float]:
        """By a name such as "C11". Some classes of a system lack C14, C15 or C16."""
        found = {
            f"C{i}{j}": float(self.constants[int(i) - 1, int(j) - 1])
            for i, j in map(tuple, INDEPENDENT[self.system].split())
        }
        return {k: x for k, x in found.items() if k not in ("C14", "C15", "C16") or abs(x) > 0.05}


def strained(atoms: Atoms, strain: np.ndarray) -> Atoms:
    """A copy, under a strain [6] in Voigt's notation."""
    atoms = atoms.copy()
    atoms.set_cell(atoms.cell @ voigt_6_to_full_3x3_strain(strain), scale_atoms=True)
    return atoms


def elasticity(
    atoms: Atoms, calculator: BaseCalculator, force_constants: np.ndarray, system: str
) -> Elasticity:
    """The atoms relax harmonically, which needs no search and cannot leave a saddle point."""
    clamped, pulls = np.empty((6, 6)), np.empty((6, 3 * len(atoms)))
    for k, strain in enumerate(STRAIN * np.eye(6)):
        ahead, behind = (evaluate(strained(atoms, x), calculator) for x in (strain, -strain))
        pulls[k] = (ahead[1] - behind[1]).ravel() / (2 * STRAIN)
        clamped[k] = (ahead[2] - behind[2]) / (2 * STRAIN)
    # The first atom stays, which takes out the translations.
    pulls, hessian = pulls[:, 3:], force_constants.sum(2).reshape(3 * len(atoms), -1)[3:, 3:]
    relief = pulls @ pinvh((hessian + hessian.T) / 2, atol=1e-4) @ pulls.T if pulls.size else 0
    relaxed = (clamped + clamped.T) / 2 - relief / atoms.get_volume()
    return Elasticity(relaxed / units.GPa, system)
