import numpy as np
import pytest
import torch
from ase import Atoms
from ase.build import fcc111, molecule
from ase.calculators.fd import calculate_numerical_forces, calculate_numerical_stress
from ase.stress import voigt_6_to_full_3x3_stress
from scipy.spatial.transform import Rotation

from mlip_muon.calculator import PotentialCalculator
from mlip_muon.data import Dataset, make_graph
from mlip_muon.errors import InputError
from mlip_muon.potential import ModelConfig, Potential, load_potential, save_potential, storage
from tests.structures import emt_frames, labelled

CONFIG = ModelConfig(cutoff=4.0, width=4, radial_width=8)
SHIFTS = [-13.0, -1e3, -2e3, -4e4, -5e5]


def structures():
    slab = fcc111("Cu", (1, 2, 2), vacuum=4.0)
    slab.rattle(0.1)
    return [molecule("CH3OH"), emt_frames(1)[0].copy(), slab]


@pytest.fixture
def model():
    return Potential(CONFIG, [1, 6, 8, 29, 79], SHIFTS, neighbours=8.0).double().eval()


def predict(model, atoms):
    return [x.numpy() for x in model(make_graph(atoms, CONFIG.cutoff))]


@pytest.mark.parametrize("atoms", structures())
@pytest.mark.parametrize("parity", [1, -1])
def test_rotation_inversion_translation_and_permutation(model, atoms, parity):
    turn = parity * Rotation.random(random_state=1).as_matrix()
    order = np.random.default_rng(0).permutation(len(atoms))
    moved = atoms[order]
    moved.positions, moved.cell = moved.positions @ turn.T + [30.0, -7, 2], atoms.cell @ turn.T
    (energy, forces, stress, _), after = predict(model, atoms), predict(model, moved)
    assert abs(forces).max() > 1e-4
    np.testing.assert_allclose(after[0], energy, atol=1e-9, rtol=0)
    np.testing.assert_allclose(after[1], forces[order] @ turn.T, atol=1e-10)
    full = voigt_6_to_full_3x3_stress
    np.testing.assert_allclose(full(after[2][0]), turn @ full(stress[0]) @ turn.T, atol=1e-10)


@pytest.mark.parametrize("atoms", structures())
def test_forces_and_stress_equal_finite_differences(model, atoms):
    model.shifts.zero_()
    atoms = atoms.copy()
    atoms.calc = PotentialCalculator(model)
    np.testing.assert_allclose(
        atoms.get_forces(), calculate_numerical_forces(atoms, 1e-5), atol=1e-7
    )
    if atoms.pbc.any():
        assert abs(atoms.get_stress()).max() > 1e-5
        np.testing.assert_allclose(atoms.get_stress(), calculate_numerical_stress(atoms), atol=1e-8)


def test_a_neighbour_leaves_smoothly(model):
    def at(gap):
        return predict(model, Atoms("CHO", [[0, 0, 0], [-1, 0, 0], [CONFIG.cutoff - gap, 0, 0]]))

    assert not at(-0.01)[1][2].any()
    near, nearer = (abs(at(gap)[1][2]).max() for gap in (0.02, 0.002))
    assert 0 < nearer < near / 90  # the force vanishes at least quadratically
    np.testing.assert_allclose(at(1e-3)[0], at(-1e-3)[0], atol=1e-9, rtol=0)


def test_a_supercell_has_a_multiple_of_the_energy(model):
    atoms = structures()[1]
    small, large = predict(model, atoms), predict(model, atoms.repeat((2, 1, 3)))
    np.testing.assert_allclose(large[0], 6 * small[0], atol=1e-8, rtol=0)
    np.testing.assert_allclose(large[1], np.tile(small[1], (6, 1)), atol=1e-10)
    np.testing.assert_allclose(large[2], small[2], atol=1e-10)


def test_a_batch_equals_its_frames_alone(model):
    frames = [Atoms("O"), *structures(), Atoms("H2", [[0, 0, 0], [9, 0, 0]])]
    dataset = Dataset([labelled(x, energy=0.0) for x in frames], CONFIG.cutoff, dtype=torch.float64)
    together = model(dataset.batch(range(len(frames)))[0])
    for found, parts in zip(
        together, zip(*(predict(model, x) for x in frames), strict=True), strict=True
    ):
        np.testing.assert_allclose(found, np.concatenate(parts), atol=1e-9, rtol=0)
    assert together.energy[[0, -1]].tolist() == [SHIFTS[2], 2 * SHIFTS[0]]


def test_float32_keeps_total_energies_exact(model):
    atoms = structures()[1]
    exact = predict(model, atoms)[0]
    np.testing.assert_allclose(predict(model.float(), atoms)[0], exact, atol=1e-5, rtol=0)


def test_an_unknown_element_gives_no_number(model):
    assert np.isnan(predict(model, molecule("NH3"))[0])


def test_saving_and_loading(model, tmp_path, monkeypatch):
    path, state = tmp_path / "model.safetensors", torch.get_rng_state()
    save_potential(model, path)
    np.testing.assert_equal(
        predict(load_potential(path), structures()[1]), predict(model, structures()[1])
    )
    assert torch.equal(state, torch.get_rng_state())
    content = path.read_bytes()
    for damaged in content[:-9], content[:-1] + bytes([content[-1] ^ 1]), b"", b"text":
        path.write_bytes(damaged)
        with pytest.raises(InputError, match="damaged"):
            load_potential(path)
    with monkeypatch.context() as patch:
        patch.setattr(storage, "FORMAT", 99)
        save_potential(model, path)
    with pytest.raises(InputError, match="newer release"):
        load_potential(path)
