from itertools import combinations_with_replacement

import numpy as np
import pytest
import torch
from ase import Atoms
from ase.build import bulk, molecule
from ase.calculators.fd import calculate_numerical_forces
from ase.data import covalent_radii

from mlip_muon.calculator import PotentialCalculator
from mlip_muon.data import make_graph
from mlip_muon.potential import ModelConfig, Potential, load_potential
from mlip_muon.potential.new_elements import with_elements
from mlip_muon.training import TrainConfig, train
from tests.conftest import ROOT
from tests.structures import emt_frames

CONFIG = ModelConfig(cutoff=4.0, layers=2, l_max=1, width=4, radial_width=8)
CORE = "radii", "core"


def energy(model, atoms):
    return model(make_graph(atoms, model.config.cutoff)).energy.item()


def assert_rises(model, atoms, fixed, moved):
    atoms = atoms.copy()
    direction = atoms.get_distance(fixed, moved, mic=True, vector=True)
    direction /= np.linalg.norm(direction)
    energies = []
    for distance in np.linspace(covalent_radii[atoms.numbers[[fixed, moved]]].mean(), 0.1, 12):
        atoms.positions[moved] = atoms.positions[fixed] + distance * direction
        energies.append(energy(model, atoms))
    assert (np.diff(energies) > 0).all(), atoms.symbols[[fixed, moved]]


def assert_no_holes(model, frame):
    for a, b in combinations_with_replacement(model.elements, 2):
        assert_rises(model, Atoms([a, b], [[0, 0, 0], [1, 0, 0]]), 0, 1)
        distances = frame.get_all_distances(mic=True) + 99 * np.eye(len(frame))
        distances[(frame.numbers != a)[:, None] | (frame.numbers != b)] = 999
        if distances.min() < 99:
            assert_rises(model, frame, *np.unravel_index(distances.argmin(), distances.shape))


@pytest.mark.parametrize(
    ("name", "frame"),
    [("silicon", bulk("Si", cubic=True)), ("acetylacetone", molecule("CH3COOH"))],
)
def test_the_shipped_models_have_no_holes(name, frame):
    assert_no_holes(load_potential(ROOT / f"models/{name}.safetensors"), frame)


def test_a_briefly_trained_model_has_no_holes(tmp_path):
    frames = emt_frames(6)
    assert_no_holes(train(frames, tmp_path, TrainConfig(epochs=2, model=CONFIG)), frames[1])


@pytest.mark.parametrize(("symbols", "distance"), [("Si2", 0.5), ("OH", 0.4), ("SiH", 0.1)])
def test_close_atoms_repel_as_in_nequips_zbl_whatever_the_weights(symbols, distance):
    from nequip.nn.pair_potential import _ZBL

    model = Potential(CONFIG, [1, 8, 14]).double()
    torch._foreach_mul_([p.data for p in model.parameters()], 30)
    dimer = Atoms(symbols, [[0, 0, 0], [distance, 0, 0]])
    charges, pair = torch.tensor(dimer.numbers).double(), torch.tensor([[0], [1]])
    expected = _ZBL()(charges, torch.tensor([distance]), torch.arange(2), pair, 14.399645)
    assert energy(model, dimer) == pytest.approx(expected.item(), rel=1e-6)


def test_bonds_are_left_alone_and_the_change_between_is_smooth():
    model, plain = Potential(CONFIG, [1, 6, 7]).double(), Potential(CONFIG, [1, 6, 7]).double()
    plain.load_state_dict({k: x for k, x in model.state_dict().items() if k not in CORE})
    atoms = molecule("HCN")
    assert plain.radii is None and energy(model, atoms) == energy(plain, atoms)
    atoms.calc = PotentialCalculator(model)
    for share in np.arange(0.475, 0.68, 0.025):
        atoms.set_distance(0, 1, share * covalent_radii[atoms.numbers[:2]].sum(), fix=0)
        expected = calculate_numerical_forces(atoms, 1e-6)
        np.testing.assert_allclose(atoms.get_forces(), expected, atol=1e-5, rtol=1e-6)
    plain.load_state_dict(model.state_dict())
    assert energy(plain, atoms) == energy(model, atoms)


def test_a_short_cutoff_cuts_no_repulsion_off():
    model = Potential(ModelConfig(cutoff=2.0, layers=1, width=2), [55]).double()
    assert abs(energy(model, Atoms("Cs2", [[0, 0, 0], [1.9999, 0, 0]]))) < 1e-6


@pytest.mark.parametrize("more", [[6], [6, 2, 7, 9, 14, 16, 17, 26]])
def test_more_elements_change_nothing_for_the_others(more):
    model, water = Potential(CONFIG, [1, 8], [-1.0, -5.0]).double(), molecule("H2O")
    wider = with_elements(model, more)
    assert energy(wider, water) == pytest.approx(energy(model, water), abs=1e-12)
    assert_no_holes(with_elements(model, more[:1]), molecule("CH3OH"))
