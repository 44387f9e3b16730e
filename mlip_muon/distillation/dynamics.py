"""Langevin dynamics through the temperatures, at zero pressure."""

import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from ase import Atoms, units
from ase.calculators.calculator import BaseCalculator
from ase.md.langevin import Langevin
from tqdm import tqdm

from mlip_muon.distillation.frames import is_alloy, is_bulk, least_gap, strain
from mlip_muon.errors import InputError

FRICTION = 0.01 / units.fs
APART = 10  # steps between two frames
FEWEST_STEPS = 3 * APART  # of a stage
STIFFNESS = 1500 * units.GPa  # A step strains the cell by stress over this. No solid is as stiff.
STRETCHES, MOST_SHEAR = (-0.15, 0.25), 0.08  # A liquid would drift in shape, and might boil away.
OVERLAP, OVERHEATED = 0.45, 4.0  # in covalent bonds; times the thermostat's temperature


class Stage(NamedTuple):
    """Going past the temperature melts what a short run would leave superheated."""

    temperature: float  # as a share of the user's
    time: float  # as a share of the run
    remark: str = ""

    def name(self, temperature: float) -> str:
        return f"{self.temperature * temperature:.4g} K{self.remark}"


STAGES = Stage(0.3, 0.15), Stage(1, 0.25), Stage(1.5, 0.3), Stage(1, 0.3, " after that")
# The teacher's short run. A student that has seen crystals alone would melt into nonsense.
MELTING = Stage(2.5, 0.5), Stage(1.2, 0.5)


class Collapse(Exception):
    """The dynamics left all that is physical."""


def timestep(atoms: Atoms) -> float:
    """In fs."""
    return min(0.6 * float(atoms.get_masses().min()) ** 0.5, 4.0)


class Walker:
    """One structure's run. With `is_free`, its cell follows the stress."""

    def __init__(
        self, start: Atoms, calculator: BaseCalculator, rng: np.random.Generator, is_free: bool
    ) -> None:
        self.atoms, self.rng, self.is_free = start.copy(), rng, is_free
        self.atoms.calc = calculator
        self.atoms.set_masses(start.get_masses())  # The integrator would miss a swap's change.
        self._cell, self._strain = start.cell.array.copy(), np.zeros((3, 3))

    def run(self, temperature: float) -> Iterator[Atoms]:
        """A frame after every `APART` steps, without end. The temperature is in K."""
        atoms, heat = self.atoms, units.kB * temperature
        if not atoms.has("momenta"):
            widths = np.sqrt(heat * atoms.get_masses())[:, None]
            atoms.set_momenta(widths * self.rng.normal(size=(len(atoms), 3)))
        step = timestep(atoms) * units.fs
        dynamics = Langevin(
            atoms, step, temperature_K=temperature, friction=FRICTION, fixcm=False, rng=self.rng
        )
        forces = None
        while True:
            for _ in range(APART):
                try:
                    forces = dynamics.step(forces)
                except InputError as error:
                    raise Collapse(str(error).split(".")[0]) from None
                # A structure that relaxes gives off heat too, but not an eV for each atom.
                if atoms.get_kinetic_energy() / len(atoms) > 1.5 * OVERHEATED * heat + 1:
                    raise Collapse(f"it heated up to {atoms.get_temperature():.3g} K")
                if self.is_free:
                    self._follow_stress(heat)
            if least_gap(atoms) < OVERLAP:
                raise Collapse("two atoms overlap")
            yield Atoms(atoms.numbers, atoms.positions, cell=atoms.cell, pbc=atoms.pbc)

    def _follow_stress(self, heat: float) -> None:
        """Stochastic cell rescaling (Bernetti and Bussi, arXiv 2006.09250), within bounds."""
        atoms, noise = self.atoms, self.rng.normal(size=(3, 3))
        rate = 1 / (3 * STIFFNESS)
        stress = atoms.get_stress(voigt=False, include_ideal_gas=True)
        width = np.sqrt(2 * rate * heat / atoms.get_volume())
        wanted = self._strain - rate * stress + width * (noise + noise.T) / 2
        stretch = np.trace(wanted) / 3
        shear = wanted - stretch * np.eye(3)
        shear *= MOST_SHEAR / max(float(np.linalg.norm(shear)), MOST_SHEAR)
        self._strain = shear + np.clip(stretch, *STRETCHES) * np.eye(3)
        strain(atoms, self._cell, self._strain)

    def swap(self) -> None:
        pair = self.rng.choice(len(self.atoms), 2, replace=False)
        self.atoms.numbers[pair] = self.atoms.numbers[pair[::-1]]


class Explored(NamedTuple):
    frames: list[Atoms]  # each with its stage's name as its config_type
    collapses: dict[str, str]  # the first cause, by the stage's name
    picoseconds: float


def explore(
    starts: Sequence[Atoms],
    calculator: BaseCalculator,
    temperature: float,
    seconds: float,
    rng: np.random.Generator,
    stages: Sequence[Stage] = STAGES,
) -> Explored:
    """Take each structure through the stages. After a collapse, it starts again."""
    frames, collapses, picoseconds = [], dict[str, str](), 0.0
    legs = [(start, stage) for start in starts for stage in stages]
    for start, stage in tqdm(legs, "dynamics", leave=False, disable=None):
        if stage is stages[0]:
            walker = Walker(start, calculator, rng, is_bulk(start))
        end, name = time.monotonic() + seconds * stage.time / len(starts), stage.name(temperature)
        run, steps = walker.run(stage.temperature * temperature), 0
        while steps < FEWEST_STEPS or time.monotonic() < end:
            steps += APART
            try:
                frames.append(next(run))
                frames[-1].info["config_type"] = name
            except Collapse as collapse:
                collapses.setdefault(name, str(collapse))
                walker = Walker(start, calculator, rng, walker.is_free)
                run = walker.run(stage.temperature * temperature)
            if stage.temperature > 1 and is_alloy(start):
                walker.swap()
        picoseconds += steps * timestep(start) / 1000
    return Explored(frames, collapses, picoseconds)
