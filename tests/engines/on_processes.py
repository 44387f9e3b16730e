"""Under mpirun: LAMMPS's energy, forces and pressure against the calculator's on all atoms."""

import ase.io
import numpy as np
from ase import units
from ase.calculators.emt import EMT
from lammps import lammps

from mlip_muon.calculator import PotentialCalculator
from mlip_muon.engines.lammps import external_forces
from mlip_muon.errors import InputError

lmp, calculator = lammps(cmdargs=["-log", "none"]), PotentialCalculator("model.safetensors")
crystal = ase.io.read("start.xyz")
cluster = crystal.copy()  # in a corner, so that a process has no atom
cluster.cell, cluster.pbc = np.diag([60, 12, 12]), False
cluster.positions += 2

for atoms in crystal, crystal.repeat((4, 1, 2)), cluster:
    ase.io.write("start.data", atoms, "lammps-data", specorder=["Cu", "Au"], masses=True)
    lmp.commands_string(f"""
        clear
        units metal
        boundary {"p p p" if atoms.pbc.all() else "f f f"}
        atom_modify map yes sort 0 0
        read_data start.data
        velocity all create 3000 1
        compute virial all pressure NULL virial
        thermo_style custom step pe c_virial[*]
        fix 1 all nve
    """)
    with external_forces(lmp, calculator, ["Cu", "Au"]):
        lmp.command("run 40")
        atoms.positions, forces = (np.reshape(lmp.gather_atoms(x, 1, 3), (-1, 3)) for x in "xf")
        energy, pressure = lmp.get_thermo("pe"), lmp.numpy.extract_compute("virial", 0, 1).copy()
    atoms.calc = calculator
    np.testing.assert_allclose(energy, atoms.get_potential_energy(), atol=1e-9)
    np.testing.assert_allclose(forces, atoms.get_forces(), atol=1e-9)
    if atoms.pbc.all():
        stress = -units.bar * pressure[[0, 1, 2, 5, 4, 3]]
        np.testing.assert_allclose(stress, atoms.get_stress(), rtol=1e-5)


def refusal(calculator, elements):
    try:
        with external_forces(lmp, calculator, elements):
            lmp.command("run 5")
    except InputError as error:
        return str(error)


assert "has not seen Ni" in refusal(calculator, ["Cu", "Ni"])  # in the process with no atom too
assert "only a PotentialCalculator" in refusal(EMT(), ["Cu", "Au"])
