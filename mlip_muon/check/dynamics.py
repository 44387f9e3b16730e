"""A short run at constant energy."""

from dataclasses import dataclass

import numpy as np
from ase import Atoms, units
from ase.calculators.calculator import BaseCalculator
from ase.md.verlet import VelocityVerlet
from tqdm import trange

from mlip_muon.check.evaluation import evaluate
from mlip_muon.check.structure import pieces
from mlip_muon.check.vibrations import rigid_motions

FRAMES, APART = 10, 50  # frames to keep, and the fewest steps between them
JUMP, HOLE = 0.1, 1.0  # eV/atom: of the total energy, and below the relaxed structure
DRIFT = 0.05  # of the heat that the run starts with


@dataclass(frozen=True)
class Run:
    """Its arrays have the start and each step, up to the last before it blew up."""

    timestep: float  # fs
    energies: np.ndarray  # the total's change, in eV/atom
    temperatures: np.ndarray  # K
    frames: list[Atoms]  # up to ten, with the last
    heat: float  # the kinetic energy at the start, in eV/atom
    failure: str | None  # why it ended early, or that a molecule fell apart

    @property
    def times(self) -> np.ndarray:
        """In ps."""
        return np.arange(len(self.energies)) * self.timestep / 1000

    @property
    def drift(self) -> float:
        """The slope of the total energy, in eV/atom/ps."""
        return float(np.polyfit(self.times, self.energies, 1)[0]) if len(self.times) > 1 else 0.0

    @property
    def conserves_energy(self) -> bool:
        return bool(abs(self.drift) * self.times[-1] < DRIFT * self.heat)


def hot_run(relaxed: Atoms, calculator: BaseCalculator, temperature: float, steps: int) -> Run:
    """It starts at twice the temperature, since half of the heat becomes potential energy."""
    atoms, rigid, masses = relaxed.copy(), rigid_motions(relaxed), relaxed.get_masses()
    per_kelvin = (3 * len(atoms) - len(rigid)) * units.kB / 2
    draw = np.random.default_rng(0).normal(size=3 * len(atoms))
    draw -= rigid.T @ (rigid @ draw)
    draw *= np.sqrt(4 * temperature * per_kelvin) / np.linalg.norm(draw)
    atoms.set_momenta(draw.reshape(-1, 3) * np.sqrt(masses)[:, None])
    # By mass alone, so that two calculators make the same run.
    timestep = 0.5 if masses.min() < 5 else 1.0 if masses.min() < 20 else 2.0
    bottom = evaluate(atoms, calculator)[0] / len(atoms)
    heat = float(atoms.get_kinetic_energy()) / len(atoms)
    dynamics = VelocityVerlet(atoms, timestep * units.fs, logfile=None)
    energies, temperatures, frames, last = [0.0], [2.0 * temperature], [], atoms.copy()
    failure = None
    for step in trange(steps, desc="hot run", leave=False, disable=None):
        try:
            dynamics.step()
            potential = evaluate(atoms, calculator)[0] / len(atoms) - bottom
        except Exception as error:  # whatever a calculator makes of atoms that collide
            failure = str(error).rstrip(".")
            break
        change = potential + atoms.get_kinetic_energy() / len(atoms) - heat
        if potential < -HOLE:
            failure = f"it fell {-potential:.3g} eV/atom below the relaxed structure"
            break
        if abs(change) > max(JUMP, heat):
            failure = f"the total energy changed by {change:.3g} eV/atom"
            break
        if step and step % max(APART, -(-steps // FRAMES)) == 0:
            frames.append(last)
        energies.append(change)
        temperatures.append(atoms.get_kinetic_energy() / per_kelvin)
        last = atoms.copy()
    if not failure and not atoms.pbc.any() and pieces(atoms)[0] > 1:
        failure = "it fell apart"
    return Run(timestep, np.array(energies), np.array(temperatures), [*frames, last], heat, failure)
