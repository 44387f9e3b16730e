"""The nearest minimum of a molecule, or of a crystal within its space group."""

from dataclasses import dataclass, replace

import numpy as np
from ase import Atoms, units
from ase.calculators.calculator import BaseCalculator
from ase.constraints import FixSymmetry
from ase.filters import UnitCellFilter
from ase.optimize import BFGS

from mlip_muon.check.evaluation import evaluate
from mlip_muon.check.lattice import TOLERANCE, Lattice, standardized
from mlip_muon.check.structure import pieces
from mlip_muon.check.vibrations import Vibrations, force_constants, normal_modes
from mlip_muon.errors import InputError

FORCE, STRESS = 1e-3, 0.01  # eV/Å and GPa
MOST_STEPS = 500
ROUGH = 10  # times those, after the last step: some models are too noisy for more
MOST_STRETCH = 1.5  # of the cell, in any direction
PUSH, MOST_PUSHES = 0.2, 3  # Å, along a molecule's imaginary mode


@dataclass(frozen=True)
class Relaxation:
    atoms: Atoms  # the last structure; of a crystal, its primitive cell
    energy: float  # eV/atom
    force: float  # the greatest that is left, in eV/Å
    stress: float  # the same, in GPa
    steps: int
    failure: str | None  # why it did not converge
    pushes: int = 0  # of a molecule, off saddle points


def relax_molecule(
    atoms: Atoms, calculator: BaseCalculator
) -> tuple[Relaxation, Vibrations | None]:
    """Symmetry or a flat torsion can end a search on a saddle point, so it is pushed off."""
    atoms, steps = atoms.copy(), 0
    for pushes in range(MOST_PUSHES + 1):
        found = _relax(atoms, calculator)
        steps += found.steps
        found = replace(found, steps=steps, pushes=pushes)
        if found.failure or pieces(found.atoms)[0] > 1:
            return replace(found, failure=found.failure or "it fell apart"), None
        constants = force_constants(atoms, calculator, np.ones(3, int))
        frequencies, motions = normal_modes(atoms, constants)
        if (vibrations := Vibrations(frequencies)).is_stable:
            break
        atoms.positions += PUSH * motions[0] / np.linalg.norm(motions[0], axis=1).max()
    return found, vibrations


def relax_crystal(atoms: Atoms, calculator: BaseCalculator) -> tuple[Relaxation, Lattice]:
    (atoms, lattice), steps = standardized(atoms), 0
    while True:
        # Or rounding would carry an unstable crystal off to another, which would pass.
        atoms.set_constraint(FixSymmetry(atoms, symprec=TOLERANCE / 100))
        found, before = _relax(atoms, calculator), (lattice.number, len(atoms))
        atoms, lattice = standardized(found.atoms)
        steps += found.steps
        # A higher symmetry has been made exact, which moves the atoms a little.
        if found.failure or (lattice.number <= before[0] and len(atoms) == before[1]):
            return replace(found, atoms=atoms.copy(), steps=steps), lattice


def _relax(atoms: Atoms, calculator: BaseCalculator) -> Relaxation:
    evaluate(atoms, calculator)  # a failure here is the input's, and later it is the model's
    # With this factor the cell is about as stiff as a bond, whatever its size.
    moving = UnitCellFilter(atoms, cell_factor=len(atoms) ** 0.5) if atoms.pbc.any() else atoms
    optimizer, start = BFGS(moving, logfile=None, maxstep=0.1), atoms.cell.copy()  # type: ignore[arg-type]
    for step in range(MOST_STEPS + 1):
        try:
            energy, forces, stresses = evaluate(atoms, calculator)
        except InputError as error:
            failure = str(error.__cause__ or error).rstrip(".")
            break
        force, stress = np.linalg.norm(forces, axis=1).max(), np.abs(stresses).max() / units.GPa
        last = atoms.copy()
        last.set_constraint()
        found = Relaxation(last, energy / len(atoms), float(force), float(stress), step, None)
        if max(force / FORCE, stress / STRESS) < (ROUGH if step == MOST_STEPS else 1):
            return found
        stretches = np.linalg.svd(np.linalg.solve(start, atoms.cell), compute_uv=False)
        if stretches.min() < 1 / MOST_STRETCH or stretches.max() > MOST_STRETCH:
            failure = f"the cell {'collapsed' if stretches.prod() < 1 else 'flew apart'}"
            break
        optimizer.step()
    else:
        failure = f"a force of {force:.2g} eV/Å is left"
        failure += f", and a stress of {stress:.2g} GPa" if atoms.pbc.any() else ""
    return replace(found, failure=failure)
