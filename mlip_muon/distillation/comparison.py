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
from mlip_muon.distillation.frames import FEWEST_ATOMS, enlarged
from mlip_muon.distillation.report import EDGES, Report
from mlip_muon.distillation.teacher import Teacher
from mlip_muon.errors import InputError
from mlip_muon.sensitivity.error_bars import ErrorBars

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


def compare(
    report: Report,
    teacher: Teacher,
    student: BaseCalculator,
    bars: ErrorBars | None,
    structure: Atoms,
    hot: Atoms,
    seconds: float,
) -> None:
    """Add to the report. The radial distribution is of runs from the `hot` frame."""
    # A fast potential is wanted for large cells, where no fixed cost hides its speed.
    large = enlarged(structure)
    if 500 * seconds_for(large, teacher, 1) < seconds:
        large = enlarged(structure, 4 * FEWEST_ATOMS)
    teacher.is_accelerated = False
    times = {"teacher": seconds_for(large, teacher, 3)}
    teacher.is_accelerated = True
    if (faster := seconds_for(large, teacher, 3)) < times["teacher"] / 1.5:
        times["teacher, accelerated"] = faster
    times["student"] = seconds_for(large, student, 10)
    report.atoms, report.speeds = len(large), {name: len(large) / x for name, x in times.items()}

    temperature, most = report.temperature, MOST_FRAMES
    report.checks["student"] = _checked(structure, student, temperature, 0.2 * seconds, bars)
    report.checks["teacher"] = _checked(structure, teacher, temperature, 0.45 * seconds, None)
    for name, model in ("teacher", teacher), ("student", student):
        if frames := _trajectory(hot, model, temperature, 0.25 * seconds, most):
            report.distributions[name], most = radial_distribution(frames), len(frames)


def seconds_for(atoms: Atoms, calculator: BaseCalculator, calls: int) -> float:
    """The least of so many calls, since the first ones build and warm up."""
    atoms, times, rng = atoms.copy(), [], np.random.default_rng()
    for _ in range(calls):
        atoms.rattle(1e-3, rng=rng)  # or the calculator would give its last result
        start = time.perf_counter()
        evaluate(atoms, calculator)
        times.append(time.perf_counter() - start)
    return min(times)


def _checked(
    atoms: Atoms,
    calculator: BaseCalculator,
    temperature: float,
    seconds: float,
    bars: ErrorBars | None,
) -> check.Report | str:
    """Or why there is no report."""
    try:
        timed = _Until(calculator, seconds)
        return check.check(
            atoms, timed, error_bars=bars, temperature=temperature, steps=CHECK_STEPS
        )
    except _OutOfTime:
        return "it ran out of time"
    except InputError as error:
        return str(error).split(". ")[0]


def _trajectory(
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
