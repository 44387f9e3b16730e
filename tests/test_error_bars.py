"""`ErrorBars`, on a linear model for which it is known where the data fix the forces."""

import copy

import numpy as np
import pytest
import torch
from ase import Atoms
from ase.build import bulk
from scipy.stats import spearmanr
from torch import nn

from mlip_muon import ErrorBars
from mlip_muon.errors import InputError
from mlip_muon.sensitivity import calibration, choosing, kronecker
from mlip_muon.sensitivity.subspace import free_directions
from mlip_muon.sensitivity.surroundings import Neighbourhood


class Field(nn.Module):
    """Forces along x: a sum of bumps at 0, 1, 2, ... Å, so data in one place fix no other."""

    def __init__(self):
        super().__init__()
        self.heights, self.bias = nn.Parameter(torch.randn(24)), nn.Parameter(torch.zeros(1))
        self.calls = 0

    def forward(self, atoms):
        self.calls += 1
        x = torch.tensor(atoms.positions[:, :1]).to(self.heights)
        along = torch.exp(-((x - torch.arange(24)) ** 2)) @ self.heights + self.bias
        return torch.stack([along, 0 * along, 0 * along], 1)


def at(*places, symbol="H"):
    return Atoms(symbol * len(places), [[x, 0, 0] for x in places])


@pytest.fixture
def model():
    return Field()


@pytest.fixture
def bars(model):
    """Trained from 0 to 5 Å. The truth differs from the model where no frame has been."""
    rng, truth = np.random.default_rng(0), Field()
    truth.heights.data[:8] = model.heights.data[:8]
    frames = [at(*rng.uniform(0, 5, 4)) for _ in range(20)]
    held = [at(*rng.uniform(0, 9, 4)) for _ in range(10)]
    for atoms in held:
        atoms.arrays["REF_forces"] = truth(atoms).detach().numpy()
    return ErrorBars(model, model, frames, probes=60).calibrate(held)


def test_the_draws_have_the_posteriors_covariance():
    probes, ridge = torch.randn(3, 5, dtype=torch.float64) / 3, 0.1
    draws = free_directions(probes, 100_000, ridge, torch.Generator().manual_seed(0))
    expected = ridge * torch.linalg.inv(probes.T @ probes + ridge * torch.eye(5))
    torch.testing.assert_close(draws.T.cov(), expected, atol=0.02, rtol=0)


def test_bars_are_large_where_there_were_no_data_and_cost_twelve_evaluations(model, bars):
    model.calls = 0
    with torch.inference_mode():
        found = bars(at(1, 2.5, 4, 12, 15, 20))
    assert found[3:].min() > 5 * found[:3].max() and model.calls == 12


def test_the_cost_of_making_them_does_not_grow_with_the_data(model):
    frames = [at(1.0)] * 3000 + [at(12.0, symbol="O")]
    bars = ErrorBars(model, model, frames, probes=20)
    assert model.calls == 11 and bars.select([at(12.0), at(18.0)], 1) == [1]  # O was not missed


@pytest.mark.parametrize("frozen", [False, True])
def test_the_weights_are_never_written_even_if_forces_fail(model, frozen):
    model.requires_grad_(not frozen)
    own, before = model.heights.data_ptr(), model.heights.clone()

    def forces(atoms):
        if atoms.positions[0, 0] > 9 and model.heights.data_ptr() != own:
            raise KeyboardInterrupt
        return model(atoms)

    bars = ErrorBars(model, forces, [at(1.0)], probes=4)
    with pytest.raises(KeyboardInterrupt):
        bars.select([at(1.0), at(10.0)], 1)
    assert model.heights.data_ptr() == own and torch.equal(model.heights, before)
    assert model.heights.grad is None and model.heights.requires_grad != frozen


def test_select_takes_each_unknown_kind_once_before_any_twice(bars):
    pool = [at(x, x + 0.3) for x in (1, 2, 12, 12, 12.01, 16, 16.01, 20, 20, 3)]
    assert sorted(round(pool[k].positions[0, 0]) for k in bars.select(pool, 3)) == [12, 16, 20]
    assert sorted(bars.select(iter(pool), 10)) == list(range(10))


def test_a_signature_is_blind_to_turning_and_ordering_the_atoms():
    changes = np.random.default_rng(0).normal(size=(11, 5, 3))
    turned = changes[:, ::-1] @ np.linalg.qr(changes[0, :3])[0]
    np.testing.assert_allclose(choosing.signature(turned), choosing.signature(changes))


@pytest.mark.parametrize("power", [0.6, 1.0])
def test_calibration_finds_each_elements_scale_and_a_bound_that_holds(power):
    rng = np.random.default_rng(0)
    spreads, numbers = rng.lognormal(size=8000), rng.choice([1, 8], 8000)
    expected = spreads**power * np.where(numbers == 1, 0.1, 0.3)
    errors = expected * rng.exponential(size=8000)
    fitted = calibration.fit(spreads[:4000], numbers[:4000], errors[:4000], 1000)
    found = fitted.bars(spreads[4000:], numbers[4000:])
    assert np.median(np.abs(found / expected[4000:] - 1)) < 0.1
    assert spearmanr(found, expected[4000:]).statistic > 0.99
    assert (errors[4000:] < fitted.quantiles[90] * found).mean() == pytest.approx(0.9, abs=0.02)
    far = fitted.bars(np.array([100.0, 1000.0]), np.array([1, 1]))
    assert far[1] == pytest.approx(10 * far[0])


def test_saved_bars_give_the_same_for_their_own_model_alone(model, bars, tmp_path):
    bars.save(path := tmp_path / "bars.safetensors")
    loaded, atoms = ErrorBars.load(path, model, model), at(3, 7, 15)
    np.testing.assert_array_equal(loaded(atoms), bars(atoms))
    assert loaded.factor(0.9) == bars.factor(0.9) > bars.factor(0.5)
    assert loaded.limit == bars.limit
    for twin in copy.deepcopy(model), copy.deepcopy(model).requires_grad_(False):
        with pytest.raises(InputError, match=r"does not depend|without a graph"):
            ErrorBars.load(path, model, twin)(atoms)
    with pytest.raises(InputError, match="another model"):
        ErrorBars.load(path, other := Field(), other)
    path.write_bytes(path.read_bytes()[:-4] + b"1234")
    with pytest.raises(InputError, match="damaged"):
        ErrorBars.load(path, model, model)
    model.heights.data[0] += 1e-3
    with pytest.raises(InputError, match="another model"):
        bars(atoms)


def test_refusals_come_before_any_evaluation(model, bars):
    fresh, model.calls = ErrorBars(model, model, [at(1.0)], probes=2), 0
    for call, words in [
        (lambda: bars.select([at(1.0), at(1.0, symbol="N")], 1), "candidate 2: .* not seen N"),
        (lambda: bars.select([], 1), "no candidates"),
        (lambda: bars.select([at(1.0)], 2), "count is 2, and there are 1"),
        (lambda: bars.select("pool.xyz", 1), "are a path"),
        (lambda: bars(Atoms()), "no atoms"),
        (lambda: bars(at(np.nan)), "NaN"),
        (lambda: bars.calibrate([at(1.0)]), "validation frame 1: .* no "),
        (lambda: bars.factor(90), "confidence is 90"),
        (lambda: fresh(at(1.0)), "calibrate"),
        (lambda: ErrorBars(model, model, []), "no training frames"),
    ]:
        with pytest.raises(InputError, match=words):
            call()
    assert model.calls == 0


def test_a_wrong_function_is_named(model):
    for forces, words in [
        (lambda atoms: model(atoms).detach(), "without a graph"),
        (Field(), "does not depend"),
        (lambda atoms: model(atoms) + torch.rand(1), "dropout"),
    ]:
        with pytest.raises(InputError, match=words):
            ErrorBars(model, forces, [at(1.0)], probes=2)


def test_the_users_reduced_precision_is_set_aside_and_comes_back(model, bars):
    expected, seen = bars(at(3, 7)), []

    def forces(atoms):
        seen.append(torch.backends.mkldnn.matmul.fp32_precision)
        return model(atoms)

    before = torch.backends.mkldnn.matmul.fp32_precision
    torch.backends.mkldnn.matmul.fp32_precision = "tf32"
    try:
        with torch.autocast("cpu"):
            np.testing.assert_array_equal(bars(at(3, 7)), expected)
            ErrorBars(model, forces, [at(1.0)], probes=2).select([at(2.0)], 1)
        assert set(seen) == {"ieee"} and torch.backends.mkldnn.matmul.fp32_precision == "tf32"
    finally:
        torch.backends.mkldnn.matmul.fp32_precision = before
    with pytest.raises(InputError, match="16 bits"):
        ErrorBars(model.bfloat16(), model, [at(1.0)])


def test_the_features_have_steinhardts_bond_order_however_the_crystal_is_given():
    channels, crystal = np.zeros(119, int), bulk("Ar", a=5.6)  # one shell is in range
    (features,) = Neighbourhood(crystal).features(channels)
    q = features[48:].reshape(6, 4)[:, 2] / features[8]
    np.testing.assert_allclose(q, [0, 0, 0, 0.19094, 0, 0.57452], atol=1e-5)
    turned = crystal.repeat((2, 1, 3))
    turned.rotate(37, (1, 2, 3), rotate_cell=True)
    np.testing.assert_allclose(Neighbourhood(turned).features(channels) - features, 0, atol=1e-7)


def test_a_blocks_entries_are_masked_on_the_weights_device():
    found = kronecker._entries(torch.ones(4, device="meta"), torch.tensor([[[0, -1]]]))
    assert found.is_meta and found.shape == (1, 1, 2)
