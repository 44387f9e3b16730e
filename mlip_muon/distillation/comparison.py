"""The student beside the teacher: speed, physics and the radial distribution."""

import time
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
from ase import Atoms
from ase.calculators.calculator import BaseCalculator, Calculator, all_changes

from mlip_muon import check
from mlip_muon.check.evaluation import evaluate
from mlip_muon.data.neighbours import find_pairs
from mlip_muon.distillation.dynamics import Collapse, Walker
from mlip_muon.errors import InputError

EDGES = np.linspace(0, 6, 61)  # Å, of the radial distribution
CHECK_STEPS, MOST_FRAMES = 150, 300


class _OutOfTime(BaseException):
    """`check` would take an Exception for the calculator's failure."""


class _Until(Calculator):
    implemented_properties = ["energy", "free_energy", "forces", "stress"]  # noqa: RUF012

    def __init__(self, calculator: BaseCalculator, seconds: float) -> None:
        super().__init__()
        self._calculator, self._end = calculator, time.monotonic() + seconds

    def calculate(
        self, atoms: Atoms | None = None, properties: Any = None, system_changes: Any = all_changes
    ) -> None:
        super().calculate(atoms, properties, system_changes)
        if time.monotonic() > self._end:
            raise _OutOfTime
        energy, forces, stress = evaluate(self.atoms.copy(), self._calculator)
        self.results = {"energy": energy, "free_energy": energy, "forces": forces, "stress": stress}


def seconds_for(atoms: Atoms, calculator: BaseCalculator, calls: int) -> float:
    """The least of so many calls, since the first ones build and warm up."""
    atoms, times = atoms.copy(), []
    for call in range(calls):
        atoms.rattle(1e-3, seed=call)
        start = time.perf_counter()
        evaluate(atoms, calculator)
        times.append(time.perf_counter() - start)
    return min(times)


def checked(
    atoms: Atoms, calculator: BaseCalculator, temperature: float, seconds: float
) -> check.Report | str:
    """Or why there is no report."""
    try:
        timed = _Until(calculator, seconds)
        return check.check(atoms, timed, temperature=temperature, steps=CHECK_STEPS)
    except _OutOfTime:
        return "it ran out of time"
    except InputError as error:
        return str(error).split(". ")[0]


def trajectory(
    start: Atoms, calculator: BaseCalculator, temperature: float, seconds: float, most: int
) -> list[Atoms]:
    """In a fixed cell. Every calculator gets the same random forces, so that chance cancels."""
    walker, frames = Walker(start, _Until(calculator, seconds), np.random.default_rng(0), False), []
    with suppress(_OutOfTime, Collapse):
        for frame in islice(walker.run(temperature), most):
            frames.append(frame)
    return frames


def radial_distribution(frames: Iterable[Atoms]) -> np.ndarray:
    """[bins]: g(r) of all pairs. Without a periodic cell, the density of neighbours in 1/Å³."""
    shells, found = 4 / 3 * np.pi * np.diff(EDGES**3), []
    for atoms in frames:
        lengths = np.linalg.norm(find_pairs(atoms, EDGES[-1])[1], axis=1)
        density = len(atoms) / atoms.get_volume() if atoms.pbc.all() else 1
        found.append(2 * np.histogram(lengths, EDGES)[0] / (len(atoms) * shells * density))
    return np.mean(found, 0)
