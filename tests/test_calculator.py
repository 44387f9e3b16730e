"""The calculator, on the models in models/."""

import pickle
from functools import partial

import ase.io
import numpy as np
import pytest
import torch
from ase import Atoms, units
from ase.build import bulk, molecule
from ase.calculators.calculator import PropertyNotImplementedError
from ase.eos import calculate_eos
from ase.md.verlet import VelocityVerlet
from ase.phonons import Phonons

from mlip_muon.calculator import PotentialCalculator
from mlip_muon.errors import InputError
from mlip_muon.potential import ModelConfig, Potential, load_potential
from mlip_muon.training import evaluate
from tests.acceleration.same import kernel_calls
from tests.conftest import ROOT

SILICON, MOLECULE = (ROOT / f"models/{name}.safetensors" for name in ("silicon", "acetylacetone"))


def test_properties_agree_between_dtypes():
    atoms = bulk("Si", cubic=True)
    atoms.rattle(0.1)
    single, double = (PotentialCalculator(SILICON, dtype=dtype) for dtype in ("float32", "float64"))
    for key in single.implemented_properties:
        np.testing.assert_allclose(
            single.get_property(key, atoms), double.get_property(key, atoms), atol=1e-4
        )
    assert double.results["energies"].sum() == pytest.approx(
        double.results["free_energy"], abs=1e-10
    )


def test_silicons_equation_of_state_is_near_pbes():
    atoms = bulk("Si", a=5.47)
    atoms.calc = PotentialCalculator(SILICON, dtype="float64")
    volume, _, modulus = calculate_eos(atoms, npoints=9, eps=0.08).fit()
    assert (4 * volume) ** (1 / 3) == pytest.approx(5.47, rel=0.005)
    assert modulus / units.GPa == pytest.approx(89, rel=0.1)


def test_silicons_phonons(tmp_path):
    calculator = PotentialCalculator(SILICON, dtype="float64")
    phonons = Phonons(bulk("Si", a=5.47), calculator, supercell=(3, 3, 3), name=tmp_path / "forces")
    phonons.run()
    phonons.read()
    points = np.array([[0, 0, 0], [0.5, 0, 0.5]])
    centre, edge = phonons.band_structure(points, verbose=False) / units.invcm
    np.testing.assert_allclose(centre, [0, 0, 0, 520, 520, 520], atol=5, rtol=0.1)  # Raman line
    assert edge.min() > 80


def test_dynamics_conserve_energy_and_reuse_the_neighbour_list(shared):
    atoms = ase.io.read(shared / "data/acac/test_MD_300K.xyz", 0)
    atoms.calc = PotentialCalculator(MOLECULE)
    start = atoms.get_total_energy()
    VelocityVerlet(atoms, 0.25 * units.fs).run(100)
    assert abs(atoms.get_total_energy() - start) < 1e-4 * len(atoms) < atoms.get_kinetic_energy()
    assert atoms.calc.neighbours.searches < 10


def test_the_cards_errors(shared):
    # The RMSE, since a few frames with a short O–H bond would show in no mean.
    model = load_potential(MOLECULE).fuse()
    for kelvin, rmse in (300, 0.00493), (600, 0.0248):
        errors = evaluate(model, shared / f"data/acac/test_MD_{kelvin}K.xyz")
        assert errors["forces_rmse"] == pytest.approx(rmse, abs=1e-4)
    errors = evaluate(load_potential(SILICON), shared / "data/si/test.xyz")
    assert errors["forces_mae"] == pytest.approx(0.0423, abs=1e-4)
    assert errors["energy_per_atom_mae"] == pytest.approx(0.00212, abs=1e-5)


def test_refusals():
    calculator = PotentialCalculator(MOLECULE)
    with pytest.raises(InputError, match="has not seen N"):
        calculator.get_forces(molecule("NH3"))
    with pytest.raises(InputError, match="on one another"):
        calculator.get_forces(Atoms("H2"))
    with pytest.raises(InputError, match="no cell"):
        calculator.get_forces(Atoms("H", pbc=True))
    with pytest.raises(PropertyNotImplementedError):
        calculator.get_stress(molecule("H2O"))


def test_it_pickles_and_works_in_inference_mode():
    atoms = bulk("Si", cubic=True)
    atoms.rattle(0.1)
    calculator = PotentialCalculator(SILICON, dtype="float64", skin=0.2)
    with torch.inference_mode():
        copied = pickle.loads(pickle.dumps(calculator))
        forces = copied.get_forces(atoms)
    np.testing.assert_array_equal(forces, calculator.get_forces(atoms))
    with pytest.raises(InputError, match="dtype cannot be set"):
        calculator.set(dtype="float32")


def test_a_failed_call_leaves_no_result_of_the_last():
    calculator, water = PotentialCalculator(SILICON), molecule("H2O")
    calculator.get_potential_energy(bulk("Si"))
    for call in calculator.calculate, calculator.get_potential_energy:
        with pytest.raises(InputError, match="has not seen H, O"):
            call(water)


def test_the_kernel_is_the_default_and_its_lack_changes_no_force(monkeypatch, caplog):
    model, atoms = Potential(ModelConfig(layers=2, width=5, l_max=1), [14]), bulk("Si", cubic=True)
    atoms.rattle(0.1)
    monkeypatch.setenv("CXX", "no-such-compiler")
    plain = PotentialCalculator(model)
    assert "without its fused kernel" in caplog.text
    monkeypatch.undo()
    fused = PotentialCalculator(model)
    assert [kernel_calls(partial(x.get_forces, atoms)) for x in (plain, fused)] == [0, 4]
    np.testing.assert_allclose(fused.get_forces(atoms), plain.get_forces(atoms), atol=1e-5)
