"""Each engine against the calculator, after it has moved the atoms itself."""

import os
import subprocess
import sys
import time
import uuid
from pathlib import Path

import ase.io
import numpy as np
import pytest
import torch
from ase import units
from ase.build import bulk

from mlip_muon.calculator import PotentialCalculator, TooUncertain
from mlip_muon.engines.lammps import external_forces
from mlip_muon.errors import InputError
from mlip_muon.potential import ModelConfig, Potential


def assert_agrees(atoms, energy, forces, stress=None):
    """The tolerances allow for each program's own physical constants."""
    pairs = [(energy, atoms.get_potential_energy()), (forces, atoms.get_forces())]
    pairs += [] if stress is None else [(stress, atoms.get_stress(voigt=False))]
    for found, expected in pairs:
        assert np.abs(expected).min() > 1e-5
        np.testing.assert_allclose(found, expected, atol=1e-5 * np.abs(expected).max(), rtol=0)
    print("\ngreatest differences:", *(f"{np.abs(a - b).max():.0e}" for a, b in pairs))


def assert_conserved(potential, kinetic):
    """Of 16 atoms, in eV."""
    change = np.ptp(np.add(potential, kinetic))
    print(f"range of the total energy: {1000 * change / 16:.4f} meV/atom")
    assert change < 0.005 * np.ptp(potential) and np.ptp(potential) > 0.05


def test_lammps(manual, atoms, calculator):
    lmp, energies = manual("LAMMPS")["lmp"], []
    lmp.commands_string("""
        compute virial all pressure NULL virial
        thermo_style custom step pe ke c_virial[*]
        atom_modify sort 1 2.0
        neigh_modify every 1 delay 0 check no
    """)
    with external_forces(lmp, calculator, ["Cu", "Au"]):
        for _ in range(20):
            lmp.command("run 5")
            energies.append([lmp.get_thermo("pe"), lmp.get_thermo("ke")])
        atoms.positions = np.reshape(lmp.gather_atoms("x", 1, 3), (-1, 3))
        forces = np.reshape(lmp.gather_atoms("f", 1, 3), (-1, 3))
        pressure = lmp.numpy.extract_compute("virial", 0, 1)[[[0, 3, 4], [3, 1, 5], [4, 5, 2]]]
    assert lmp.numpy.extract_atom("id")[:16].tolist() != list(range(1, 17))
    assert_agrees(atoms, energies[-1][0], forces, -pressure * units.bar)
    assert_conserved(*np.transpose(energies))


@pytest.mark.parametrize("count", [2, 3])
def test_lammps_on_several_processes(atoms, count):
    command = ["mpirun", "--oversubscribe", "--mca", "btl", "self,sm", "-n", str(count)]
    command += [sys.executable, "-m", "mpi4py", Path(__file__).with_name("on_processes.py")]
    root = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}  # in a container
    done = subprocess.run(
        command, env=os.environ | root, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, (done.stdout + done.stderr)[-3000:]
    assert f"on {count} procs for 40 steps" in done.stdout


def test_lammps_relaxes_a_cell(manual, atoms, calculator):
    lmp = manual("LAMMPS", ("run 100", "run 0"))["lmp"]
    with external_forces(lmp, calculator, ["Cu", "Au"]):
        lmp.commands_string(
            "unfix 1\nfix 2 all box/relax tri 0 vmax 0.005\nminimize 0 1e-3 200 400"
        )
    assert np.abs(calculator.results["stress"]).max() < 0.05 * np.abs(atoms.get_stress()).max()


def test_an_error_stops_lammps(manual, trained):
    lmp = manual("LAMMPS", ("run 100", "run 0"))["lmp"]
    strict = PotentialCalculator(trained / "model.safetensors", error_limit=1e-6)
    with pytest.raises(TooUncertain), external_forces(lmp, strict, ["Cu", "Au"]):
        lmp.command("run 1000")
    assert lmp.extract_global("ntimestep") <= 1
    with pytest.raises(InputError, match="2 atom types"), external_forces(lmp, strict, ["Cu"]):
        pass
    lmp.commands_string("clear\nunits real")
    with pytest.raises(InputError, match="units metal"), external_forces(lmp, strict, ["Cu"]):
        pass


def test_frozen_atoms_stay_in_lammps_or_the_order_is_refused(manual, atoms, calculator):
    lmp = manual("LAMMPS", ("run 100", "run 0"))["lmp"]
    lmp.commands_string("""
        group frozen id 1 2
        velocity frozen set 0 0 0
        fix bath all langevin 300 300 1 1
        fix hold frozen setforce 0 0 0
    """)
    with (
        pytest.raises(InputError, match=r"`fix hold` \(setforce\)"),
        external_forces(lmp, calculator, ["Cu", "Au"]),
    ):
        pass
    before = np.reshape(lmp.gather_atoms("x", 1, 3), (-1, 3))
    lmp.command("unfix hold")
    with external_forces(lmp, calculator, ["Cu", "Au"]):
        lmp.commands_string("fix hold frozen setforce 0 0 0\nrun 20")
    moves = np.abs(np.reshape(lmp.gather_atoms("x", 1, 3), (-1, 3)) - before).max(1)
    assert moves[:2].max() < 1e-12 and moves[2:].min() > 1e-3


def test_respa_is_refused_inside_the_block_and_before_it(manual, calculator):
    lmp = manual("LAMMPS", ("run 100", "run 0"))["lmp"]
    for commands in "run_style respa 2 2\nrun 50", "run 50":
        with (
            pytest.raises(InputError, match="run_style verlet"),
            external_forces(lmp, calculator, ["Cu", "Au"]),
        ):
            lmp.commands_string(commands)
    assert lmp.extract_global("ntimestep") == 0
    lmp.command("run_style verlet")
    with external_forces(lmp, calculator, ["Cu", "Au"]):
        lmp.command("run 3")
    assert lmp.extract_global("ntimestep") == 3


def test_openmm(manual, atoms):
    from openmm import unit

    simulation, energies = manual("OpenMM")["simulation"], []
    for _ in range(20):
        simulation.step(5)
        state = simulation.context.getState(positions=True, energy=True, forces=True)
        both = state.getPotentialEnergy(), state.getKineticEnergy()
        energies.append([x / unit.kilojoule_per_mole * units.kJ / units.mol for x in both])
    atoms.positions = state.getPositions(asNumpy=True) / unit.angstrom
    forces = state.getForces(asNumpy=True).value_in_unit(unit.kilojoule_per_mole / unit.angstrom)
    assert_agrees(atoms, energies[-1][0], forces * units.kJ / units.mol)
    assert_conserved(*np.transpose(energies))


IPI = """<simulation verbosity="quiet">
  <output prefix="run">
    <properties filename="out" stride="1">[potential, kinetic_md, virial_md]</properties>
    <trajectory filename="x" stride="100" format="ase">positions</trajectory>
    <trajectory filename="f" stride="100">forces</trajectory>
  </output>
  <total_steps>100</total_steps>
  <ffsocket name="potential" mode="unix" pbc="false"><address>{address}</address></ffsocket>
  <system>
    <initialize nbeads="1">
      <file mode="ase">start.xyz</file>
      <velocities mode="thermal" units="kelvin">300</velocities>
    </initialize>
    <forces><force forcefield="potential"/></forces>
    <ensemble><temperature units="kelvin">300</temperature></ensemble>
    <motion mode="dynamics">
      <dynamics mode="nve"><timestep units="femtosecond">1</timestep></dynamics>
    </motion>
  </system>
</simulation>"""


def test_ipi(manual, atoms):
    address = uuid.uuid4().hex
    Path("input.xml").write_text(IPI.format(address=address))
    socket = Path(f"/tmp/ipi_{address}")  # where both i-PI and ASE put it
    with subprocess.Popen([Path(sys.executable).with_name("i-pi"), "input.xml"]) as server:
        try:
            while not socket.exists():
                assert server.poll() is None
                time.sleep(0.2)
            time.sleep(0.5)  # until it listens
            manual("i-PI", ('"potential"', repr(address)))
            assert server.wait(60) == 0
        finally:
            server.kill()
    potential, kinetic, *virial = np.loadtxt("run.out").T * units.Hartree
    atoms.positions = ase.io.read("run.x_0.extxyz").positions
    forces = ase.io.read("run.f_0.xyz", format="xyz").positions * units.Hartree / units.Bohr
    pressure = np.array(virial)[[[0, 3, 4], [3, 1, 5], [4, 5, 2]], -1] / units.Bohr**3
    assert_agrees(atoms, potential[-1], forces, -pressure)
    assert_conserved(potential, kinetic)


def test_torch_sim(manual, atoms, calculator):
    import torch_sim as ts

    ase.io.write("start.xyz", [atoms.copy()[:-1], atoms.copy()])
    made = manual("torch-sim")
    state, model, energies = made["state"], made["model"], []
    step = torch.tensor(0.001 * ts.units.MetalUnits.time, dtype=torch.float64)
    for _ in range(100):
        state = ts.nve_step(state, model, dt=step)
        kinetic = (state.momenta.square().sum(1) / state.masses / 2)[-16:].sum()
        energies.append([state.energy[1].item(), kinetic.item()])
    for k, moved in enumerate(state.to_atoms()):
        moved.calc, stress = calculator, model(state)["stress"][k].numpy()
        assert_agrees(
            moved, state.energy[k].item(), state.forces[state.system_idx == k].numpy(), stress
        )
    assert_conserved(*np.transpose(energies))


@pytest.mark.parametrize("pbc", [True, False, (True, True, False)])
def test_torch_sim_finds_own_images_and_atoms_outside_the_cell(atoms, calculator, pbc):
    import torch_sim as ts

    from mlip_muon.engines.torch_sim import TorchSimModel

    systems, model = (
        [atoms.copy(), bulk("CuAu", "zincblende", a=5.5)],
        TorchSimModel("model.safetensors"),
    )
    for system in systems:
        system.pbc = pbc
        system.rattle(0.05)
        system.positions[0] += 3 * system.cell[0] * system.pbc[0]
        system.cell = system.cell * system.pbc.any()
    found = model(ts.io.atoms_to_state(systems, torch.device("cpu"), torch.float64))
    expected = [calculator.get_potential_energy(x) for x in systems]
    np.testing.assert_allclose(found["energy"], expected, atol=1e-9)
    expected = np.concatenate([calculator.get_forces(x) for x in systems])
    np.testing.assert_allclose(found["forces"], expected, atol=1e-9)
    with pytest.raises(InputError, match="no neighbour"):
        model(ts.io.atoms_to_state([bulk("Cu"), bulk("Cu", a=20)], model.device, torch.float64))


def test_torch_sims_validator_passes():
    from torch_sim.models.interface import validate_model_outputs

    from mlip_muon.engines.torch_sim import TorchSimModel

    potential = Potential(ModelConfig(layers=2, width=4), [1, 6, 8, 12, 14, 26]).double()
    validate_model_outputs(TorchSimModel(potential), torch.device("cpu"), torch.float64)
