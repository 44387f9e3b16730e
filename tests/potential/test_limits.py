"""The repulsion takes over where the data end, and nowhere else."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from ase import Atoms
from ase.build import bulk, molecule
from ase.calculators.fd import calculate_numerical_forces, calculate_numerical_stress
from check_models import LIKE

from mlip_muon.calculator import PotentialCalculator
from mlip_muon.data import make_graph
from mlip_muon.potential import Potential, load_potential
from mlip_muon.potential.elements import with_elements
from mlip_muon.potential.limits import Limits
from mlip_muon.potential.repulsion import zbl
from mlip_muon.training import train
from tests.conftest import ROOT
from tests.potential.test_repulsion import CONFIG, energy
from tests.structures import emt_frames
from tests.training import test_run


def limited(model, frames):
    model.limits = model.limits or Limits(len(model.elements), model.config.cutoff)
    model.limits.widen((make_graph(x, CONFIG.cutoff) for x in frames), model.numbers, model.radii)
    return model


def dimer(symbols, distance):
    return Atoms(symbols, [[0, 0, 0], [distance, 0, 0]])


def test_they_hold_each_pairs_shortest_distance_and_change_nothing_inside():
    frames, model = emt_frames(3), Potential(CONFIG, [29, 79]).double()
    before = [energy(model, atoms) for atoms in frames]
    limited(model, frames)
    assert [energy(model, atoms) for atoms in frames] == before
    large = [atoms.repeat(2) for atoms in frames]
    unlike = [x.get_all_distances(mic=True)[x.numbers == 29][:, x.numbers == 79] for x in large]
    assert model.limits.shortest[1, 0].item() == pytest.approx(min(x.min() for x in unlike))


def test_a_rare_pair_is_trusted_as_far_as_its_elements_are():
    frames = [dimer("Cu2", 2.0), dimer("Ag2", 2.2), dimer("CuAg", 3.5)]
    rare, common = (
        limited(Potential(CONFIG, [29, 47]), x).limits.reach[0, 1].item()
        for x in (frames[:2] * 5 + frames, frames)
    )
    assert rare == pytest.approx(0.95 * 2.1, abs=0.01) and common == pytest.approx(0.95 * 3.5)


def test_forces_and_stress_are_the_energys_slopes_through_the_takeover():
    frames = emt_frames(1)
    calculator = PotentialCalculator(limited(Potential(CONFIG, [29, 79]).double(), frames))
    for scale in 0.93, 0.88, 0.82, 0.65:
        atoms = frames[0].copy()
        atoms.set_cell(scale * atoms.cell, scale_atoms=True)
        atoms.calc = calculator
        for found, expected in [
            (atoms.get_forces(), calculate_numerical_forces(atoms, 1e-6)),
            (atoms.get_stress(), calculate_numerical_stress(atoms, 1e-6)),
        ]:
            np.testing.assert_allclose(found, expected, atol=1e-5, rtol=1e-6)


def test_past_the_data_a_dimer_rises_whatever_the_weights():
    model = limited(Potential(CONFIG, [1, 6, 8]).double(), [molecule("CH3COOH")])
    torch._foreach_mul_([p.data for p in model.parameters()], 3)
    reach = model.limits.reach[2, 2].item()  # of two oxygens, which are never bonded there
    energies = [energy(model, dimer("O2", d)) for d in np.linspace(0.8 * reach, 1.0, 12)]
    assert reach > 2 and (np.diff(energies) > 0).all()
    # Closer still the atoms count as crowded, and the nuclei alone are left.
    assert energy(model, dimer("O2", 0.7)) == pytest.approx(
        zbl(torch.tensor(0.7), torch.full((1, 2), 8.0)).item()
    )


@pytest.mark.parametrize("lattice", LIKE)
def test_no_squeezed_silicon_lies_below_the_ground_state(lattice):
    model = load_potential(ROOT / "models/silicon.safetensors")
    crystals = [bulk("Si", lattice, a=LIKE[lattice] * d) for d in (2.2, 2, 1.85, 1.73, 1.55, 1.3)]
    others = [dimer("Si2", d) for d in np.linspace(1.83, 0.78, 8)] if lattice == "sc" else []
    lowest = min(energy(model, atoms) / len(atoms) for atoms in crystals + others)
    assert lowest > energy(model, bulk("Si", a=5.47)) / 2 + 0.2


def test_more_frames_or_elements_never_narrow_them(tmp_path):
    config = replace(test_run.CONFIG, epochs=1)
    first = train(emt_frames(12), tmp_path, config).limits
    config = replace(config, init=str(tmp_path / "model.safetensors"))
    tuned = train(emt_frames(3, seed=1), tmp_path / "tuned", config)
    assert (
        tuned.limits.shortest <= first.shortest
    ).all() and tuned.limits.crowding >= first.crowding
    assert tuned.limits.frames[0, 1] == first.frames[0, 1] + 3
    wider = limited(with_elements(tuned, [28]), [dimer("Ni2", 2.0)]).limits
    assert torch.equal(wider.reach[1:, 1:], tuned.limits.reach) and wider.reach[0, 0] == 1.9
    config = replace(config, init=str(ROOT / "tests/stored/4/model.safetensors"))
    config = replace(config, model=load_potential(config.init).config)
    assert train(emt_frames(3), tmp_path / "old", config).limits is None  # its data are not known
