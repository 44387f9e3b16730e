"""No validation frame is nearly a training frame."""

from dataclasses import replace

import ase.io
import numpy as np
import pytest
from ase import Atoms, units
from ase.calculators.emt import EMT
from ase.md.verlet import VelocityVerlet

from mlip_muon.data import Dataset
from mlip_muon.errors import InputError
from mlip_muon.training import train
from mlip_muon.training.split import split
from tests.structures import emt_frames, labelled, molecule_frames
from tests.training.test_run import CONFIG


def splits(frames):
    dataset = Dataset(frames, 3.5)
    return [split(dataset, replace(CONFIG, seed=seed)) for seed in range(5)]


def test_independent_frames_are_all_used():
    for kept, held in splits(emt_frames(40)):
        assert len(held) == 4 and len(kept) == 36


def test_copies_stay_together_though_they_are_turned_reordered_and_rounded():
    rng, frames = np.random.default_rng(0), []
    for atoms in molecule_frames(12) * 4:
        copy = atoms[rng.permutation(len(atoms))]
        copy.euler_rotate(*rng.uniform(0, 180, 3))
        copy.positions = copy.positions.round(3)
        frames.append(labelled(copy, energy=atoms.get_potential_energy()))
    for kept, held in splits(frames):
        assert len(held) >= 4 and len(kept) >= 40 and not set(kept % 12) & set(held % 12)
    with pytest.raises(InputError, match="a copy of the others"):
        splits(frames[::12])


@pytest.fixture(scope="module")
def trajectory():
    atoms, frames = emt_frames(2)[1].copy(), []
    atoms.calc = EMT()
    dynamics = VelocityVerlet(atoms, 5 * units.fs)
    for _ in range(120):
        dynamics.run(1)
        frames.append(
            labelled(atoms, energy=atoms.get_potential_energy(), forces=atoms.get_forces())
        )
    return frames


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_a_trajectory_validates_in_blocks_with_a_gap(trajectory, is_shuffled):
    times = np.random.default_rng(0).permutation(120) if is_shuffled else np.arange(120)
    for kept, held in splits([trajectory[k] for k in times]):
        assert len(held) >= 10 and len(kept) >= 70
        assert np.abs(times[kept][:, None] - times[held]).min() >= (2 if is_shuffled else 3)


def test_a_trajectory_without_forces(trajectory):
    for kept, held in splits([labelled(x, energy=x.get_potential_energy()) for x in trajectory]):
        assert len(held) >= 10 and np.abs(kept[:, None] - held).min() >= 2


def test_a_dense_scan_still_trains_over_its_range():
    frames = []
    for length in np.linspace(2.0, 3.0, 60):
        atoms = Atoms("Cu2", [[0, 0, 0], [0, 0, length]], calculator=EMT())
        frames.append(
            labelled(atoms, energy=atoms.get_potential_energy(), forces=atoms.get_forces())
        )
    assert all(len(held) >= 3 and len(kept) >= 48 for kept, held in splits(frames))


def test_a_validation_file_counts_without_its_training_frames(alloy_file, tmp_path):
    ase.io.write(tmp_path / "held.xyz", emt_frames(3) + emt_frames(2, seed=1))
    config = replace(CONFIG, epochs=1, validation=[tmp_path / "held.xyz"])
    assert train(alloy_file, tmp_path / "a", config).card["errors"]["validation"]["frames"] == 2
    with pytest.raises(InputError, match="also a training frame"):
        train(alloy_file, tmp_path / "b", replace(config, validation=[alloy_file]))
