"""All the checks in turn, and what they found."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from os import PathLike
from typing import Protocol

import numpy as np
from ase import Atoms
from ase.calculators.calculator import BaseCalculator

from mlip_muon.check.dynamics import Run, hot_run
from mlip_muon.check.elasticity import STRAIN, Elasticity, elasticity, strained
from mlip_muon.check.geometry import Geometry, geometry
from mlip_muon.check.lattice import Lattice, repeats
from mlip_muon.check.relaxation import Relaxation, relax_crystal, relax_molecule
from mlip_muon.check.structure import MOST_ATOMS, prepared
from mlip_muon.check.vibrations import DISPLACEMENT, Vibrations, force_constants, phonons
from mlip_muon.errors import InputError, check_range

TEMPERATURE, STEPS, SUPERCELL = 600.0, 500, 9.0


class Bars(Protocol):
    """What is used of `ErrorBars`."""

    @property
    def limit(self) -> float: ...

    def __call__(self, atoms: Atoms) -> np.ndarray: ...


@dataclass
class Report:
    """A part is None if it does not apply, or if the relaxation before it failed."""

    notes: list[str]  # on how the structure was taken
    relaxation: Relaxation
    lattice: Lattice | None = None
    geometry: Geometry | None = None
    elasticity: Elasticity | None = None
    vibrations: Vibrations | None = None
    run: Run | None = None
    # The greatest in eV/Å, by "relaxation", "elasticity", "vibrations" and "run".
    error_bars: dict[str, float] = field(default_factory=dict)
    error_limit: float | None = None

    def is_outside(self, part: str) -> bool | None:
        """Whether the model was outside its data there. None without error bars."""
        return None if self.error_limit is None else self.error_bars[part] > self.error_limit

    @property
    def problems(self) -> list[str]:
        """A sentence for each. It is empty if all is well."""
        return list(_problems(self))


def check(
    structure: Atoms | str | PathLike[str],
    calculator: BaseCalculator,
    *,
    error_bars: Bars | None = None,
    temperature: float = TEMPERATURE,
    steps: int = STEPS,
    supercell: float = SUPERCELL,
) -> Report:
    """Relax a crystal or a molecule, and find its stiffness, vibrations and drift in energy.

    Args:
        structure: Atoms, which stay as they are, or a file that ASE can read. Lengths are in Å.
        calculator: Any of ASE's kind. For a crystal it must give the stress.
        error_bars: The model's `ErrorBars`, to tell where it was outside its data.
        temperature: Of the hot run, in K.
        steps: Of the hot run.
        supercell: The least edge of a crystal's supercell for phonons and the run, in Å.
    """
    check_range("temperature", temperature, 1, 10_000)
    check_range("steps", steps, 10, 1e7)
    check_range("supercell", supercell, 1, 100)
    start, notes = prepared(structure)
    try:
        limit = None if error_bars is None else error_bars.limit
    except InputError:
        limit = error_bars = None
        notes.append("The error bars record no limit. `mlip-muon refresh` makes new ones.")
    if start.pbc.any():
        report = _crystal(start, calculator, supercell, notes)
    else:
        relaxation, vibrations = relax_molecule(start, calculator)
        shape = geometry(relaxation.atoms, start)
        report = Report(notes, relaxation, geometry=shape, vibrations=vibrations)
    atoms = report.relaxation.atoms
    if report.lattice:  # a single atom cannot vibrate
        atoms = atoms.repeat(np.maximum(repeats(atoms, supercell), 2 if len(atoms) == 1 else 1))
    if not report.relaxation.failure:
        report.run = hot_run(atoms, calculator, temperature, steps)
    if error_bars is not None:
        report.error_limit = limit
        for part, frames in _samples(report, atoms):
            report.error_bars[part] = max(float(error_bars(x).max()) for x in frames)
    return report


def _crystal(
    start: Atoms, calculator: BaseCalculator, supercell: float, notes: list[str]
) -> Report:
    if (size := len(start) * repeats(start, supercell).prod()) > MOST_ATOMS:
        raise InputError(
            f"a supercell of {supercell:g} Å has {size:,} atoms, over the limit of "
            f"{MOST_ATOMS:,}. Choose a shorter one."
        )
    relaxation, lattice = relax_crystal(start, calculator)
    report, atoms = Report(notes, relaxation, lattice), relaxation.atoms
    if not relaxation.failure:
        cells = repeats(atoms, supercell, even=True)
        constants = force_constants(atoms, calculator, cells)
        report.elasticity = elasticity(atoms, calculator, constants, lattice.system)
        report.vibrations = phonons(atoms, constants, cells, lattice.cell)
    return report


def _samples(report: Report, supercell: Atoms) -> Iterator[tuple[str, list[Atoms]]]:
    """Error bars cost 13 evaluations, so one structure has all the strains or displacements."""
    yield "relaxation", [report.relaxation.atoms]
    if report.elasticity:
        yield "elasticity", [strained(report.relaxation.atoms, np.full(6, STRAIN))]
    if report.vibrations:
        displaced = supercell.copy()
        displaced.rattle(DISPLACEMENT)
        yield "vibrations", [displaced]
    if report.run:
        yield "run", report.run.frames


def _problems(report: Report) -> Iterator[str]:
    relaxation, elastic, run = report.relaxation, report.elasticity, report.run
    if relaxation.failure:
        yield f"The relaxation did not converge: {relaxation.failure}. Nothing more was checked."
    if elastic and not elastic.is_stable:
        c11, c12 = elastic.constants[0, :2]
        is_shear = c11 < c12 and elastic.system in ("cubic", "hexagonal", "trigonal", "tetragonal")
        yield f"The crystal is unstable: {'C11 < C12' if is_shear else 'a strain costs no energy'}."
    if report.vibrations and not report.vibrations.is_stable:
        yield (
            "The crystal is unstable: a phonon is imaginary."
            if report.lattice
            else "The molecule is at a saddle point: a frequency is imaginary."
        )
    if run and run.failure:
        yield f"The hot run blew up: {run.failure}."
    elif run and not run.conserves_energy:
        yield "The hot run does not conserve energy."
    if parts := [part for part in report.error_bars if report.is_outside(part)]:
        yield f"The model was outside its data, and is guessing, in: {', '.join(parts)}."
