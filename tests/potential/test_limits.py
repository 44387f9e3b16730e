"""The repulsion takes over where atoms overlap more than in the data, and nowhere else."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from ase import Atoms
from ase.build import bulk, molecule
from ase.calculators.fd import calculate_numerical_forces, calculate_numerical_stress

from benchmarks.shipped_models import LIKE
from mlip_muon.calculator import PotentialCalculator
from mlip_muon.data import make_graph
from mlip_muon.potential import Potential, load_potential
from mlip_muon.potential.limits import Limits
from mlip_muon.potential.new_elements import with_elements
from mlip_muon.potential.repulsion import zbl
from mlip_muon.training import train
from tests.conftest import ROOT
from tests.potential.test_repulsion import CONFIG, CORE, energy
from tests.structures import emt_frames
from tests.training import test_run


def limited(model, frames):
    model.limits = model.limits or Limits(len(model.elements), model.config.cutoff)
    graphs = (make_graph(x, model.config.cutoff) for x in frames)
    model.limits.widen(graphs, model.numbers, model.radii)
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


def test_a_pair_is_trusted_to_its_overlap_or_as_far_as_either_element_was_pressed():
    frames = [dimer("Cu2", 2.4), dimer("Ag2", 2.8), dimer("CuAg", 3.5)]  # radii of 1.32 and 1.45 Å
    loose, pressed = (
        limited(Potential(CONFIG, [29, 47]), x).limits.reach.flatten().tolist()
        for x in (frames, [*frames, dimer("Cu2", 0.5 * 2.64)])
    )
    assert loose == pytest.approx(0.7 * np.array([2.64, 2.77, 2.77, 2.9]))
    assert pressed == pytest.approx([0.475 * 2.64, 0.475 * 2.77, 0.475 * 2.77, 0.7 * 2.9])


@pytest.mark.parametrize(
    "crystal",
    [
        Atoms("AuCu3", bulk("Cu", a=3.71, cubic=True).positions, cell=[3.71] * 3, pbc=True),
        Atoms("TaNi3", bulk("Ni", a=3.68, cubic=True).positions, cell=[3.68] * 3, pbc=True),
        bulk("NiAl", "cesiumchloride", a=2.89),
        bulk("YCu", "cesiumchloride", a=3.48),
        bulk("NaCl", "rocksalt", a=5.64),
    ],
    ids=lambda x: x.get_chemical_formula(),
)
def test_a_swap_in_a_cold_ordered_crystal_meets_no_limit(crystal):
    model, swapped = Potential(CONFIG, np.unique(crystal.numbers)).double(), crystal.repeat(2)
    swapped.numbers[[0, 1]] = swapped.numbers[[1, 0]]
    free = energy(model, swapped)
    assert energy(limited(model, [crystal]), swapped) == free


def test_a_cold_crystals_limits_leave_collisions_and_denser_phases_to_the_network():
    model = Potential(replace(CONFIG, cutoff=5.0), [14]).double()
    hit = bulk("Si", a=5.47, cubic=True)
    hit.set_distance(0, 1, 1.8, fix=0)
    others = [hit, bulk("Si", "fcc", a=3.87), bulk("Si", "sc", a=2.53)]
    free = [energy(model, atoms) for atoms in others]
    limited(model, [bulk("Si", a=5.47)])
    assert [energy(model, atoms) for atoms in others] == free


@pytest.mark.parametrize(("symbol", "a"), [("Ar", 5.26), ("Cu", 3.6)])
def test_at_half_its_volume_a_crystal_no_longer_depends_on_the_weights(symbol, a):
    models = [limited(Potential(CONFIG, [1, 18, 29]).double(), [bulk(symbol, a=a)]) for _ in "ab"]
    first, second = (energy(model, bulk(symbol, a=0.79 * a)) for model in models)
    assert first == pytest.approx(second, abs=1e-12) and first > 0


def test_the_core_withdraws_from_compressed_frames_and_stays_inside_them():
    model, pressed = Potential(CONFIG, [1, 55]).double(), dimer("Cs2", 2.5)  # 0.51 of the bond
    plain = Potential(CONFIG, [1, 55]).double()
    plain.load_state_dict({k: x for k, x in model.state_dict().items() if k not in CORE})
    assert abs(energy(model, pressed) - energy(plain, pressed)) > 0.1
    model.withdraw_core(limited(model, [pressed]).limits)
    model.limits = None  # as in training
    assert energy(model, pressed) == energy(plain, pressed)
    for close in dimer("Cs2", 1.9), dimer("H2", 0.3):
        nuclei = zbl(
            torch.tensor(close.get_distance(0, 1)), torch.tensor(close.numbers[None] * 1.0)
        )
        assert energy(model, close) == pytest.approx(nuclei.item())


def test_forces_and_stress_are_the_energys_slopes_through_the_takeover():
    frames = emt_frames(1)
    calculator = PotentialCalculator(limited(Potential(CONFIG, [29, 79]).double(), frames))
    for scale in 0.93, 0.88, 0.82, 0.78, 0.65:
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
    energies = [energy(model, dimer("O2", d)) for d in np.linspace(0.8 * reach, 0.3, 12)]
    assert reach < 1.2 and (np.diff(energies) > 0).all()  # so O2 itself is left to the network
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
    assert torch.equal(wider.reach[1:, 1:], tuned.limits.reach)
    assert wider.reach[0, 0].item() == pytest.approx(0.7 * 2.48)
    config = replace(config, init=str(ROOT / "tests/stored/4/model.safetensors"))
    config = replace(config, model=load_potential(config.init).config)
    assert train(emt_frames(3), tmp_path / "old", config).limits is None  # its data are not known
