import numpy as np
import pytest
import torch
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from torch import nn

from mlip_muon import energy_offsets
from mlip_muon.errors import InputError
from mlip_muon.trainers.frames import SAMPLE, Compared, Frames
from mlip_muon.trainers.offsets import fit_offsets, robust_fit
from mlip_muon.trainers.report import Report


@given(st.integers(0, 1000), st.integers(0, 10))
def test_wrong_and_missing_energies_do_not_move_the_offsets(seed, wrong):
    rng = np.random.default_rng(seed)
    counts = rng.integers(1, 9, (100, 5)) * [1, 1, 0, 1, 1]
    shares, truth = counts / counts.sum(1, keepdims=True), rng.uniform(-2000, 0, 5)
    errors = shares @ truth + rng.normal(0, 0.002, 100)
    errors[:wrong], errors[-5:] = 0, np.nan
    found = robust_fit(sparse.csr_array(shares), errors)
    assert found[2] == 0
    assert np.delete(found, 2) == pytest.approx(np.delete(truth, 2), abs=0.02)


def test_one_composition_takes_the_smallest_offsets_that_fit():
    shares = np.tile([6 / 9, 2 / 9, 1 / 9], (20, 1))
    errors = np.linspace(-466.01, -465.99, 20)
    expected = -466 * shares[0] / (shares[0] @ shares[0])
    assert robust_fit(sparse.csr_array(shares), errors) == pytest.approx(expected)
    assert not robust_fit(sparse.csr_array(shares), errors * np.nan).any()


def test_the_offsets_of_frames_are_by_atomic_number_and_pass_over_a_wrong_label():
    rng = np.random.default_rng(0)
    frames, predicted = [], rng.normal(size=30)
    for (h, o), energy in zip(rng.integers(1, 9, (30, 2)), predicted, strict=True):
        frames.append(atoms := Atoms(f"H{h}O{o}"))
        atoms.calc = SinglePointCalculator(atoms, energy=energy - 13.6 * h - 2041.8 * o)
    frames[3].calc.results["energy"] = 0.0
    expected = np.zeros(119)
    expected[[1, 8]] = -13.6, -2041.8
    assert energy_offsets(frames, predicted) == pytest.approx(expected, abs=1e-3)
    for wrong in predicted[1:], predicted * np.nan:
        with pytest.raises(InputError, match="total energy of each"):
            energy_offsets(frames, wrong)


def lone_atoms(types, energies, force=0.5):
    """A model that is its shifts alone, and frames of one atom."""
    model = nn.Embedding(3, 1, _weight=torch.zeros(3, 1, dtype=torch.float64))

    def compare(model, batch):
        kinds, labels = map(torch.tensor, zip(*batch, strict=True))
        forces = torch.zeros(len(batch), 3)
        return Compared(
            torch.arange(len(batch)), kinds, model(kinds)[:, 0], labels, forces, forces + force
        )

    return model, Frames(list(zip(types, energies, strict=True)), list, 64, compare)


def test_an_element_of_one_frame_in_many_gets_its_offset():
    types = np.zeros(2 * SAMPLE, int)
    types[min(set(range(len(types))) - set(lone_atoms(types, types)[1].sample()))] = 2
    model, frames = lone_atoms(types, -7.0 - 100 * types)
    fit_offsets(model, frames, model.weight, is_settled=False)
    assert model.weight[:, 0].tolist() == pytest.approx([-7, 0, -207])


@pytest.mark.parametrize(
    ("last", "is_settled", "expected"),
    [(0.3, False, [0.3, 0.3]), (0.3, True, [0, 0]), (-50.0, True, [0.3, -50])],
)
def test_stated_shifts_stay_unless_the_frames_have_another_zero(last, is_settled, expected):
    model, frames = lone_atoms([0] * 9 + [1], [0.3] * 9 + [last])
    assert bool(fit_offsets(model, frames, model.weight, is_settled)) == any(expected)
    assert model.weight[:2, 0].tolist() == pytest.approx(expected)


def test_the_report_leaves_out_missing_labels_and_shows_a_broken_model():
    model, frames = lone_atoms([0, 0, 1], [0.1, 0.3, np.nan], force=np.nan)
    report = Report(model, frames, "validation")
    for shift, expected in (0.2, "100.0 meV/atom\n"), (np.nan, "nan meV/atom, which is worse"):
        model.weight.detach().fill_(shift)
        text = report.closing(model, "package:Calculator", "'file'")
        assert f"energy: 200.0 -> {expected}" in text and "forces" not in text
