"""Relax a silicon crystal, then run it at constant energy and at constant pressure."""

from pathlib import Path

import numpy as np
from ase import units
from ase.build import bulk
from ase.filters import FrechetCellFilter
from ase.md.nptberendsen import NPTBerendsen
from ase.md.verlet import VelocityVerlet
from ase.optimize import BFGS

from mlip_muon.calculator import PotentialCalculator

atoms = bulk("Si", a=5.3, cubic=True)
atoms.calc = PotentialCalculator(Path(__file__).parents[1] / "models/silicon.safetensors")
BFGS(FrechetCellFilter(atoms), logfile=None).run(fmax=0.001)
print(f"lattice constant: {atoms.cell.lengths().mean():.3f} Å")

thermal = np.sqrt(atoms.get_masses() * units.kB * 600)  # half goes into potential energy
atoms.set_momenta(np.random.default_rng(0).normal(size=(len(atoms), 3)) * thermal[:, None])
start = atoms.get_total_energy()
VelocityVerlet(atoms, units.fs).run(100)
print(f"energy drift: {1000 * abs(atoms.get_total_energy() - start) / len(atoms):.3f} meV/atom")

barostat = {"pressure_au": 5 * units.GPa, "compressibility_au": 0.01 / units.GPa}
NPTBerendsen(atoms, 2 * units.fs, temperature_K=300, taup=40 * units.fs, **barostat).run(100)
print(f"lattice constant at 5 GPa: {atoms.cell.lengths().mean():.3f} Å")
